//! What version 45a0120 made still opens.

use crate::harness::released::{DATE, GUESTS, SVSM_UNDER_QEMU, nsvsm, recorded, released};
use crate::harness::{Folder, assert_contains};
use serde_json::Value;
use sha2::{Digest, Sha256};

fn json(folder: &Folder, file: &str) -> Value {
    serde_json::from_slice(&folder.read(file)).unwrap()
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
        verify(demo, demos[(index + 1) % demos.len()])
            .exits(1)
            .prints("The evidence is authentic")
            .prints("[measurement]");
    }
}

#[test]
fn images_have_the_recorded_digests_and_match_their_manifests() {
    let folder = released();
    for guest in GUESTS {
        let run = nsvsm(&folder, &format!("image measure {guest}")).exits(0);
        assert_eq!([run.stdout.trim(), &run.stderr], [&recorded(&folder, guest), ""]);
        let digest = run.stdout.trim();
        let check = nsvsm(&folder, &format!("image check {guest} --expect {digest}")).exits(0);
        check.prints(&format!(
            "ok           the launch digest is {digest}\nok           the policy is 0x30000\n"
        ));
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
fn a_linux_image_shows_the_command_line_of_its_manifest() {
    let folder = released();
    let line = &json(&folder, "linux.igvm.manifest.json")["settings"]["command_line"];
    nsvsm(&folder, "image inspect linux.igvm")
        .prints(&format!("\nCommand line {}\n", line.as_str().unwrap()));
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
    nsvsm(&folder, "image check again.igvm")
        .prints(&format!(
            "the ID block is signed by {}",
            hex::encode(
                igvm_images::Plan::from_igvm(&folder.read("again.igvm"))
                    .unwrap()
                    .identity()
                    .unwrap()
                    .id_key_digest()
            )
        ))
        .prints("the ID block is for this image");
    nsvsm(&folder, "image sign svsm.igvm --key key.der --loader file -o again.igvm").exits(0);
    nsvsm(&folder, "image check again.igvm --loader file").exits(0);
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
