//! Each option that changes a plain OVMF's digest, against sev-snp-measure.

use super::signed;
use crate::harness::{Folder, outside_tool, terminating_image};
use ovmf_build::Platform;
use snp_abi::termination::Termination;
use std::fs;
use vm::Parts;

/// An ID block for another image makes the emulator name the digest that it arrived at, so nothing has to boot.
#[test]
fn no_option_that_changes_the_digest_is_dropped() {
    let Some(tool) = outside_tool("sev-snp-measure") else { return };
    let folder = Folder::new();
    let ovmf = Platform::AmdSev.build(Parts::open().unwrap().cache(), None).unwrap();
    fs::create_dir(folder.path("share")).unwrap();
    fs::copy(ovmf, folder.path("share/fw")).unwrap();
    // The least that QEMU takes for a Linux with boot protocol 2.15.
    let mut kernel = vec![0; 0x1000];
    kernel[0x202..0x208].copy_from_slice(b"HdrS\x0f\x02");
    kernel[0x22c..0x230].fill(0x7f);
    folder.write("k", kernel);
    folder.write("i", "an initramfs");
    let (_, foreign) = signed(&terminating_image(Termination::GENERAL));
    let launch = |line: &str| {
        let line = format!("qemu -display none -nodefaults {line}")
            .replace("SNP", &format!("-object sev-snp-guest,{foreign}"));
        folder.nsvsm(&Vec::from_iter(line.split(' ')))
    };

    for (line, options) in [
        ("SNP -bios share/fw -cpu EPYC-Milan -cpu EPYC-v4,+avx2 -smp 3", "--vcpus 3 --vcpu-type EPYC-v4"),
        ("SNP -L share -bios fw -cpu host -smp 4 -smp 2,maxcpus=255", "--vcpus 2 --vcpu-type EPYC-Milan"),
        (
            "SNP,debug-swap=on -pflash share/fw -cpu EPYC-Rome,model=1,stepping=7 -machine smp.sockets=2,smp.threads=2",
            "--vcpus 4 --vcpu-family 23 --vcpu-model 1 --vcpu-stepping 7 --guest-features 0x21",
        ),
        (
            r#"SNP,kernel-hashes=on -cpu max -append old -machine {"firmware":"share/fw","kernel":"k","append":"a,b"} -initrd i"#,
            "--vcpus 1 --vcpu-type EPYC-Milan --kernel k --initrd i --append a,b",
        ),
        ("SNP,kernel-hashes=on -bios share/fw -kernel k -shim i", "--vcpus 1 --vcpu-sig 0x60fb1 --kernel k"),
        ("SNP,kernel-hashes=off -bios share/fw -kernel k -cpu EPYC", "--vcpus 1 --vcpu-type EPYC"),
    ] {
        let options = format!("--mode snp --ovmf share/fw {options}");
        let digest = folder.run(&tool, &Vec::from_iter(options.split(' '))).exits(0).stdout;
        launch(line).exits(1).complains(&format!("and it is {}", digest.trim()));
    }

    folder.write("elf", b"\x7fELF");
    launch("SNP,kernel-hashes=on -bios share/fw -kernel elf")
        .exits(2)
        .complains("no kernel-hashes of an ELF file");
    folder.write("plain", Parts::open().unwrap().ovmf().unwrap());
    launch("SNP,kernel-hashes=on -bios plain -kernel k").exits(2).complains("hashes");
}
