//! `nsvsm attest policy`: what it writes for each kind of image, and what it will not guess.

use crate::harness::attest::{CHIP, SEED, attest, folder_with_report, json};
use crate::harness::{Folder, NSVSM, tiny_image};
use igvm_images::{OvmfLaunch, Plan, Signer};
use nsvsm_attest::{AttestationReport, Evidence};
use sha2::{Digest, Sha256};
use snp_abi::report::GuestPolicy;
use test_ca::{Boot, signing_key};
use vm::{Parts, StockL1};
use zerocopy::IntoBytes;

const NONCE: [u8; 64] = [7; 64];

fn plan(folder: &Folder, name: &str) -> Plan {
    Plan::from_igvm(&folder.read(name)).unwrap()
}

/// Also holds the images `svsm`, `guest`, `ovmf` and the unknown `firmware`.
fn folder_with_images() -> Folder {
    let folder = folder_with_report();
    let parts = Parts::open().unwrap();
    folder.write("svsm", parts.svsm_image().unwrap());
    folder.write("guest", parts.guest_image("sample").unwrap());
    folder.write("ovmf", parts.ovmf().unwrap());
    folder.write("firmware", tiny_image(b"unknown"));
    folder
}

/// Writes `evidence`, whose anchor is over another nonce than the guest's, as a Linux guest's is.
fn write_chain(folder: &Folder, change: impl FnOnce(&mut AttestationReport)) {
    let boot = Boot::from_seed(SEED);
    let anchor = CHIP.sign(&boot.anchor_report(&CHIP, plan(folder, "svsm").measure(), &[1; 64]));
    let mut guest = boot.guest_report(&CHIP, plan(folder, "guest").measure(), NONCE);
    change(&mut guest);
    let anchor = Evidence::anchor(&anchor, &[1; 64], boot.manifest(), CHIP.certificates());
    folder.write("evidence", anchor.with_vmpl_guest(&boot.sign(&guest)).to_json());
}

#[test]
fn a_policy_from_images_accepts_their_chain_and_no_other() {
    let folder = folder_with_images();
    let verify = |options| attest(&folder, &format!("verify evidence {options}"));
    attest(&folder, &format!("policy svsm guest --nonce {} -o good", hex::encode(NONCE))).exits(0);
    write_chain(&folder, |_| {});
    verify("--policy good --trust-root root.pem").exits(0).prints("(the emulator's), not AMD's");
    verify("--policy good --cert root.pem")
        .exits(1)
        .prints("[untrusted-root]")
        .prints("to pass:  add --trust-root FILE only if this is your own emulator's root");
    verify("--trust-root root.pem").exits(1).prints("[unpinned-svsm]");
    verify("--policy good --trust-root root.pem --report-data 08").exits(1).prints("[report-data]");
    attest(&folder, "policy svsm guest -o open").exits(0);
    verify("--policy open --trust-root root.pem").exits(1).prints("[no-challenge]");

    write_chain(&folder, |guest| guest.measurement = [9; 48]);
    let refusal = json(verify("--policy good --trust-root root.pem --json").exits(1));
    assert_eq!(refusal["verdict"], "refused");
    assert_eq!(refusal["failures"][0]["check"], "measurement");
    assert_eq!(refusal["failures"][0]["found"], "09".repeat(48));
}

#[test]
fn a_signed_images_key_is_pinned() {
    let folder = folder_with_images();
    let mut signer = Signer::new(signing_key(b"owner").into());
    signer.guest_svn = 3;
    folder.write("guest", signer.sign(&folder.read("guest")).unwrap());
    attest(&folder, &format!("policy svsm guest --nonce {} -o good", hex::encode(NONCE))).exits(0);
    let verify = || attest(&folder, "verify evidence --policy good --trust-root root.pem");
    write_chain(&folder, |_| {});
    verify().exits(1).prints("[id-key]").prints("[guest-svn]");
    write_chain(&folder, |guest| {
        guest.id_key_digest = plan(&folder, "guest").identity().unwrap().id_key_digest();
        guest.guest_svn = 3;
    });
    verify().exits(0).prints("security version 3");
}

