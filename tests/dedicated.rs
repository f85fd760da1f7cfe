//! Linux guests on the `standard` host, where each gets whole vCPUs of L1's.

use crate::harness::kernel_log::assert_no_trouble;
use crate::harness::{Finished, Folder, assert_contains, outside_tool};
use snp_abi::report::AttestationReport;
use std::collections::BTreeSet;
use std::env;
use zerocopy::FromBytes;

/// How each guest ends, in turn: its name in the script, the VMM's status, and what that says.
const ENDINGS: [(&str, u8, &str); 8] = [
    ("exit", 7, "2 "),
    ("kill", 137, "ready"),
    ("panic", 1, "it panicked or rebooted"),
    ("spin", 137, "ready"),
    ("reboot", 1, "it panicked or rebooted"),
    ("sysrq", 1, "it panicked or rebooted"),
    ("halt", 1, "halted"),
    ("early", 137, ""),
];

/// One boot of L1 serves every check. `NSVSM_DEDICATED_GUESTS` sets how many guests start and end in turn.
#[test]
fn l1_gets_its_cpus_back_however_a_guest_ends() {
    let Some(snpguest) = outside_tool("snpguest") else { return };
    let guests = env::var("NSVSM_DEDICATED_GUESTS").map_or(4, |count| count.parse().unwrap());
    let folder = Folder::new();
    folder.write("job", "#!/bin/sh\ntr -d '\\0' </dev/vda >script && sh script\n");
    let append = format!("--append={}", vm::StockGuest::QUICK);
    let options = ["--relocatable", "--job", "job", "--copy", snpguest.to_str().unwrap(), &append];
    folder.linux_image("guest.igvm", &options).exits(0);
    folder.linux_image("debug.igvm", &["--memory", "256M", &append]).exits(0);
    folder.write("disk", [b"L1's disk".as_slice(), &[0; 503]].concat());

    let options = "--smp 3 --memory 2560M --containers --disk disk --copy guest.igvm --copy debug.igvm --trace trace --timeout 1800";
    let script = format!("GUESTS={guests}\n{}", include_str!("dedicated/l1.sh"));
    let run = folder.in_l1(&options.split(' ').collect::<Vec<_>>(), &[], &script).exits(0);
    run.stdout.lines().for_each(|line| println!("{line:.200}"));

    let before = run.value("before");
    let ended: Vec<_> = run.stdout.lines().filter(|line| line.starts_with("ended ")).collect();
    assert_eq!(ended.len(), guests);
    for (line, (name, status, said)) in ended.into_iter().zip(ENDINGS.into_iter().cycle()) {
        assert!(line.starts_with(&format!("ended {name} {status} ")) && line.contains(said), "{line}");
        assert!(line.ends_with(&format!("| {before}")), "{line}");
    }
    assert!(before.starts_with("3 "));
    assert_eq!(["after", "disk", "shell"].map(|it| run.value(it)), [before, "L1's disk", "1"]);
    assert_no_trouble(&folder.text("console.log"));
    // Each arena has 8 MiB.
    assert!(run.value("lost").parse::<i32>().unwrap() < 24, "{}", run.value("lost"));

    two_guests_attest(&folder, &run);
    assert_eq!(["beside-two", "beside-one"].map(|it| run.value(it)), ["1", "50000"]);
    assert_contains(run.value("online"), "busy");
    assert_contains(run.value("third"), "the guest needs 1, and L1 can spare 0");
    assert_contains(run.value("confined"), "L1 has just one online");
    touches_no_device_of_l1s(&folder.text("trace"));
}

/// They have other vCPUs, addresses and VMPLs, and the digest of the one file.
fn two_guests_attest(folder: &Folder, run: &Finished) {
    let bytes = |guest: &str, what: &str| hex::decode(run.value(&format!("{guest}-{what}"))).unwrap();
    let parts = vm::Parts::open().unwrap();
    folder.write("svsm.igvm", parts.svsm_image().unwrap());
    folder.write("root.pem", vm::ChipFile::locate(parts.cache()).unwrap().open().unwrap().root_pem());
    folder
        .write("policy.toml", folder.nsvsm(&["attest", "policy", "svsm.igvm", "guest.igvm"]).exits(0).stdout);
    for guest in ["first", "second"] {
        let report = AttestationReport::read_from_bytes(&bytes(guest, "report")).unwrap();
        assert_eq!(hex::encode(report.measurement), folder.measurement("guest.igvm"));
        folder.write("evidence", bytes(guest, "evidence"));
        let evidence = nsvsm_attest::Evidence::parse(&folder.read("evidence")).unwrap();
        let challenge = hex::encode(evidence.links().last().unwrap().report().report_data);
        let fixed = ["attest", "verify", "evidence", "--policy", "policy.toml", "--trust-root", "root.pem"];
        folder
            .nsvsm(&[&fixed[..], &["--report-data", &challenge]].concat())
            .exits(0)
            .prints("Verified (emulated)");
    }
    assert_ne!(run.value("first-vmpl"), run.value("second-vmpl"));
    assert_eq!(bytes("first", "key"), bytes("second", "key"));
    assert!(bytes("first", "key").iter().any(|&byte| byte != 0));
}

/// Linux looks for one graphics chip before it reads its command line. Its own APIC is all else that it reaches.
fn touches_no_device_of_l1s(trace: &str) {
    let of_guests = trace.lines().filter(|line| line.contains(" VMPL2: ") || line.contains(" VMPL3: "));
    let place = |line: &str| {
        let words: Vec<_> = line.split(' ').collect();
        let info = u64::from_str_radix(words.get(5)?.strip_prefix("0x")?, 16).ok()?;
        match words[3] {
            "IOIO" => Some(info >> 16),
            "MMIO_READ" | "MMIO_WRITE" => Some(info & !0xfff),
            _ => None,
        }
    };
    assert_eq!(of_guests.filter_map(place).collect::<BTreeSet<_>>(), [0xcf8, 0xcfc, 0xfee0_0000].into());
}
