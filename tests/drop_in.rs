//! `nsvsm qemu`, given the command lines of launch scripts for hardware.

mod digests;
mod libvirt;
mod monitors;
mod qmp;
mod shapes;

use crate::harness::{Finished, Folder, NSVSM, terminating_image};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use igvm_images::{Identity, Plan, Signer};
use p384::ecdsa::SigningKey;
use snp_abi::report::GuestPolicy;
use snp_abi::termination::Termination;
use std::os::unix::fs::symlink;
use std::thread;
use std::time::Duration;
use zerocopy::IntoBytes;

const COMMON: &str = "-enable-kvm -cpu EPYC-v4 -smp 1 -nographic -nic none";
const MEMORY: &str = "-object memory-backend-memfd,id=ram1,size=512M,share=true,prealloc=false";

fn link(folder: &Folder) {
    symlink(NSVSM, folder.path("nsvsm-qemu")).unwrap();
}

/// A folder with `nsvsm-qemu`.
fn with_link() -> Folder {
    let folder = Folder::new();
    link(&folder);
    folder
}

/// Waits until a VM in the background has removed its files.
fn await_end(folder: &Folder) {
    let is_over = |_| {
        thread::sleep(Duration::from_millis(20));
        folder.folders_in("tmp") == 0
    };
    assert!((0..3000).any(is_over), "the VM's files are still there");
}

/// The ID block of an owner who signs `image`, and the same as properties of `sev-snp-guest`.
fn signed(image: &[u8]) -> (Identity, String) {
    let key = |byte| SigningKey::from_slice(&[byte; 48]).unwrap();
    let mut signer = Signer::new(key(1));
    signer.author_key = Some(key(2));
    signer.family_id = [3; 16];
    signer.image_id = [4; 16];
    signer.guest_svn = 5;
    let identity = Plan::from_igvm(&signer.sign(image).unwrap()).unwrap().identity().unwrap();
    let [block, auth] =
        [identity.block.as_bytes(), identity.auth.as_bytes()].map(|bytes| STANDARD.encode(bytes));
    (identity, format!("id-block={block},id-auth={auth},author-key-enabled=on"))
}

fn older_spelling(properties: &str) -> String {
    format!(
        "-machine q35,confidential-guest-support=sev0,memory-backend=ram1 \
         -object sev-snp-guest,id=sev0,cbitpos=51,reduced-phys-bits=1,init-flags=5,igvm-file=a,,b.igvm,{properties}"
    )
}

#[test]
fn only_the_signed_image_and_policy_are_launched() {
    let folder = Folder::new();
    let launch = |properties: &str| {
        let line = format!("qemu {COMMON} {MEMORY} {}", older_spelling(properties));
        folder.nsvsm(&line.split(' ').collect::<Vec<_>>())
    };
    let [image, other] = [Termination::GHCB_VERSION, Termination::GENERAL].map(terminating_image);
    folder.write("a,b.igvm", &image);
    let (identity, right) = signed(&image);
    let (wrong_identity, wrong) = signed(&other);

    launch(&right).exits(1).complains("GHCB protocol versions are not supported");
    let [digest, expected] =
        [identity, wrong_identity].map(|identity| hex::encode(identity.block.measurement));
    launch(&wrong).exits(1).complains(&digest).complains(&expected);
    launch(&format!("{right},policy=0x30001")).exits(2).complains("is for the policy 0x30000, not 0x30001");
    let block_of_other = wrong.split(',').next().unwrap();
    launch(&format!("{right},{block_of_other}")).exits(1).complains("signature does not match");
}

/// Launches `image` with further properties of `sev-snp-guest`, and further options.
fn launch_tiny(folder: &Folder, image: &[u8], properties: &str, options: &[&str]) -> Finished {
    folder.write("a,b.igvm", image);
    let line = format!("qemu {COMMON} {MEMORY} {}", older_spelling(properties));
    folder.nsvsm(&[&line.split(' ').collect::<Vec<_>>(), options].concat())
}

const RAN: &str = "asked to be terminated";

/// QEMU's `sev_common_kvm_init` starts the launch before the file's headers are processed.
#[test]
fn only_the_policy_on_the_command_line_counts() {
    let folder = Folder::new();
    let with_policy = |policy| {
        let mut plan = Plan::from_igvm(&terminating_image(Termination::GENERAL)).unwrap();
        plan.policy = GuestPolicy(policy);
        plan.to_igvm().unwrap()
    };
    // The emulated chip hides no ciphertext.
    let demanding = with_policy(0x103_0000);
    launch_tiny(&folder, &demanding, "", &[]).complains("ignores the policy in a,b.igvm").complains(RAN);
    launch_tiny(&folder, &demanding, "policy=0x1030000", &[]).exits(1).complains("refuses the guest policy");
    folder
        .nsvsm(&["boot", "a,b.igvm", "--kernel", "a,b.igvm"])
        .exits(1)
        .complains("refuses the guest policy");

    let signed = Signer::new(SigningKey::from_slice(&[1; 48]).unwrap()).sign(&with_policy(0xb0000)).unwrap();
    launch_tiny(&folder, &signed, "", &[]).exits(2).complains("is for the policy 0xb0000, not 0x30000");
    launch_tiny(&folder, &signed, "policy=0xb0000", &[]).complains(RAN);
}

#[test]
fn a_topology_reaches_qemu() {
    let image = terminating_image(Termination::GENERAL);
    for topology in
        ["6,sockets=2,cores=3", "3,threads=2,maxcpus=254", "5,sockets=4,dies=2,cores=2,maxcpus=16"]
    {
        launch_tiny(&Folder::new(), &image, "", &["-smp", topology]).exits(1).complains(RAN);
    }
}

/// An ID block for another image makes the emulator name the digest that it arrived at.
#[test]
fn the_loader_decides_which_of_two_digests_is_launched() {
    let folder = Folder::new();
    let mut plan = Plan::from_igvm(&terminating_image(Termination::GENERAL)).unwrap();
    // QEMU measures such a VMSA last, wherever the file has it.
    plan.pages.reverse();
    let image = plan.to_igvm().unwrap();
    let in_file_order = hex::encode(plan.measure());
    plan.pages.reverse();
    let in_qemu_order = hex::encode(plan.measure());
    let (_, foreign) = signed(&terminating_image(Termination::GHCB_VERSION));
    for (options, digest) in [
        (&[][..], &in_qemu_order),
        (&["--loader", "file"], &in_file_order),
        (&["--loader=qemu"], &in_qemu_order),
    ] {
        let run = launch_tiny(&folder, &image, &foreign, options).exits(1);
        run.complains("has two launch digests").complains(&format!("and it is {digest}"));
    }
    launch_tiny(&folder, &image, "", &["--loader", "other"])
        .exits(2)
        .complains("possible values: qemu, file");

    // Signed for QEMU's order.
    folder.write("signed", Signer::new(SigningKey::from_slice(&[1; 48]).unwrap()).sign(&image).unwrap());
    folder.in_l1(&["signed"], &[], "true").complains("has two launch digests").complains(RAN);
    folder
        .in_l1(&["signed", "--loader", "file"], &[], "true")
        .complains(&format!("and it is {in_file_order}"));
}
