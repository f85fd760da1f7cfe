//! The commands that predict a plain OVMF's digest, against sev-snp-measure.

use crate::harness::ovmf::{Judge, Spread};
use crate::harness::tiny_image;

const MODELS: &[&str] = &[
    "--vcpu-type EPYC-v4",
    "--vcpu-type EPYC-IBPB",
    "--vcpu-type EPYC-Rome-v3",
    "--vcpu-type EPYC-Milan",
    "--vcpu-type EPYC-Genoa-v1",
    "--vcpu-type EPYC-Turin",
    "--vcpu-sig 0xA1_0F11",
    "--vcpu-sig 10489617",
    "--vcpu-family 25 --vcpu-model 160 --vcpu-stepping 2",
    "--vcpu-family 6 --vcpu-model 85 --vcpu-stepping 15",
];

#[test]
fn over_a_spread_of_options_the_digest_is_that_of_sev_snp_measure() {
    let Some(judge) = Judge::new() else { return };
    let mut spread = Spread::new(1);
    for (round, model) in MODELS.iter().cycle().take(30).enumerate() {
        let vcpus = spread.pick(&[1, 2, 3, 8, 64, 255, 300]);
        let features =
            spread.pick(&["", "0x1", "0x21", "33", "0x221", "0b1001", "0o41", "0x8000000000000001"]);
        let features =
            if features.is_empty() { String::new() } else { format!("--guest-features {features}") };
        let vmm = match round / MODELS.len() {
            0 => "",
            _ => spread.pick(&["--vmm-type QEMU", "--vmm-type ec2", "--vmm-type=gce"]),
        };
        let firmware = if round % 4 == 0 { "OVMF.fd".into() } else { format!("tiny.fd {}", spread.boot()) };
        let line = format!("{firmware} --vcpus {vcpus} {model} {features} {vmm}");
        let ours = judge.nsvsm(&format!("image measure {line}")).exits(0).stdout;
        assert_eq!(ours.trim(), judge.digest(&line), "{line}");
    }
}

#[test]
fn diff_and_policy_take_the_same_options() {
    let Some(judge) = Judge::new() else { return };
    let options = "--vcpus 3 --vcpu-type EPYC-Genoa --guest-features 0x21 --kernel vmlinuz --initrd initrd";
    let digest = judge.digest(&format!("tiny.fd {options}"));
    judge.nsvsm(&format!("image diff tiny.fd tiny.fd {options}")).exits(0).prints(&digest);
    judge.nsvsm(&format!("attest policy tiny.fd {options}")).exits(0).prints(&digest);
    judge.nsvsm(&format!("attest policy tiny.fd {options} --shim vmlinuz")).exits(2).complains("no shim");
    // Each option goes to the file that it is for.
    judge.folder.write("tiny.igvm", tiny_image(b"code"));
    judge.nsvsm(&format!("image diff tiny.igvm tiny.fd {options} --loader file")).exits(1).prints(&digest);

    let in_cloud = judge.digest("OVMF.fd --vcpus 2 --vmm-type ec2");
    judge.nsvsm("attest policy OVMF.fd --vcpus 2 --vmm-type ec2 --any-kernel").exits(0).prints(&in_cloud);
}

#[test]
fn no_option_is_dropped_or_guessed() {
    let Some(judge) = Judge::new() else { return };
    judge.folder.write("tiny.igvm", tiny_image(b"code"));
    for (line, message) in [
        ("tiny.fd", "give --vcpus and --vcpu-type"),
        ("tiny.fd --vcpus 1", "give --vcpu-type"),
        ("tiny.fd --vmm-type gce", "give --vcpus"),
        ("tiny.fd --vcpus 0 --vcpu-type EPYC", "1..=4096"),
        ("tiny.fd --vcpus 1 --vcpu-type host", "give --vcpu-sig"),
        ("tiny.fd --vcpus 1 --vcpu-type EPYC-Turin-v3", "EPYC-Turin (-v1 to -v2)"),
        ("tiny.fd --vcpus 1 --vcpu-type EPYC --vcpu-sig 1", "cannot be used with"),
        ("tiny.fd --vcpus 1 --vcpu-type EPYC --vcpu-stepping 1", "cannot be used with"),
        ("tiny.fd --vcpus 1 --vcpu-family 25", "--vcpu-model"),
        ("tiny.fd --vcpus 1 --vcpu-sig 0x100000000", "32 bits"),
        ("tiny.fd --vcpus 1 --vcpu-sig 1 --guest-features 0x20", "SNPActive"),
        ("tiny.fd --vcpus 1 --vcpu-sig 1 --append quiet", "--kernel"),
        ("tiny.fd --vcpus 1 --vcpu-sig 1 --kernel missing", "cannot read missing"),
        ("tiny.fd --vcpus 1 --vcpu-sig 1 --zero-pages native", "are for an IGVM file"),
        ("OVMF.fd --vcpus 1 --vcpu-sig 1 --kernel vmlinuz", "does not enforce kernel hashes"),
        ("vmlinuz --vcpus 1", "not an IGVM file, nor a plain OVMF"),
        ("tiny.igvm --vcpus 1", "--vcpus is for a plain OVMF"),
        ("tiny.igvm --vcpu-type EPYC", "--vcpu-type is for a plain OVMF"),
        ("tiny.igvm --guest-features 1", "--guest-features is for a plain OVMF"),
        ("tiny.igvm --kernel vmlinuz", "--kernel is for a plain OVMF"),
        ("tiny.igvm --vcpus 1 --explain initrd", "--vcpus is for a plain OVMF"),
        ("tiny.fd --explain initrd", "cannot read initrd"),
        ("tiny.fd --explain c0ffee", "96 hex digits"),
    ] {
        assert_eq!(judge.nsvsm(&format!("image measure {line}")).exits(2).complains(message).stdout, "");
    }
}
