//! The images of Linux guests: what their digests cover, and what makes one a debug image.

use crate::harness::Folder;
use igvm_images::Plan;
use std::io::Cursor;

#[test]
fn whatever_opens_a_guest_to_l1_makes_a_debug_image_or_is_refused() {
    let folder = Folder::new();
    folder.hostile_kernel();
    folder.write("job", "true");
    folder.write("text", "no archive");
    folder.write("empty", "");
    // It fits beside the kernel, but not into the half of the memory that Linux unpacks it into.
    let large = [(cpio::NewcBuilder::new("init"), Cursor::new(vec![0; 60 << 20]))];
    folder.write("plain", cpio::write_cpio(large.into_iter(), Vec::new()).unwrap());
    folder.run("sh", &["-c", "gzip -1 <plain >large"]).exits(0);
    folder
        .run("sh", &["-c", "printf 'int f(void) { return 0; }' | gcc -shared -xc -o libgone.so -"])
        .exits(0);
    folder.compile(
        "int f(void); int main(void) { return f(); }",
        "needy",
        &["-Wl,--no-as-needed", "-L.", "-lgone"],
    );
    let build = |options: &str| {
        let command = format!("image build -o guest.igvm {options}");
        folder.nsvsm(&command.split(' ').collect::<Vec<_>>())
    };
    for (options, policy) in [
        ("--kernel hostile --memory 128M", 0x30000),
        ("--kernel hostile --memory 128M --append root=/dev/vda", 0xb0000),
        ("--kernel hostile --memory 128M --append console=ttyS0", 0xb0000),
        ("--kernel hostile --job needy --copy libgone.so", 0x30000),
        ("--kernel hostile --job job --append sysrq_always_enabled", 0xb0000),
    ] {
        build(options).exits(0);
        let plan = Plan::from_igvm(&folder.read("guest.igvm")).unwrap();
        assert_eq!(plan.policy.0, policy, "{options}");
        let manifest = folder.text("guest.igvm.manifest.json");
        assert_eq!(manifest.contains("console=null"), policy == 0x30000, "{manifest}");
    }
    for (options, complaint) in [
        ("--memory 256M --policy 0x30000", "gives L1 a shell"),
        ("--job job --append earlyprintk=ttyS0 --policy 0x30000", "gives L1 a kernel console"),
        ("--kernel hostile --memory 128M --append root=/dev/vda --policy 0x30000", "the choice of the root"),
        ("--keyed --append rdinit=/bin/init", "takes no rdinit="),
        ("--keyed --append console=ttyS0", "before a keyed guest could check"),
        ("--keyed --kernel hostile --policy 0xb0000", "needs the stock kernel and initramfs"),
        ("--kernel hostile --memory 128M --initrd text", "no cpio archive"),
        ("--kernel hostile --memory 128M --initrd empty", "the initramfs is empty"),
        ("--kernel hostile --memory 128M --initrd large", "MiB of memory or more"),
        ("--job needy", "needs libgone.so"),
        ("--job job --initrd text", "cannot be used with"),
    ] {
        build(options).exits(2).complains(complaint);
    }
    folder
        .nsvsm(&["guest", "run", "guest.igvm", "--evidence", "file"])
        .exits(2)
        .complains("gives L1 no evidence");
}

#[test]
fn the_digest_covers_every_input_however_the_kernel_is_packed() {
    let folder = Folder::new();
    folder.hostile_kernel();
    let files = [(cpio::NewcBuilder::new("init"), std::io::Cursor::new("one"))];
    folder.write("initrd", cpio::write_cpio(files.into_iter(), Vec::new()).unwrap());
    let digest = |options: &str| {
        folder.linux_image("guest.igvm", &options.split(' ').collect::<Vec<_>>()).exits(0);
        folder.measurement("guest.igvm")
    };
    let changes =
        ["128M", "130M", "128M --initrd initrd", "128M --append x", "128M --cpus 3", "128M --base 0x8200000"];
    let digests = changes.map(|change| digest(&format!("--kernel hostile --memory {change}")));
    assert_eq!(digests.iter().collect::<std::collections::BTreeSet<_>>().len(), changes.len());

    for packer in ["gzip -c", "xz -c --check=crc32 --x86 --lzma2"] {
        folder.run("sh", &["-c", &format!("{packer} hostile >payload")]).exits(0);
        let mut setup = vec![0; 1024];
        let payload = [folder.read("payload"), vec![7; 4]].concat();
        setup[0x1f1] = 1;
        setup[0x202..0x206].copy_from_slice(b"HdrS");
        setup[0x24c..0x250].copy_from_slice(&(payload.len() as u32).to_le_bytes());
        folder.write("bzImage", [setup, payload].concat());
        assert_eq!(digest("--kernel bzImage --memory 128M"), digests[0], "{packer}");
    }

    folder.write("short", &folder.read("bzImage")[..1100]);
    for (options, complaint) in [
        ("--kernel initrd --memory 128M", "neither a bzImage nor a vmlinux"),
        ("--kernel short --memory 128M", "cut short"),
        ("--kernel hostile --memory 4G", "must lie between"),
        ("--kernel hostile --memory 128M --base 0x8001000", "multiples of 2 MiB"),
        ("--kernel hostile --memory 128M --cpus 0", "1 to 32 vCPUs"),
    ] {
        folder.linux_image("bad.igvm", &options.split(' ').collect::<Vec<_>>()).exits(2).complains(complaint);
    }
}

#[test]
fn a_relocatable_image_names_no_machine_and_refuses_one_that_it_cannot_have() {
    let folder = Folder::new();
    folder.hostile_kernel();
    let nsvsm = |command: &str| folder.nsvsm(&Vec::from_iter(command.split(' ')));
    let build = |options: &str| nsvsm(&format!("image build --kernel hostile {options}"));
    build("--relocatable -o vmpl.igvm").exits(0);
    build("--relocatable --keyed -o keyed.igvm").exits(0);
    build("--memory 128M -o fixed.igvm").exits(0);
    for option in ["--base 0x8000000", "--memory 256M", "--cpus 2"] {
        build(&format!("--relocatable {option} -o bad.igvm")).exits(2).complains("cannot be used with");
    }
    for image in ["vmpl.igvm", "keyed.igvm"] {
        nsvsm(&format!("image inspect {image}")).exits(0).prints("relocatable");
        // The machine goes into pages that are measured by type alone.
        let mut plan = Plan::from_igvm(&folder.read(image)).unwrap();
        let blank = plan.pages.clone();
        plan.fill_parameters(8, &[snp_abi::Gpa(0)..snp_abi::Gpa(1 << 30)]).unwrap();
        assert!(plan.pages != blank);
        assert_eq!(hex::encode(plan.measure()), folder.measurement(image));
    }
    for (options, complaint) in [
        ("vmpl.igvm --memory 129M", "a multiple of 2M"),
        ("vmpl.igvm --cpus 0", "1 to 32 vCPUs"),
        ("--keyed keyed.igvm --cpus 33", "1 to 32 vCPUs"),
        ("keyed.igvm", "runs with --keyed"),
        ("fixed.igvm --memory 256M", "built for 128 MiB"),
    ] {
        nsvsm(&format!("guest run {options}")).exits(2).complains(complaint);
    }
}
