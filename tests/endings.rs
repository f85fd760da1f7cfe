//! The account of a VM that ends badly, in words and in `--result`, with guests of a few instructions.

use crate::harness::{Finished, Folder, terminating_image, tiny_image};
use serde_json::{Value, json};
use snp_abi::termination::Termination;

fn boot(folder: &Folder, image: &[u8], options: &[&str]) -> (Finished, Value) {
    folder.write("image", image);
    let run = folder.in_l1(&[&["image", "--result", "result.json"], options].concat(), &[], "true");
    (run, folder.result())
}

#[test]
fn a_termination_request_is_decoded() {
    let folder = Folder::new();
    let (run, result) =
        boot(&folder, &terminating_image(Termination::SVSM_NO_AP_CREATION), &["--trace", "trace"]);
    let run = run.exits(1).complains("the SVSM needs the host feature AP Creation (set 7, code 0x2)");
    assert_ne!(folder.text("trace"), "");
    let expected = json!({
        "format": "nested-svsm-boot-result", "version": 1, "emulated": true,
        "outcome": "termination-request", "set": 7, "code": 2, "reason": "the SVSM needs the host feature AP Creation",
        "vcpu": 0, "vmpl": 0, "rip": "0xf015",
        "message": run.stderr.lines().find_map(|line| line.strip_prefix("error: ")),
        "host": "standard", "seed": 0, "faults": [], "throttle": null, "acts": {},
    });
    assert_eq!(result, expected);
}

#[test]
fn a_hang_says_where_each_vcpu_is() {
    let jump_to_itself = tiny_image(b"\xeb\xfe");
    let (run, result) = boot(&Folder::new(), &jump_to_itself, &["--smp", "2", "--timeout", "2"]);
    run.exits(1).complains("timed out after 2 s\n  vCPU 0 ").complains("\n  vCPU 1 ");
    assert_eq!(result["outcome"], "timed-out");
}

#[test]
fn a_halt_for_good_ends_the_vm_at_once() {
    let (run, result) = boot(&Folder::new(), &tiny_image(b"\xf4"), &[]);
    run.exits(1).complains("every vCPU has halted").complains("RIP 0xf001");
    assert_eq!(result["outcome"], "halted");
}

#[test]
fn each_other_end_has_its_name_and_replaces_the_last_result() {
    let folder = Folder::new();
    // cpuid: its #VC finds a vector table that is not validated.
    let crash = tiny_image(b"\x0f\xa2");
    let cases: [(&[u8], &[&str], i32, &str); 5] = [
        (&terminating_image(Termination::SVSM_PANIC), &[], 1, "panic"),
        (&crash, &[], 1, "triple-fault"),
        (b"IGVM", &[], 2, "launch-refused"),
        (&crash, &["--", "-device", "none-such"], 1, "qemu-failed"),
        (&crash, &["--smp", "1", "--", "-smp", "2"], 1, "launch-refused"),
    ];
    for (image, options, status, outcome) in cases {
        let (run, result) = boot(&folder, image, options);
        run.exits(status);
        assert_eq!(result["outcome"], outcome, "{result:#}");
    }
}
