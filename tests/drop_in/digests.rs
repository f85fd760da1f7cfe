//! Each option that changes a plain OVMF's digest, against sev-snp-measure.

use super::signed;
use crate::harness::ovmf::Judge;
use crate::harness::terminating_image;
use snp_abi::termination::Termination;
use std::fs;

/// An ID block for another image makes the emulator name the digest that it arrived at, so nothing has to boot.
#[test]
fn no_option_that_changes_the_digest_is_dropped() {
    let Some(judge) = Judge::new() else { return };
    fs::create_dir(judge.folder.path("share")).unwrap();
    fs::copy(judge.folder.path("tiny.fd"), judge.folder.path("share/other.fd")).unwrap();
    let (_, foreign) = signed(&terminating_image(Termination::GENERAL));
    let launch = |line: &str| {
        let line = line.replace(
            "SNP",
            &format!("-machine confidential-guest-support=s -object sev-snp-guest,id=s,{foreign}"),
        );
        judge.nsvsm(&format!("qemu -display none -nodefaults {line}"))
    };

    for (line, options) in [
        ("SNP -bios tiny.fd -cpu EPYC-Milan -cpu EPYC-v4,+avx2 -smp 3", "--vcpus 3 --vcpu-type EPYC-v4"),
        (
            "SNP -L share -bios other.fd -cpu host -smp 4 -smp 2,maxcpus=255",
            "--vcpus 2 --vcpu-type EPYC-Milan",
        ),
        (
            "SNP,debug-swap=on -pflash tiny.fd -cpu EPYC-Rome,model=1,stepping=7 -machine smp.sockets=2,smp.threads=2",
            "--vcpus 4 --vcpu-family 23 --vcpu-model 1 --vcpu-stepping 7 --guest-features 0x21",
        ),
        (
            r#"SNP,kernel-hashes=on -cpu max -append old -initrd initrd
               -machine '{"firmware": "tiny.fd", "kernel": "vmlinuz", "append": "a,b"}'"#,
            "--vcpus 1 --vcpu-type EPYC-Milan --kernel vmlinuz --initrd initrd --append a,b",
        ),
        (
            "SNP,kernel-hashes=on -bios tiny.fd -kernel vmlinuz -shim initrd",
            "--vcpus 1 --vcpu-sig 0x60fb1 --kernel vmlinuz",
        ),
        ("SNP,kernel-hashes=off -bios tiny.fd -kernel vmlinuz -cpu EPYC", "--vcpus 1 --vcpu-type EPYC"),
    ] {
        launch(line)
            .exits(1)
            .complains(&format!("and it is {}", judge.digest(&format!("tiny.fd {options}"))));
    }
    launch("SNP,kernel-hashes=on -bios tiny.fd -kernel tiny.o")
        .exits(2)
        .complains("no kernel-hashes of an ELF file");
    launch("SNP,kernel-hashes=on -bios OVMF.fd -kernel vmlinuz").exits(2).complains("hashes");
}
