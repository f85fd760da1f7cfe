//! `nsvsm attest request` inside emulated guests, with the evidence verified outside.

use crate::harness::Folder;
use crate::harness::attest::{attest, json};
use igvm_images::{OvmfLaunch, Plan};
use serde_json::Value;
use vm::Parts;

/// Prints each piece of evidence on one line. The last is collected with configfs gone.
const SCRIPT: &str = r#"
    set -e
    collect() { name=$1; shift; nsvsm attest request "$@" -o $name; echo "$name=$(tr -d '\n' <$name)"; }
    collect configfs --nonce c0ffee
    collect device --nonce c0ffee --via device
    collect random
    echo left=$(ls /sys/kernel/config/tsm/report)
    umount /sys/kernel/config
    nsvsm attest request --via configfs || echo unmounted=$?
    if nsvsm attest request --nonce c0ffee -o fallback; then echo "fallback=$(tr -d '\n' <fallback)"
    else echo fallback=refused; fi"#;

/// Boots `image`, and gives the kind and VMPL of the evidence from configfs-tsm and from the device.
fn collect(image: &[u8], plan: Plan) -> [(Value, Value); 2] {
    let folder = Folder::new();
    let measurement = hex::encode(plan.measure());
    folder.write("root.pem", Parts::open().unwrap().emulator(plan).unwrap().root_pem());
    folder.write("image", image);
    let run = folder.in_l1(&["image"], &[], SCRIPT).exits(0).complains("found no configfs-tsm");
    assert_eq!([run.value("left"), run.value("unmounted")], ["", "1"]);

    let verify = |name: &str, options: &str| {
        folder.write(name, run.value(name));
        attest(&folder, &format!("verify {name} --json --measurement {measurement} {options}"))
    };
    verify("configfs", "--report-data c0ffee").exits(1).prints("untrusted-root");
    verify("random", "--trust-root root.pem --any-challenge").exits(0);
    verify("random", "--trust-root root.pem --report-data c0ffee")
        .exits(1)
        .prints(&format!("\"expected\": \"{:0<128}\"", "c0ffee"));
    let describe = |name| {
        let link = &json(verify(name, "--trust-root root.pem --report-data c0ffee").exits(0))["links"][0];
        (link["kind"].clone(), link["vmpl"].clone())
    };
    let [configfs, device] = ["configfs", "device"].map(describe);
    // The device is used unasked only where it gives as much as configfs-tsm.
    if configfs == device {
        assert_eq!(describe("fallback"), device);
    } else {
        assert_eq!(run.value("fallback"), "refused");
        assert!(run.stderr.contains("only a report at VMPL1"), "{}", run.stderr);
    }
    [configfs, device]
}

#[test]
fn l1_gets_the_anchor_through_configfs_and_its_own_report_through_the_device() {
    let image = Parts::open().unwrap().svsm_image().unwrap();
    let found = collect(&image, Plan::from_igvm(&image).unwrap());
    assert_eq!(found, [("anchor".into(), 0.into()), ("report".into(), 1.into())]);
}

#[test]
fn a_guest_with_no_svsm_gets_a_report_through_either() {
    let image = Parts::open().unwrap().ovmf().unwrap();
    let found = collect(&image, Plan::from_ovmf(&image, &OvmfLaunch::new(1)).unwrap());
    assert_eq!(found, [("report".into(), 0.into()), ("report".into(), 0.into())]);
}
