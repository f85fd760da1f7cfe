//! `nsvsm selftest --hardware`, with `nsvsm-qemu` in place of the hardware.

use crate::harness::junit::statuses;
use crate::harness::{Finished, Folder, NSVSM, assert_contains};
use serde_json::{Value, json};
use std::os::unix::fs::symlink;

/// A folder with `nsvsm-qemu`, and with `qemu`, which runs it after these arms of a `case` on its arguments.
fn with_qemu(arms: &str) -> Folder {
    let folder = Folder::new();
    symlink(NSVSM, folder.path("nsvsm-qemu")).unwrap();
    let script = format!("#!/bin/sh\ncase \"$*\" in\n{arms}\nesac\nexec ./nsvsm-qemu \"$@\"\n");
    // Written by another process: a fork of this one could still hold it open when it is run.
    folder.run("sh", &["-c", "printf %s \"$0\" >qemu; chmod +x qemu", &script]).exits(0);
    folder
}

fn kit(folder: &Folder, line: &str) -> (Finished, Value) {
    let line = format!("selftest --hardware --out kit.json {line}");
    let run = folder.nsvsm(&Vec::from_iter(line.split(' ')));
    let file = std::fs::read(folder.path("kit.json")).unwrap_or_else(|_| panic!("{run:?}"));
    (run, serde_json::from_slice(&file).unwrap())
}

#[test]
fn the_kit_runs_on_nsvsm_qemu_and_says_that_it_is_emulated() {
    let (run, file) =
        kit(&with_qemu(""), "--qemu ./nsvsm-qemu conversion missing-plane plane-ipi demo-sample");
    run.exits(0).prints("4 the same, 0 different").prints("This result is emulated");
    assert_eq!((&file["format"], &file["version"]), (&json!("nested-svsm-hardware"), &json!(1)));
    assert_eq!(file["platform"], "emulated");
    assert_contains(file["because"].as_str().unwrap(), "the emulator's test root");
    assert_contains(file["host"]["qemu"].as_str().unwrap(), "QEMU emulator version");

    let expected = [
        ("conversion", "finished", "not 0x5ec2e75ec2e7"),
        ("missing-plane", "died", "VMPL0 completed 5 of 6 steps"),
        ("plane-ipi", "finished", "vector 0x30"),
        ("demo-sample", "finished", "link 1 is verified as"),
    ];
    for (index, (name, ending, result)) in expected.into_iter().enumerate() {
        let case = &file["cases"][index];
        assert_eq!((&case["name"], &case["agree"]), (&json!(name), &json!(true)));
        for answer in [&case["emulator"], &case["host"]] {
            assert_eq!(answer["ending"], ending);
            assert_contains(&answer["results"].to_string(), result);
        }
    }
}

/// This QEMU is of a version that wants the VMSA in memory. With two vCPUs it does as QEMU does when KVM fails.
#[test]
fn a_host_that_answers_otherwise_fails_the_kit() {
    let folder = with_qemu(
        "-version) echo QEMU emulator version 11.1.0; ./nsvsm-qemu -version | tail -n 1; exit;;
        '-smp 2 '*) echo 'error: kvm run failed Invalid argument' >&2; exec sleep 60;;",
    );
    let (run, file) = kit(&folder, "--qemu ./qemu --json --junit kit.xml validation create-wakes");
    let results = run.document("selftest");
    assert_eq!(
        json!([results["suite"], results["emulated"], results["passed"]]),
        json!(["hardware", true, false])
    );
    assert_eq!(folder.junit("kit.xml", &results), "selftest --hardware (emulated)");
    assert_eq!(statuses(&results), ["passed", "failed"]);
    run.exits(1)
        .complains("same    validation")
        .complains("DIFFERS create-wakes")
        .complains("\n        host:     the VM died; KVM stopped the VM: error: kvm run failed")
        .complains("This result is emulated, and says nothing of hardware: the QEMU says");
    assert_eq!(file["host"]["vmsa"], "memory");
    assert_eq!(file["cases"][1]["agree"], false);
    assert_eq!(file["cases"][1]["host"]["results"], json!([]));
}