#[test]
fn what_weakens_a_policy_is_never_guessed() {
    let folder = folder_with_images();
    for name in ["svsm", "guest"] {
        let mut open = plan(&folder, name);
        open.policy |= GuestPolicy::DEBUG;
        folder.write(&format!("debug-{name}"), open.to_igvm().unwrap());
    }
    let anchor = CHIP.sign(&CHIP.report([1; 48], NONCE));
    folder.write("anchor", Evidence::anchor(&anchor, &NONCE, &[], Vec::new()).to_json());
    let refused = [
        ("svsm", "--any-kernel"),
        ("firmware", "--any-kernel"),
        ("ovmf --vcpus 2 --vcpu-type EPYC-Milan", "--any-kernel"),
        ("ovmf --vcpus 2 --any-kernel", "give --vcpu-type"),
        ("ovmf --vcpus 2 --vcpu-sig 1 --loader file", "are for an IGVM file"),
        ("report.bin --vmm-type gce", "--vmm-type is for a plain OVMF"),
        ("svsm ovmf --vcpus 2 --vcpu-type EPYC-Genoa", "give only --vcpus"),
        ("ovmf --any-kernel", "give --vcpus"),
        ("svsm guest --vcpus 2", "--vcpus is for a plain OVMF"),
        ("svsm ovmf --vcpus 2 --allow-keyed", "--any-kernel"),
        ("svsm ovmf --vcpus 2 --any-kernel", "mutual endorsement on one chip"),
        ("svsm svsm guest", "--allow-keyed"),
        ("svsm debug-guest", "--allow-debug"),
        ("debug-svsm guest --allow-debug", "no policy accepts it"),
        ("firmware guest", "--other-svsm"),
        ("anchor", "--any-kernel"),
        ("guest", "give the SVSM's image before it"),
        ("guest svsm", "only an SVSM has a level below it"),
        ("svsm report.bin", "give it alone"),
    ];
    for (line, message) in refused {
        assert_eq!(attest(&folder, &format!("policy {line}")).exits(2).complains(message).stdout, "");
    }
    let policy = |line: &str| attest(&folder, &format!("policy {line}")).exits(0);
    assert!(!policy("svsm guest --allow-keyed --any-kernel").stdout.contains("= true"));
    policy("firmware guest --other-svsm").prints("guest_policy = 0x30000");
    policy("svsm debug-guest --allow-debug").prints("allow_debug = true");
    policy("svsm svsm guest --allow-keyed").prints("allow_keyed = true");
    policy("svsm --any-kernel --loader file").prints("kinds = [\"anchor\"]\nvmpl = [0]");
    let digest = hex::encode(Plan::from_ovmf(&folder.read("ovmf"), &OvmfLaunch::new(2)).unwrap().measure());
    policy("ovmf --vcpus 2 --vcpu-type EPYC-Milan --any-kernel")
        .prints("kinds = [\"report\"]")
        .prints(&digest);
    policy("svsm ovmf --vcpus 2 --any-kernel --allow-keyed").prints("keyed-guest").prints(&digest);
}

#[test]
fn a_known_good_report_gives_a_policy_for_its_software_but_not_its_challenge() {
    let folder = folder_with_report();
    attest(&folder, "policy report.bin").exits(2).complains("--allow-debug");
    attest(&folder, "policy report.bin --allow-debug -o like").exits(0);
    let verify = |options: &str| {
        attest(&folder, &format!("verify {options} --policy like --cert table.bin --trust-root root.pem"))
    };
    verify("report.bin").exits(1).prints("[no-challenge]");
    verify("report.bin --report-data beef").exits(0).prints(&format!("measurement {}", "aa".repeat(48)));
    folder.write("other.bin", CHIP.sign(&CHIP.report([0xab; 48], NONCE)).as_bytes());
    verify("other.bin --any-challenge").exits(1).prints("[measurement]");
}

#[test]
fn a_direct_boot_is_pinned_in_the_last_svsm_and_only_from_efi_programs() {
    let folder = folder_with_images();
    let parts = Parts::open().unwrap();
    std::fs::copy(StockL1::prepare(&parts, NSVSM.as_ref()).unwrap().kernel(), folder.path("vmlinuz"))
        .unwrap();
    folder.write("cut", &folder.read("vmlinuz")[..1 << 20]);
    folder.write("empty", "");
    let mut older = folder.read("vmlinuz");
    let name = memchr::memmem::find(&older, b"LOADED_IMAGE::").unwrap();
    older[name] = 0;
    folder.write("older", older);
    std::fs::rename(folder.path("svsm"), folder.path("release")).unwrap();
    folder.nsvsm(&["image", "build", "tpm", "-o", "svsm"]).exits(0);
    let write = |options: &str| attest(&folder, &format!("policy {options}"));
    let text = write("svsm guest --kernel vmlinuz --shim vmlinuz --initrd ovmf --append é").exits(0).stdout;
    let first = text.split("\n[[level]]").nth(1).unwrap();
    let value =
        |key: &str| first.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(" = ")).unwrap();
    assert_eq!(value("boot_loaders"), value("kernels"));
    assert_eq!(value("initrds"), format!("[\"{}\"]", hex::encode(Sha256::digest(folder.read("ovmf")))));
    assert_eq!(value("command_lines"), r#"["\U000000C3\U000000A9 initrd=initrd"]"#);
    write("svsm --kernel vmlinuz --initrd empty").exits(0).prints("command_lines = [\"console=ttyS0\"]");
    for (options, message) in [
        ("svsm --kernel cut", "the kernel is not a whole 64-bit EFI program"),
        ("svsm --kernel vmlinuz --shim ovmf", "the shim is not"),
        ("svsm --kernel older", "does not measure its command line"),
        ("svsm --kernel vmlinuz --append initrd=file", "give it with --initrd"),
        ("release --kernel vmlinuz", "no TPM"),
        ("svsm --initrd ovmf", "--kernel"),
        ("ovmf --vcpus 1 --vcpu-type EPYC --kernel vmlinuz", "does not enforce kernel hashes"),
        ("svsm svsm --allow-keyed --kernel vmlinuz", "--any-kernel"),
        ("report.bin --kernel vmlinuz", "goes with images"),
    ] {
        write(options).exits(2).complains(message);
    }
}
