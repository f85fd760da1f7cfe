//! The file, and what is printed of it.

use super::*;
use nsvsm_attest::{Unverified, describe, describe_json};
use serde_json::json;
use sha2::{Digest, Sha512};
use snp_abi::report::GuestPolicy;

const VMPL: LinkKind = LinkKind::VmplGuest;

#[test]
fn only_a_containers_evidence_has_version_2() {
    let plain = file(&chain());
    assert_eq!(Vec::from_iter(plain.as_object().unwrap().keys()), ["format", "links", "version"]);
    assert_eq!(plain["version"], 1);
    let good = file(&evidence(VMPL, &app(), receipt()));
    assert_eq!(good["version"], 2);
    assert_eq!(good["container"]["initdata"], app().text());

    type Change = fn(&mut Value);
    let cases: [(Change, &str); 8] = [
        (|file| file["version"] = 1.into(), "which evidence of version 1 cannot have"),
        (|file| file["container"] = Value::Null, "version 2, but has no \"container\""),
        (|file| file["container"]["output"] = "".into(), "unknown field `output`"),
        (|file| file["container"]["initdata"] = "\x1b[2J".into(), "its initdata: "),
        (|file| file["container"]["initdata"] = "#".repeat(300_000).into(), "more than 256 KiB"),
        (|file| file["container"]["statement"] = json!({ "secret": "" }), "unknown variant `secret`"),
        (|file| file["container"]["statement"]["workload"] = "00".repeat(64).into(), "not valid evidence"),
        (|file| file["container"]["statement"]["receipt"]["status"] = 256.into(), "expected u8"),
    ];
    for (change, message) in cases {
        let mut file = good.clone();
        change(&mut file);
        assert_error(Evidence::parse(file.to_string().as_bytes()), message);
    }
}

#[test]
fn the_largest_description_fits_in_a_file() {
    // No character that TOML allows grows by more in JSON.
    let padding = "\n".repeat(Initdata::MAX_SIZE - app().text().len());
    let largest = Initdata::parse(padding + app().text()).unwrap();
    for kind in KINDS {
        let policy = challenging(&policy_text(kind, &largest)).expect_status(0);
        assert_eq!(verdict(&evidence(kind, &largest, receipt()), &policy), []);
    }
    assert_error(Initdata::parse(format!("#\x01\n{}", app().text())), "comment");
}

#[test]
fn the_statements_have_the_layout_of_the_manual() {
    let mut bytes = [0; 236];
    let mut put = |offset: usize, field: &[u8]| bytes[offset..][..field.len()].copy_from_slice(field);
    put(0x00, b"nested-svsm container receipt 1");
    put(0x20, &NONCE);
    put(0x60, &stream("abc").sha256);
    put(0x80, &[3]);
    put(0x88, &stream("ABC").sha256);
    put(0xa8, &[3]);
    put(0xb0, &stream("oops!").sha256);
    put(0xd0, &[5]);
    put(0xd8, &[7]);
    put(0xd9, &[0, 0, 0, 0x10]);
    put(0xe1, &[2]);
    put(0xe3, &[2]);
    put(0xeb, &[1]);
    let receipt = receipt_with(|run| {
        run.errors = stream("oops!");
        run.status = 7;
        run.unread = 2;
        run.ended_first = true;
    });
    assert_eq!(receipt.report_data()[..], Sha512::digest(bytes)[..]);
    let bytes = [&b"nested-svsm workload's data 1"[..], &[0; 3], &NONCE].concat();
    assert_eq!(Statement::Workload(NONCE).report_data()[..], Sha512::digest(bytes)[..]);
}

#[test]
fn a_verdict_ends_with_what_the_receipt_proves_and_marks_what_was_not_compared() {
    let policy = for_workload(VMPL).expect_output(stream("ABC"));
    let verified = verifier().verify(&evidence(VMPL, &app(), receipt()), &policy).unwrap();
    let [input, output, errors] = ["abc", "ABC", ""].map(|text| hex::encode(stream(text).sha256));
    let end = format!(
        "[errors-not-compared]

Receipt: this image, with these arguments, turned this input into this output, with status 0.
image        sha256:{}
arguments    \"tr\" \"a-z\" \"A-Z\"
input        3 bytes, SHA-256 {input} (not compared)
output       3 bytes, SHA-256 {output} (matches)
errors       0 bytes, SHA-256 {errors} (not compared)
status       0
challenge    {}
memory       256 MiB
vCPUs        2
",
        "d1".repeat(32),
        hex::encode(NONCE)
    );
    assert!(verified.to_string().ends_with(&end), "{verified}");
    assert!(verified.to_string().contains(&describe(&app())), "{verified}");
    assert!(verified.note_codes().ends_with(&[
        "guest-reaches-host",
        "input-not-compared",
        "errors-not-compared"
    ]));
    let json: Value = serde_json::from_str(&verified.to_json()).unwrap();
    assert_eq!(json["container"]["app"], describe_json(&app()));
    assert_eq!(json["container"]["statement"]["receipt"]["output"], json!({ "sha256": output, "size": 3 }));

    let workload = evidence(VMPL, &app(), Statement::Workload(NONCE));
    let text = verifier().verify(&workload, &for_workload(VMPL)).unwrap().to_string();
    assert!(text.contains("\nNo receipt: ") && !text.contains("Receipt"), "{text}");
}

