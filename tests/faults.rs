//! Our SVSM, OVMF and Linux under `nsvsm boot --fault`. emulator/tests/conformance shows each fault by itself.

use crate::harness::{Finished, Folder};
use serde_json::{Value, json};

fn boot(faults: &str, script: &str) -> (Finished, Value) {
    let folder = Folder::new();
    let options = format!("--smp 1 --memory 512M --result result.json --seed 7 --fault {faults}");
    let run = folder.in_l1(&options.split(' ').collect::<Vec<_>>(), &[], script);
    (run, folder.result())
}

#[test]
fn an_awkward_host_changes_no_result() {
    let faults = "small-pages,busy,partial-page-states --fault spurious-entries=1/50";
    let script = "for n in 1 2 3 4; do nsvsm attest request -o $n || exit; done; seq 100000 | md5sum; exit 3";
    let (run, result) = boot(faults, script);
    run.exits(3).prints("dea9193b768319cbb4ff1a137ac03113");
    assert_eq!([&result["outcome"], &result["status"]], [&json!("command-exited"), &json!(3)]);
    assert_eq!(
        result["faults"],
        json!(["small-pages", "busy=1/2", "partial-page-states=1/4", "spurious-entries=1/50"])
    );
    assert_eq!(result["seed"], 7);
    let acts = result["acts"].as_object().unwrap();
    assert!(acts.len() == 4 && acts.values().all(|count| count.as_u64() > Some(0)), "{result:#}");
}

#[test]
fn a_dishonest_host_ends_the_vm_with_a_name() {
    for (fault, outcomes) in [
        ("refused-page-states", &["termination-request"][..]),
        ("swapped-pages", &["rmp-violation"]),
        // It depends on whether the page is one that the handler of #VC needs.
        ("replaced-pages", &["termination-request", "panic", "triple-fault"]),
    ] {
        let (run, result) = boot(&format!("{fault}=1/2"), "echo reached");
        assert_eq!(run.exits(1).stdout, "");
        assert!(outcomes.contains(&result["outcome"].as_str().unwrap()), "{result:#}");
        assert!(result["acts"][fault].as_u64() > Some(0), "{result:#}");
        if fault == "swapped-pages" {
            let page = format!("page {}:", result["address"].as_str().unwrap());
            assert!(result["message"].as_str().unwrap().contains(&page) && result["vmpl"] == 0, "{result:#}");
        }
    }
}
