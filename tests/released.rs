//! What version 45a0120 made still runs. `released/README.md` says how the files were made.

use crate::harness::released::{DATE, GUESTS, SVSM_UNDER_QEMU, nsvsm, recorded, released};
use crate::harness::{Finished, Folder, NSVSM, TSM_REPORT, assert_contains, report};
use nested_guest_abi::probe::Action;

/// Runs a script in L1 with the old guests at hand, on the chip that 45a0120 used.
fn boot(folder: &Folder, options: &str, script: &str) -> Finished {
    let mut command = folder.command(NSVSM);
    command.env("NSVSM_CHIP", folder.path("chip"));
    command.args(["boot", "--host", "nested", "--run", script]).args(options.split(' '));
    command.args(GUESTS.iter().flat_map(|guest| ["--copy", guest]));
    command.output().unwrap().into()
}

/// Launches each guest. Each probe prints its key, and the sample's evidence comes last.
fn run_guests() -> String {
    let key = hex::encode(Action::Key.to_nonce(0));
    format!(
        "for guest in probe signed-probe; do echo $guest-$(nsvsm guest run $guest.igvm --nonce {key}); done
         nsvsm guest run linux.igvm; echo linux=$?
         nsvsm guest run sample.igvm --nonce $(xxd -p -c 64 nonce) --evidence evidence; echo sample=$?
         echo evidence=$(cat evidence)"
    )
}

#[track_caller]
fn assert_guests_ran(run: &Finished) {
    assert_eq!(["page-zero", "linux", "sample"].map(|name| run.value(name)), ["written", "0", "0"]);
}

/// The second boot shows that a signature does not move an old SVSM's keys to the signer.
#[test]
fn the_old_svsm_runs_the_old_guests_and_derives_the_keys_that_it_did() {
    let folder = released();
    let nonce = &folder.text("demos/sample.toml");
    let nonce = nonce.lines().find_map(|line| line.strip_prefix("nonce = ")).unwrap().trim_matches('"');
    folder.write("nonce", hex::decode(nonce).unwrap());
    folder.hostile_kernel();
    nsvsm(&folder, "image build --relocatable --kernel hostile -o moving.igvm").exits(0);
    let script = format!("echo moving=$(nsvsm guest run moving.igvm 2>&1)\n{}", run_guests());
    for svsm in ["svsm", "signed-svsm"] {
        let options = format!("{svsm}.igvm --loader file --copy nonce --copy moving.igvm");
        let run = boot(&folder, &options, &script).exits(0);
        assert_guests_ran(&run);
        assert_contains(run.value("moving"), "too old to move an image");
        for key in ["probe-key", "signed-probe-key"] {
            assert_eq!(run.value(key), recorded(&folder, &format!("{svsm}/{key}")), "{svsm}, {key}");
        }
        folder.write("evidence.json", run.value("evidence"));
        let old_policy = format!("--policy demos/sample.toml --trust-root demos/root.pem --at {DATE}");
        nsvsm(&folder, &format!("attest verify evidence.json {old_policy}")).exits(0);
    }
}

/// To save a boot, today's SVSM has its VMSA in memory here. Every other test has it at the fixed address.
#[test]
fn the_old_guests_run_under_todays_svsm_with_its_vmsa_in_memory() {
    let folder = released();
    nsvsm(&folder, "image build release-memory -o new.igvm").exits(0);
    folder.write("nonce", [7; 64]);
    let run = boot(&folder, "new.igvm --smp 2 --copy nonce", &format!("{}\n{TSM_REPORT}", run_guests()));
    let run = run.exits(0);
    assert_guests_ran(&run);
    let predicted = nsvsm(&folder, "image measure new.igvm").exits(0).stdout;
    assert_eq!(hex::encode(report(run.value("report")).measurement), predicted.trim());
    assert_contains(&run.stdout, &format!("Measurement {}", recorded(&folder, "sample.igvm")));
}

#[test]
fn the_old_signed_svsm_does_not_launch_in_qemus_order() {
    let folder = released();
    let old = recorded(&folder, "svsm.igvm");
    // As on hardware, an ID block for the file's order does not launch in QEMU's.
    boot(&folder, "signed-svsm.igvm", "true")
        .exits(1)
        .complains("two launch digests")
        .complains(&format!("the ID block expects the digest {old}, and it is {SVSM_UNDER_QEMU}"));
}
