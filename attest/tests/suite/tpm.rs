//! Quotes of L1's TPM: who vouches for them, what a log may claim, and what pins let through.

use crate::fixture::*;
use nsvsm_attest::{AttestationReport, Check, Evidence, Policy, Tpm, Unverified, Verified};
use serde_json::{Value, json};
use snp_abi::chain::anchor_report_data;
use std::sync::LazyLock;
use test_ca::tpm::{Event, QuotingKey, event_log, pcrs};
use test_ca::{Boot, sign, signing_key};

const SHIM: [u8; 32] = [1; 32];
const GRUB: [u8; 32] = [2; 32];
const KERNEL: [u8; 32] = [3; 32];
const INITRD: [u8; 32] = [4; 32];
const EVIL: [u8; 32] = [0xee; 32];
const LINE: &str = "console=ttyS0 initrd=initrd";

static KEY: LazyLock<QuotingKey> = LazyLock::new(|| QuotingKey::from_seed(b"tpm"));

fn anchor() -> Evidence {
    let report = CHIP.sign(&BOOT.anchor_report(&CHIP, SVSM, &NONCE));
    Evidence::anchor(&report, &NONCE, BOOT.manifest(), CHIP.certificates())
}

fn direct() -> Vec<Event> {
    Event::direct_boot(KERNEL, LINE, INITRD)
}

/// GRUB measures its commands into PCR 8 and its files into 9. Shim and the firmware both measure the kernel.
fn from_disk() -> Vec<Event> {
    let loaders = [SHIM, GRUB, KERNEL, KERNEL].map(Event::program).to_vec();
    let command = Event { pcr: 8, ..Event::file([8; 32]) };
    let files = vec![command, Event::file([9; 32]), Event::command_line(LINE), Event::file(INITRD)];
    [vec![Event::secure_boot(true)], Event::ready_to_boot(), loaders, files].concat()
}

/// Without Secure Boot, Debian's GRUB starts the kernel itself, and measures it only as a file.
fn from_open_disk(files: &[[u8; 32]]) -> Vec<Event> {
    let loaders = [SHIM, GRUB].map(Event::program).to_vec();
    let files = files.iter().copied().map(Event::file).collect();
    let rest = vec![Event { pcr: 8, ..Event::file([8; 32]) }, Event::command_line(LINE), Event::file(INITRD)];
    [vec![Event::secure_boot(false)], Event::ready_to_boot(), loaders, files, rest].concat()
}

fn sign_quote(tpm: &mut Tpm, key: &QuotingKey, nonce: &[u8; 64]) {
    tpm.quote = key.quote(nonce, &tpm.pcrs);
    tpm.signature = key.sign(&tpm.quote);
}

/// What an honest TPM gives after `events`.
fn quoted(events: &[Event]) -> Tpm {
    let manifest = KEY.manifest();
    let mut tpm = Tpm {
        report: CHIP.sign(&CHIP.report(SVSM, anchor_report_data(&NONCE, &manifest))),
        manifest,
        quote: Vec::new(),
        signature: Vec::new(),
        pcrs: pcrs(events),
        log: event_log(events),
        command_line: Some(LINE.into()),
    };
    sign_quote(&mut tpm, &KEY, &NONCE);
    tpm
}

fn level(rules: &str) -> String {
    format!("[[level]]\nmeasurements = '{}'\n{rules}\n", hex::encode(SVSM))
}

fn pins() -> String {
    let [kernel, initrd] = [KERNEL, INITRD].map(hex::encode);
    format!("kernels = '{kernel}'\ninitrds = '{initrd}'\ncommand_lines = ['quiet', '{LINE}']\n")
}

fn disk_pins(events: &[Event]) -> String {
    let values = pcrs(events);
    let [shim, grub, commands, files] = [SHIM, GRUB, values[8], values[9]].map(hex::encode);
    pins()
        + &format!(
            "disk_boot = true\nboot_loaders = ['{shim}', '{grub}']\npcrs = {{ 8 = '{commands}', 9 = '{files}' }}\n"
        )
}

fn verdict(tpm: Tpm, rules: &str) -> Result<Verified, nsvsm_attest::Refusal> {
    verifier().verify(&anchor().with_tpm(tpm), &policy(&level(rules)))
}

