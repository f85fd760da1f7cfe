//! What version 45a0120 made still opens and runs. `released/README.md` says how the files were made.

use crate::harness::{Finished, Folder, NSVSM, TSM_REPORT, assert_contains, report};
use nested_guest_abi::probe::Action;
use serde_json::Value;
use sha2::{Digest, Sha256};

const FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/released/.");

/// A day on which the emulator's certificates are valid.
const DATE: &str = "2027-01-01";

/// What QEMU 11.1.4's own loader makes of `svsm.igvm`.
const SVSM_UNDER_QEMU: &str =
    "b8dd923f96653023726a21b015ae9a8d6629a35e6503670f16fff1dcadc4c629c2f33734f668589c81b5871c5e3f79a4";

const GUESTS: [&str; 4] = ["sample.igvm", "probe.igvm", "signed-probe.igvm", "linux.igvm"];

/// A folder with all the files, and the images unpacked.
fn released() -> Folder {
    let folder = Folder::new();
    folder.run("cp", &["-R", FILES, "."]).exits(0);
    folder.run("tar", &["-xJf", "images.tar.xz"]).exits(0);
    folder
}

fn nsvsm(folder: &Folder, command: &str) -> Finished {
    folder.nsvsm(&command.split(' ').collect::<Vec<_>>())
}

/// The value of `name` in `recorded.txt`.
fn recorded(folder: &Folder, name: &str) -> String {
    let text = folder.text("recorded.txt");
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
    value.unwrap_or_else(|| panic!("{name} is not recorded")).into()
}

fn json(folder: &Folder, file: &str) -> Value {
    serde_json::from_slice(&folder.read(file)).unwrap()
}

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

#[test]
fn the_evidence_of_each_demo_verifies_against_its_policy_and_no_other() {
    let folder = released();
    let verify = |evidence: &str, policy: &str| {
        let files = format!("demos/{evidence}.json --policy demos/{policy}.toml");
        nsvsm(&folder, &format!("attest verify {files} --trust-root demos/root.pem --at {DATE}"))
    };
    let demos = ["sample", "linux", "keyed", "three-level"];
    for (index, demo) in demos.iter().enumerate() {
        verify(demo, demo).exits(0).prints("Verified").prints(&recorded(&folder, "svsm.igvm"));
        verify(demo, demos[(index + 1) % demos.len()]).exits(1);
    }
}

#[test]
fn images_have_the_recorded_digests_and_match_their_manifests() {
    let folder = released();
    for guest in GUESTS {
        let run = nsvsm(&folder, &format!("image measure {guest}")).exits(0);
        assert_eq!([run.stdout.trim(), &run.stderr], [&recorded(&folder, guest), ""]);
        nsvsm(&folder, &format!("image check {guest} --expect {}", run.stdout.trim())).exits(0);
    }
    for (image, role) in [
        ("svsm.igvm", "the SVSM, with firmware that boots any L1"),
        ("probe.igvm", "a cooperating vmpl guest"),
        ("linux.igvm", "a vmpl Linux guest"),
    ] {
        nsvsm(&folder, &format!("image inspect {image}")).exits(0).prints(role);
        let manifest = json(&folder, &format!("{image}.manifest.json"));
        assert_eq!(manifest["image_sha256"], hex::encode(Sha256::digest(folder.read(image))));
        let run = nsvsm(&folder, &format!("image measure {image} --loader file")).exits(0);
        assert_eq!(manifest["measurement"], run.stdout.trim());
    }
}

#[test]
fn a_policy_for_an_old_linux_image_takes_the_users_word_that_l1_may_steer_it() {
    let folder = released();
    let policy = "attest policy svsm.igvm linux.igvm --loader file";
    nsvsm(&folder, policy).exits(2).complains("from version 0.1.0");
    nsvsm(&folder, &format!("{policy} --allow-debug")).exits(0).prints(&recorded(&folder, "linux.igvm"));
}

#[test]
fn the_svsm_image_has_two_digests_and_every_command_says_so() {
    let folder = released();
    let old = recorded(&folder, "svsm.igvm");
    assert_contains(&folder.text("digests.toml"), &format!("release = \"{old}\""));
    let run = nsvsm(&folder, "image measure svsm.igvm").exits(0).complains("two launch digests");
    assert_eq!(run.complains(&format!("--loader file gives {old}")).stdout.trim(), SVSM_UNDER_QEMU);
    let run = nsvsm(&folder, "image measure svsm.igvm --loader file --json").complains(SVSM_UNDER_QEMU);
    let document: Value = serde_json::from_str(&run.stdout).unwrap();
    assert_eq!([&document["measurement"], &document["by_loader"]["qemu"]], [&old, SVSM_UNDER_QEMU]);

    nsvsm(&folder, "image check svsm.igvm").exits(1).prints("QEMU measures it otherwise");
    nsvsm(&folder, "image check signed-svsm.igvm").exits(1).prints(&format!("the ID block is for {old}"));
    nsvsm(&folder, &format!("image check signed-svsm.igvm --loader file --expect {old}")).exits(0);

    folder.write("key.der", p384::SecretKey::from_slice(&[1; 48]).unwrap().to_sec1_der().unwrap());
    nsvsm(&folder, "image sign signed-svsm.igvm --key key.der -o again.igvm").exits(0).complains(&old);
    nsvsm(&folder, "image check again.igvm").prints("the ID block is for this image");
    nsvsm(&folder, "image sign svsm.igvm --key key.der --loader file -o again.igvm").exits(0);
    nsvsm(&folder, "image check again.igvm --loader file").exits(0);

    // As on hardware, an ID block for the file's order does not launch in QEMU's.
    boot(&folder, "signed-svsm.igvm", "true")
        .exits(1)
        .complains("two launch digests")
        .complains(&format!("the ID block expects the digest {old}, and it is {SVSM_UNDER_QEMU}"));
}

#[test]
fn recipes_build_images_with_the_settings_that_they_had() {
    let folder = released();
    let settings = |recipe: &str| {
        nsvsm(&folder, &format!("image build recipes/{recipe}.toml -o new.igvm")).exits(0);
        nsvsm(&folder, "image check new.igvm").exits(0);
        json(&folder, "new.igvm.manifest.json")
    };
    let old = json(&folder, "svsm.igvm.manifest.json");
    let new = settings("release");
    assert_eq!(new["policy"], old["policy"]);
    for (name, value) in old["settings"].as_object().unwrap() {
        assert_eq!(&new["settings"][name], value, "{name}");
    }
    let debug = settings("debug");
    assert_eq!([&debug["policy"], &debug["settings"]["log_level"]], ["0xb0000", "debug"]);
    nsvsm(&folder, "image build recipes/measured.toml -o new.igvm").exits(2).complains("needs a kernel");
}

/// The second boot shows that a signature does not move an old SVSM's keys to the signer.
#[test]
fn the_old_svsm_runs_the_old_guests_and_derives_the_keys_that_it_did() {
    let folder = released();
    let nonce = &folder.text("demos/sample.toml");
    let nonce = nonce.lines().find_map(|line| line.strip_prefix("nonce = ")).unwrap().trim_matches('"');
    folder.write("nonce", hex::decode(nonce).unwrap());
    for svsm in ["svsm", "signed-svsm"] {
        let run = boot(&folder, &format!("{svsm}.igvm --loader file --copy nonce"), &run_guests()).exits(0);
        assert_guests_ran(&run);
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
