//! Hex, sizes and numbers in files, and in the options that a command reads itself. The program's own tests have the
//! options that its parser reads.

use crate::harness::attest::{attest, folder_with_report};
use crate::harness::{Folder, tiny_image};
use igvm_images::Plan;
use std::ffi::OsString;

/// The ways to write these bytes.
fn hex_spellings(bytes: &[u8]) -> [String; 5] {
    let lower = hex::encode(bytes);
    let upper = lower.to_uppercase();
    let colons = Vec::from_iter(bytes.iter().map(|byte| format!("{byte:02X}"))).join(":");
    [format!("0x{lower}"), format!("0X{upper}"), colons, lower, upper]
}

fn number_spellings(number: u64) -> [String; 4] {
    [format!("{number}"), format!("{number:#x}"), format!("{number:#X}"), format!("0X{number:X}")]
}

/// Each is given a value that the report lacks, so that the refusal says what was understood.
#[test]
fn verify_reads_each_option_and_each_key_of_a_policy_in_every_spelling() {
    let folder = folder_with_report();
    let verify = |rule: &str, option: &str| {
        folder.write("policy", format!("version = 0X1\nmax_depth = 0X2\n[[level]]\n{rule}"));
        let line =
            format!("verify report.bin --cert table.bin --trust-root root.pem --policy policy {option}");
        attest(&folder, line.trim_end()).exits(1)
    };
    for (name, size) in [
        ("--measurement", 48),
        ("--report-data", 64),
        ("measurements", 48),
        ("nonce", 64),
        ("report_data", 64),
        ("host_data", 32),
        ("id_keys", 48),
        ("author_keys", 48),
        ("family_ids", 16),
        ("image_ids", 16),
        ("chip_ids", 64),
    ] {
        for text in hex_spellings(&vec![0xcd; size]) {
            let run = match name.starts_with("--") {
                true => verify("", &format!("{name} {text}")),
                false => verify(&format!("{name} = '{text}'"), ""),
            };
            run.prints(&format!("expected: {}\n", "cd".repeat(size)));
        }
    }
    for (key, number, expected) in [
        ("vmpl", 3, "VMPL 3"),
        ("min_guest_svn", 0xab, "at least 171"),
        ("guest_policy", 0x13_00ab, "guest policy 0x1300ab"),
        ("min_tcb.snp", 0xfe, "at least snp 254"),
    ] {
        for text in number_spellings(number) {
            verify(&format!("{key} = {text}"), "").prints(&format!("expected: {expected}"));
        }
    }
}

#[test]
fn check_reads_a_digest_in_every_spelling() {
    let folder = Folder::new();
    folder.write("image", tiny_image(&[]));
    let digest = Plan::from_igvm(&tiny_image(&[])).unwrap().measure();
    for text in hex_spellings(&digest) {
        let run = folder.nsvsm(&["image", "check", "image", "--expect", &text]);
        run.prints(&format!("ok           the launch digest is {}", hex::encode(digest)));
    }
}

#[test]
fn a_recipe_a_plan_and_a_confine_policy_take_every_spelling_of_a_number() {
    let folder = Folder::new();
    for index in 0..4 {
        let spelled = |pairs: &[(&str, u64)]| -> String {
            pairs
                .iter()
                .map(|(key, number)| format!("{key} = {}\n", number_spellings(*number)[index]))
                .collect()
        };
        folder.write(
            "r",
            spelled(&[("version", 1), ("policy", 0xb0000), ("l1_vmpl", 2), ("svsm_memory_mib", 0x1a)]),
        );
        folder.nsvsm(&["image", "build", "r", "-o", "image"]).exits(0);
        let image = folder.nsvsm(&["image", "inspect", "image"]).exits(0);
        image.prints("Policy       0xb0000").prints("L1 at VMPL2, log level info, 26 MiB");

        let numbers =
            [("rounds", 0xa), ("repetitions", 0xb), ("warmups", 0xc), ("pause", 0xd), ("timeout", 0xe)];
        let sizes = [("version", 1), ("cpus", 0xf), ("memory_mib", 0x2a0), ("disk_mib", 0xab)];
        let plan =
            format!("{}{}[[benchmark]]\nname = 'a'\ncommand = 'true'", spelled(&numbers), spelled(&sizes));
        let plan =
            serde_json::json!(bench::Plan::parse(plan.as_bytes(), &bench::Overrides::default()).unwrap());
        for (key, number) in numbers.iter().chain(&sizes[1..]) {
            assert_eq!(plan[key].as_f64(), Some(*number as f64), "{key}");
        }

        // The refusal quotes the value, and would not come for a mask that was misread as all ones.
        let condition = spelled(&[("index", 1), ("equals", 0xab), ("mask", 0xa)]);
        let rule = "[[rule]]\ncalls = ['open']\naction = 'deny'\n[[rule.arguments]]";
        folder.write("policy", format!("version = 1\n{rule}\n{condition}"));
        let run = folder.nsvsm(&["confine", "--measure", "--policy", "policy", "true"]);
        run.exits(2).complains("0xab has bits outside its mask");
    }
}

#[test]
fn qemus_options_keep_qemus_meaning() {
    let parse = |line: &str| {
        let line = format!(
            "-bios a -machine memory-backend=ram,memory-encryption=s -object sev-snp-guest,id=s,{line}"
        );
        vm::drop_in::CommandLine::parse(&Vec::from_iter(line.split(' ').map(OsString::from)))
            .unwrap()
            .launch
            .unwrap()
    };
    for text in number_spellings(0xb0000) {
        assert_eq!(parse(&format!("policy={text}")).guest.policy, Some(0xb0000));
    }
    let backend = "-object memory-backend-memfd,id=ram,size";
    for (option, value) in [
        ("-m size", "512"),
        ("-m size", "0.5g"),
        (backend, "536870912"),
        (backend, "0X20000000"),
        (backend, "512M"),
    ] {
        assert_eq!(parse(&format!("id=s {option}={value}")).memory, 512 << 20, "{option}={value}");
    }
}