fn changed(change: impl FnOnce(&mut Tpm)) -> Vec<Check> {
    let mut tpm = quoted(&direct());
    change(&mut tpm);
    failed(verdict(tpm, ""))
}

fn boot_json(verified: &Verified) -> Value {
    serde_json::from_str::<Value>(&verified.to_json()).unwrap()["boot"].take()
}

#[test]
fn a_verdict_shows_the_boot_and_whether_it_is_pinned() {
    let pinned = verdict(quoted(&direct()), &pins()).unwrap();
    let [kernel, initrd] = [KERNEL, INITRD].map(hex::encode);
    let rows = format!(
        "L1's boot, as the policy pins it:\nboot         direct\nSecure Boot  off\nboot loader  none\n\
         kernel       {kernel}\ninitrd       {initrd}\ncommand line \"{LINE}\"\n"
    );
    assert!(pinned.to_string().contains(&rows), "{pinned}");
    let expected = json!({
        "link": 0, "pinned": true, "direct": true, "secure_boot": false, "drivers": [], "boot_loaders": [],
        "kernel": kernel, "kernel_is_file": false, "initrd": initrd, "command_line": LINE,
        "pcrs": pcrs(&direct()).map(hex::encode), "replayed": Vec::from_iter(0..10),
    });
    assert_eq!(boot_json(&pinned), expected);
    assert!(pinned.note_codes().ends_with(&["no-revocation-list", "unpinned-acpi"]));

    let open =
        verdict(quoted(&from_disk()), &format!("pcrs.1 = '{}'", hex::encode(pcrs(&direct())[1]))).unwrap();
    let boot = open.boot().unwrap();
    assert!(open.to_string().contains("L1's boot, not pinned:\nboot         through the boot manager"));
    assert!(open.note_codes().ends_with(&["no-revocation-list", "unpinned-boot"]));
    assert_eq!(
        (&boot.boot_loaders[..], boot.kernel, boot.initrd),
        (&[SHIM, GRUB][..], Some(KERNEL), Some(INITRD))
    );
    assert!(boot.secure_boot && !open.is_boot_pinned());
}

#[test]
fn only_this_vms_svsm_can_vouch_for_the_key() {
    let resigned = |change: fn(&mut AttestationReport)| {
        changed(|tpm| {
            change(&mut tpm.report);
            tpm.report = CHIP.sign(&tpm.report);
        })
    };
    assert_eq!(resigned(|_| {}), []);
    assert_eq!(resigned(|report| report.report_id[31] ^= 1), [Check::TpmOtherVm]);
    assert_eq!(resigned(|report| report.measurement = GUEST), [Check::TpmOtherVm]);
    assert_eq!(resigned(|report| report.vmpl = 1), [Check::TpmVmpl]);
    assert_eq!(changed(|tpm| tpm.report = sign(&tpm.report, &signing_key(b"other"))), [Check::TpmReport]);
    assert_eq!(changed(|tpm| tpm.report = flipped(&tpm.report, 0x400)), [Check::SignaturePadding]);
    let own_key = |tpm: &mut Tpm| {
        let other = QuotingKey::from_seed(b"other");
        tpm.manifest = other.manifest();
        sign_quote(tpm, &other, &NONCE);
    };
    assert_eq!(changed(own_key), [Check::TpmBinding]);
    let anchor_again = |tpm: &mut Tpm| {
        tpm.report = *anchor().links()[0].report();
        tpm.manifest = BOOT.manifest().into();
    };
    assert_eq!(changed(anchor_again), [Check::TpmManifest]);
    let lone = report_with(|_| {}).with_tpm(quoted(&direct()));
    assert_eq!(failed(verifier().verify(&lone, &waived())), [Check::TpmLink]);
}

#[test]
fn a_quote_must_be_that_keys_over_this_nonce_and_these_pcrs() {
    assert_eq!(changed(|tpm| sign_quote(tpm, &QuotingKey::from_seed(b"other"), &NONCE)), [Check::OtherTpm]);
    assert_eq!(changed(|tpm| sign_quote(tpm, &KEY, &[0; 64])), [Check::QuoteNonce]);
    assert_eq!(changed(|tpm| *tpm.quote.last_mut().unwrap() ^= 1), [Check::QuoteSignature]);
    assert_eq!(changed(|tpm| tpm.signature.push(0)), [Check::QuoteSignature]);
    assert_eq!(changed(|tpm| tpm.pcrs[23][0] ^= 1), [Check::PcrDigest]);
    // The key signs whatever L1 likes that lacks the magic, other attestations, and quotes of fewer PCRs.
    for offset in [0, 5, 110] {
        let signed = |tpm: &mut Tpm| {
            tpm.quote[offset] ^= 1;
            tpm.signature = KEY.sign(&tpm.quote);
        };
        assert_eq!(changed(signed), [Check::QuoteFormat], "{offset}");
    }
}