#[test]
fn a_receipt_notes_the_inputs_that_it_does_not_hold() {
    let changes: [fn(&mut Description); 3] =
        [|_| {}, |app| app.network = true, |app| app.ports = [80].into()];
    let is_noted = changes.map(app_with).map(|app| {
        let policy = challenging(&policy_text(VMPL, &app)).expect_status(0);
        let verified = verifier().verify(&evidence(VMPL, &app, receipt()), &policy).unwrap();
        verified.note_codes().contains(&"network-not-in-receipt")
    });
    assert_eq!(is_noted, [false, true, true]);

    let open = chain_with(|_, guest| {
        guest.host_data = app().host_data();
        guest.report_data = receipt().report_data();
        guest.policy |= GuestPolicy::DEBUG;
    });
    let open = open.with_container(&app(), receipt());
    assert_eq!(verdict(&open, &for_receipt(VMPL)), [Check::Debug]);
    let verified = verifier().verify(&open, &for_receipt(VMPL).allow_debug()).unwrap();
    assert!(verified.note_codes().contains(&"container-debug"));
}

#[test]
fn l1s_ways_in_and_out_are_listed_only_where_the_app_has_them() {
    let closed = describe(&app_with(|app| app.stdin = false));
    let lists = "L1 can feed:
  - the challenge
  - signals (a run that got one has no receipt)
  - the amount of memory, the number of vCPUs, the clock and all timing
L1 can see:
  - this description, the root's files, and which of its blocks are read
  - standard output and error
  - the exit status
";
    assert!(closed.ends_with(lists), "{closed}");
    let open = describe_json(&app_with(|app| {
        app.ports = [443, 80].into();
        app.network = true;
        app.scratch = Some(1 << 30);
    }));
    for (list, item) in [
        ("l1_can_feed", "standard input"),
        ("l1_can_feed", "connections to the published TCP ports 80, 443"),
        ("l1_can_feed", "all network traffic and DNS answers, to any port"),
        ("l1_can_see", "standard input, output and error"),
        ("l1_can_see", "the traffic of the published TCP ports 80, 443"),
        ("l1_can_see", "all network traffic and DNS queries"),
        ("l1_can_see", "when and how much is written to the scratch disk, which is encrypted"),
    ] {
        assert!(open[list].as_array().unwrap().contains(&item.into()), "{item} is not in {open}");
    }
}

#[test]
fn no_text_of_an_app_can_fake_a_line_or_an_argument() {
    let text = "a\" \"b\\\nstatus       0\r\x1b[2J\u{202e}\u{2028}\u{85}it's";
    let quoted = r#""a\" \"b\\\nstatus       0\r\u{1b}[2J\u{202e}\u{2028}\u{85}it's""#;
    let hostile = app_with(|app| {
        app.image = Image { digest: Some(text.into()), id: Some(format!("sha256:{text}")) };
        app.process.args = vec![text.into(), String::new()];
        app.process.env = [(text.into(), text.into()), ("A".into(), text.into())].into();
        app.process.workdir = format!("/{text}");
    });
    let described = describe(&hostile);
    assert!(described.contains(&format!("\narguments    {quoted} \"\"\n")), "{described}");
    assert!(described.contains(&format!("\nimage        {quoted}\n")), "{described}");

    let printed = |app: &Initdata| {
        let evidence = evidence(VMPL, app, receipt());
        let policy = challenging(&policy_text(VMPL, app)).expect_status(0);
        format!("{}{}", Unverified::of(&evidence), verifier().verify(&evidence, &policy).unwrap())
    };
    let text = printed(&hostile);
    assert_eq!(text.lines().count(), printed(&app()).lines().count());
    assert!(text.chars().all(|character| matches!(character, ' '..='~' | '\n' | '└' | '─')), "{text}");
}