#[test]
fn an_edited_log_is_refused_even_with_no_pins() {
    let edited = |edit: fn(&mut Vec<Event>)| {
        let mut events = direct();
        edit(&mut events);
        changed(|tpm| tpm.log = event_log(&events))
    };
    assert_eq!(edited(|events| events[1].digest = EVIL), [Check::LogReplay]);
    assert_eq!(edited(|events| events.swap(1, 2)), [Check::LogReplay]);
    assert_eq!(edited(|events| drop(events.pop())), [Check::LogReplay]);
    assert_eq!(edited(|events| events.push(Event::program(EVIL))), [Check::LogReplay]);
    assert_eq!(edited(|events| events[1].kind = 3), [Check::LogReplay]);
    assert_eq!(edited(|events| events[0].data = Event::secure_boot(true).data), [Check::LogData]);
    assert_eq!(edited(|events| events[1].pcr = 24), [Check::LogFormat]);
    assert_eq!(edited(|events| events.resize(4097, Event::file(EVIL))), [Check::LogFormat]);
    assert_eq!(changed(|tpm| tpm.log.truncate(tpm.log.len() - 1)), [Check::LogFormat]);
    assert_eq!(changed(|tpm| tpm.log.clear()), [Check::LogFormat]);
}

#[test]
fn no_verdict_rests_on_what_digests_do_not_cover() {
    let mut events = direct();
    events[0] = Event { kind: 13, data: Event::secure_boot(true).data, ..events[0].clone() };
    events[1] = Event { kind: 13, data: b"\\good-kernel".into(), ..events[1].clone() };
    events.push(Event::secure_boot(true));
    let tpm = Tpm { command_line: Some("lockdown=confidentiality".into()), ..quoted(&events) };
    let verified = verdict(tpm.clone(), &pins()).unwrap();
    assert_eq!(
        (verified.boot().unwrap().kernel, &verified.boot().unwrap().command_line),
        (Some(KERNEL), &None)
    );
    let shown = format!("{verified}{}", verified.to_json());
    assert!(!shown.contains("good-kernel") && !shown.contains("lockdown"));
    assert_eq!(failed(verdict(tpm, "require_secure_boot = true")), [Check::SecureBoot]);

    let line = "\u{1b}[2J\"\nkernel";
    let tpm = Tpm { command_line: Some(line.into()), ..quoted(&Event::direct_boot(KERNEL, line, INITRD)) };
    assert!(verdict(tpm, "").unwrap().to_string().contains(r#"command line "\u{1b}[2J\"\nkernel""#));
}

#[test]
fn what_l1_measures_later_is_quoted_and_not_replayed() {
    let logged = [direct(), [11, 14].map(|pcr| Event { pcr, ..Event::file(SHIM) }).into()].concat();
    let later = [logged.clone(), [10, 11, 15].map(|pcr| Event { pcr, ..Event::file(GRUB) }).into()].concat();
    let tpm = Tpm { log: event_log(&logged), ..quoted(&later) };
    let with_pcr =
        |value: [u8; 32]| verdict(tpm.clone(), &format!("{}pcrs.11 = '{}'", pins(), hex::encode(value)));
    assert_eq!(with_pcr(pcrs(&later)[11]).unwrap().boot().unwrap().replayed[9..], [9, 14]);
    assert_eq!(failed(with_pcr(pcrs(&logged)[11])), [Check::Pcr]);
}

#[test]
fn another_boot_cannot_measure_its_way_past_the_pins() {
    use Check::*;
    let after = |events: Vec<Event>, later: &[Event]| [&events[..], later].concat();
    let good_files = [Event::command_line(LINE), Event::file(INITRD)];
    let evil_kernel = || Event::direct_boot(EVIL, LINE, INITRD);
    let evil_line = || Event::direct_boot(KERNEL, "init=/bin/sh", INITRD);
    let evil_initrd = || Event::direct_boot(KERNEL, LINE, EVIL);
    let disguised = |mut events: Vec<Event>| {
        events[1].kind = 0x8000_0002;
        events
    };
    let cases: [(Vec<Event>, &[Check]); 12] = [
        (direct(), &[]),
        (evil_kernel(), &[Kernel]),
        (evil_line(), &[CommandLine]),
        (evil_initrd(), &[Initrd]),
        (direct()[..direct().len() - 1].into(), &[Initrd]),
        (after(evil_kernel(), &[Event::program(KERNEL)]), &[BootLoader]),
        (after(disguised(evil_kernel()), &[Event::program(KERNEL)]), &[BootLoader]),
        (after(evil_line(), &good_files), &[CommandLine, LaterEvents]),
        (after(evil_initrd(), &good_files[1..]), &[Initrd, LaterEvents]),
        (after(vec![Event { pcr: 2, ..Event::program(EVIL) }], &direct()), &[FirmwareDriver]),
        // From a disk, `initrd=` names a file that Linux does not measure. That file then measures the good one.
        (after(after(Event::ready_to_boot(), &[Event::program(KERNEL)]), &good_files), &[BootPath]),
        (after(direct(), &[Event::action("Returning from EFI Application from Boot Option")]), &[BootPath]),
    ];
    for (index, (events, checks)) in cases.into_iter().enumerate() {
        assert_eq!(failed(verdict(quoted(&events), &pins())), checks, "case {index}");
    }
    let without_initrd = format!("kernels = '{}'\ncommand_lines = '{LINE}'", hex::encode(KERNEL));
    assert_eq!(failed(verdict(quoted(&direct()), &without_initrd)), [Initrd]);
    assert_eq!(failed(verifier().verify(&anchor(), &policy(&level(&pins())))), [NoQuote]);
}

#[test]
fn a_disk_boot_is_pinned_with_its_loaders_in_order_and_all_that_they_read() {
    let edited = |edit: fn(&mut Vec<Event>)| {
        let mut events = from_disk();
        edit(&mut events);
        failed(verdict(quoted(&events), &(disk_pins(&from_disk()) + "require_secure_boot = true")))
    };
    assert_eq!(edited(|_| {}), []);
    assert!(edited(|events| events[0] = Event::secure_boot(false)).contains(&Check::SecureBoot));
    assert_eq!(edited(|events| events.swap(10, 11)), [Check::BootLoader]);
    assert_eq!(edited(|events| events[14].digest = EVIL), [Check::Pcr]);
    assert_eq!(edited(|events| events[15].digest = EVIL), [Check::Pcr]);
}

#[test]
fn grub_is_not_taken_for_the_kernel_that_it_only_read() {
    let good = from_open_disk(&[[9; 32], KERNEL, INITRD]);
    let shown = verdict(quoted(&good), "").unwrap().to_string();
    let [grub, kernel] = [GRUB, KERNEL].map(hex::encode);
    assert!(shown.contains(&format!("boot loader  {grub}\nkernel file  {kernel}\n")), "{shown}");
    let rules = disk_pins(&good);
    assert_eq!(failed(verdict(quoted(&good), &rules)), []);
    let changed = from_open_disk(&[[9; 32], EVIL, INITRD]);
    assert_eq!(failed(verdict(quoted(&changed), &rules)), [Check::Kernel, Check::Pcr]);

    // Of two initrds Linux measures the whole, so nothing marks the kernel. PCR 9 pins it all the same.
    let two = from_open_disk(&[KERNEL, [5; 32], [6; 32]]);
    let no_kernels = |events| disk_pins(events).replacen("kernels", "# kernels", 1);
    let verified = verdict(quoted(&two), &no_kernels(&two)).unwrap();
    assert!(verified.is_boot_pinned() && verified.boot().unwrap().kernel.is_none());
    let secure = from_disk();
    assert_eq!(failed(verdict(quoted(&secure), &no_kernels(&secure))), [Check::Kernel]);
}

#[test]
fn pins_that_would_let_anything_run_are_no_policy() {
    let digest = hex::encode(KERNEL);
    for (rules, message) in [
        (format!("kernels = '{digest}'"), "line 2: in this level, `kernels` needs `command_lines`"),
        (format!("initrds = '{digest}'"), "need `kernels`"),
        ("command_lines = 'quiet'".into(), "need `kernels`"),
        (format!("{}disk_boot = true\npcrs.9 = '{digest}'", pins()), "needs 8 and 9"),
        (format!("pcrs.24 = '{digest}'"), "line 4: expected a PCR's number from 0 to 23"),
        (format!("pcrs.07 = '{digest}'"), "found \"07\""),
    ] {
        assert_error(Policy::parse(format!("version = 1\n{}", level(&rules)).as_bytes()), message);
    }
}

#[test]
fn pins_survive_a_corim() {
    let corim =
        Policy::to_corim(format!("version = 1\n{}", level(&disk_pins(&from_disk()))).as_bytes()).unwrap();
    let policy = Policy::parse(&corim).unwrap().expect_report_data(NONCE);
    let judge = |evidence: Evidence| failed(verifier().verify(&evidence, &policy));
    assert_eq!(judge(anchor().with_tpm(quoted(&from_disk()))), []);
    assert!(judge(anchor().with_tpm(quoted(&direct()))).contains(&Check::BootLoader));
    assert_eq!(judge(anchor()), [Check::NoQuote]);
}

#[test]
fn a_chain_carries_the_quote_of_its_last_svsm_and_no_secret_goes_to_that() {
    let guest = format!("[[level]]\nmeasurements = '{}'\n", hex::encode(GUEST));
    let evidence = chain().with_tpm(quoted(&direct()));
    let judge = |evidence: &Evidence, text: String| failed(verifier().verify(evidence, &policy(&text)));
    assert_eq!(judge(&evidence, level(&pins()) + &guest), []);
    assert_eq!(judge(&evidence, level("") + &guest + &pins()), [Check::NoQuote]);

    // The outer VM's quote cannot pass for that of an SVSM in a keyed guest.
    let inner = Boot::from_seed(b"inner");
    let binding = snp_abi::keyed::bind_parent(BOOT.public_key(), &NONCE);
    let report = AttestationReport { report_id: [7; 32], ..inner.anchor_report(&CHIP, SVSM, &binding) };
    let own = Evidence::anchor(&CHIP.sign(&report), &binding, inner.manifest(), Vec::new());
    let keyed = anchor().with_keyed_guest(&own.links()[0], &BOOT.endorse(&report), &NONCE);
    let mut tpm = quoted(&direct());
    let levels = || level("") + &level(&pins()) + "allow_keyed = true";
    assert!(judge(&keyed.clone().with_tpm(tpm.clone()), levels()).contains(&Check::TpmOtherVm));
    tpm.report =
        CHIP.sign(&AttestationReport { report_data: anchor_report_data(&binding, &tpm.manifest), ..report });
    sign_quote(&mut tpm, &KEY, &binding);
    assert_eq!(judge(&keyed.with_tpm(tpm), levels()), []);

    let for_secret = policy(&(level(&pins()) + "trust_guest_key = true")).expect_key(NONCE);
    assert_eq!(
        failed(verifier().verify(&anchor().with_tpm(quoted(&direct())), &for_secret)),
        [Check::SecretToL1]
    );
}

#[test]
fn only_evidence_with_a_quote_has_version_3() {
    let evidence = anchor().with_tpm(quoted(&direct()));
    assert_eq!(Evidence::parse(evidence.to_json().as_bytes()).as_ref(), Ok(&evidence));
    assert!(Unverified::of(&evidence).to_string().contains("L1's boot, not verified\nboot         direct"));
    let good: Value = serde_json::from_str(&evidence.to_json()).unwrap();
    assert_eq!(good["version"], 3);
    for (pointer, value, message) in [
        ("/version", json!(1), "which evidence of version 1 cannot have"),
        ("/tpm", Value::Null, "version 3, but has no \"tpm\""),
        ("/tpm/pcrs", json!("AAAA"), "tpm: its list of PCRs has 3 bytes, not 768"),
        ("/tpm/log", json!("AAAA".repeat(180_000)), "the limit is 524288"),
        ("/tpm/command_line", json!("a".repeat(4097)), "the limit is 4096"),
    ] {
        let mut file = good.clone();
        *file.pointer_mut(pointer).unwrap() = value;
        assert_error(Evidence::parse(file.to_string().as_bytes()), message);
    }
}

#[cfg(feature = "images")]
#[test]
fn a_policy_from_evidence_accepts_that_boot_and_no_other() {
    use nsvsm_attest::{Choices, levels_of_evidence};
    let odd_line = "a=\"b\\c\" \u{1b}é";
    let boots = [
        quoted(&direct()),
        quoted(&from_disk()),
        quoted(&from_open_disk(&[KERNEL, INITRD])),
        quoted(&from_open_disk(&[KERNEL, [5; 32], [6; 32]])),
        quoted(
            &[vec![Event { pcr: 2, ..Event::program(GRUB) }], Event::direct_boot(SHIM, LINE, INITRD)]
                .concat(),
        ),
        Tpm { command_line: None, ..quoted(&Event::direct_boot(KERNEL, "unclaimed", INITRD)) },
        Tpm { command_line: Some(odd_line.into()), ..quoted(&Event::direct_boot(KERNEL, odd_line, INITRD)) },
    ];
    let boots = boots.map(|tpm| anchor().with_tpm(tpm));
    for model in &boots {
        let text = Policy::write(&levels_of_evidence(model, Choices::default()).unwrap(), Some(&NONCE));
        assert!(text.chars().all(|character| matches!(character, ' '..='~' | '\n')));
        let policy = Policy::parse(text.as_bytes()).unwrap();
        for evidence in &boots {
            assert_eq!(verifier().verify(evidence, &policy).is_ok(), evidence == model, "{text}");
        }
    }
    let edited = anchor().with_tpm(Tpm { log: event_log(&from_disk()), ..quoted(&direct()) });
    assert_error(levels_of_evidence(&edited, Choices::default()), "does not lead to its PCRs");

    // Each would take any initrd.
    let start = |events: &[Event]| [vec![Event::secure_boot(false)], events.to_vec()].concat();
    let kernel = [Event::program(KERNEL)];
    let line = "initrd=\\file";
    let unmeasured = [
        [start(&kernel), Event::ready_to_boot()].concat(),
        [start(&kernel), Event::ready_to_boot(), vec![Event::command_line(line)]].concat(),
        [start(&Event::ready_to_boot()), kernel.to_vec(), vec![Event::command_line(line)]].concat(),
    ];
    for events in unmeasured {
        let evidence = anchor().with_tpm(Tpm { command_line: Some(line.into()), ..quoted(&events) });
        assert_error(levels_of_evidence(&evidence, Choices::default()), "its command line or its initrd");
    }
}

#[test]
fn each_rule_about_the_boot_needs_a_quote() {
    for rule in ["require_secure_boot = true".into(), format!("pcrs.1 = '{}'", hex::encode(EVIL))] {
        assert_eq!(failed(verifier().verify(&anchor(), &policy(&level(&rule)))), [Check::NoQuote], "{rule}");
    }
}

#[test]
fn a_disk_boots_command_line_must_be_the_listed_one() {
    let only = |line| disk_pins(&from_disk()).replace(&format!("'quiet', '{LINE}'"), &format!("'{line}'"));
    assert_eq!(failed(verdict(quoted(&from_disk()), &only(LINE))), []);
    assert_eq!(failed(verdict(quoted(&from_disk()), &only("quiet"))), [Check::CommandLine]);
}

#[test]
fn a_pinned_pcr_9_stands_for_the_initrd_and_all_after_it() {
    let events = [direct(), vec![Event::file(GRUB)]].concat();
    let rules = format!("kernels = '{}'\npcrs.9 = '{}'", hex::encode(KERNEL), hex::encode(pcrs(&events)[9]));
    assert_eq!(failed(verdict(quoted(&events), &rules)), []);
}

#[test]
fn a_refusal_names_the_boot_that_was_expected_and_the_one_that_was_found() {
    let refusal = verdict(quoted(&from_disk()), &pins()).unwrap_err();
    let told = |check| {
        let failure = refusal.failures().iter().find(|failure| failure.check == check).unwrap();
        (failure.expected.as_str(), failure.found.as_str())
    };
    assert_eq!(told(Check::BootPath), ("a direct boot", "a boot through the boot manager"));
    let loaders = [SHIM, GRUB].map(hex::encode).join(", then ");
    assert_eq!(told(Check::BootLoader), ("none", loaders.as_str()));
}
