//! A Debian disk whose root is encrypted, and which the vTPM unlocks.
//!
//! It has Debian's shim, GRUB, kernel and systemd. DKMS builds our driver from what the package holds, and dracut puts it
//! into the initramfs.

use crate::harness::running::Running;
use crate::harness::tpm::unpack_debian;
use crate::harness::{Folder, NSVSM, assert_contains};
use artifacts::{Cache, Key, source_root, tool};
use memchr::memmem;
use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;

const MAKE_DISK: &str = include_str!("make-disk.sh");
const PASSPHRASE: &str = "sesame";
const PROMPT: &str = "Please enter passphrase";

/// The packages of the encrypted root.
const SYSTEM: &str = "base-files coreutils dash systemd-cryptsetup systemd-sysv tpm2-tools";

/// Those that make the initramfs and the disk.
const BUILDER: &str = "bash cryptsetup-bin diffutils dkms dosfstools dracut e2fsprogs fdisk findutils \
                       grep grub-efi-amd64-signed gzip libc-bin linux-headers-cloud-amd64 linux-image-cloud-amd64 lz4 mawk \
                       mtools openssl sed shim-signed tar util-linux";

fn debian_disk() -> PathBuf {
    let cache = Cache::open().unwrap();
    let version = env!("CARGO_PKG_VERSION");
    let folder = tool::build_folder("debian").unwrap();
    let root = folder.path().join("root");
    let mut package = tool::isolated("bash");
    package.arg(source_root().unwrap().join("scripts/package-driver")).arg(root.join("usr")).arg(version);
    tool::run(&mut package).unwrap();
    fs::write(root.join("make-disk.sh"), MAKE_DISK).unwrap();

    let key = Key::default().with(SYSTEM).with(BUILDER).with(PASSPHRASE).with_tree(&root).unwrap();
    let make = |entry: &Path| {
        let system: Vec<_> = SYSTEM.split(' ').collect();
        unpack_debian(&cache, &system, &root.join("system"))?;
        unpack_debian(&cache, &[system, BUILDER.split(' ').collect()].concat(), &root)?;
        let enter =
            r#"mount --rbind /dev dev && mount --rbind /proc proc && exec chroot . sh make-disk.sh "$@""#;
        let mut unshare = tool::isolated("unshare");
        unshare.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").current_dir(&root);
        tool::run(unshare.args(["-rm", "sh", "-c", enter, "sh", version, PASSPHRASE]))?;
        Ok(fs::copy(root.join("disk"), entry.join("disk")).map(drop)?)
    };
    cache.entry("debian-luks", &key, make).unwrap().join("disk")
}

/// What the serial console showed in one boot.
struct Console(String);

impl Console {
    /// Boots the disk, types the passphrase if it is asked for, and runs `script` in the unlocked system.
    fn of_boot(folder: &Folder, script: &str) -> Self {
        let pcrs =
            "for n in 1 8 9 15; do read -r pcr </sys/class/tpm/tpm0/pcr-sha256/$n; echo pcr$n=$pcr; done";
        let mut job = format!("{pcrs}\n{script}\necho finished=$((6 * 7))\n").into_bytes();
        job.resize(4096, 0);
        folder.write("job", job);
        let line =
            "boot --tpm --state vm.state --disk debian.img --disk job:ro --smp 1 --memory 512M --timeout 600";
        let mut command = folder.command(NSVSM);
        command.args(line.split(' ')).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut vm = Running(command.spawn().unwrap());

        let mut keyboard = vm.0.stdin.take().unwrap();
        let mut screen = vm.0.stdout.take().unwrap();
        let mut text = String::new();
        let mut chunk = [0; 4096];
        while let count @ 1.. = screen.read(&mut chunk).unwrap() {
            let was_asked = text.contains(PROMPT);
            text.push_str(&String::from_utf8_lossy(&chunk[..count]));
            if !was_asked && text.contains(PROMPT) {
                writeln!(keyboard, "{PASSPHRASE}").unwrap();
            }
        }
        assert!(vm.0.wait().unwrap().success(), "{text}");
        assert_contains(&text, "finished=42");
        Self(text)
    }

    fn pcr(&self, index: u8) -> &str {
        &self.0.split_once(&format!("pcr{index}=")).unwrap().1[..64]
    }
}

/// Changes one letter in the kernel's file, in the name of its builder.
fn change_the_kernel(folder: &Folder) {
    let mut disk = folder.read("debian.img");
    let at = memmem::find(&disk, b"(debian-kernel@").expect("the disk has Debian's kernel");
    disk[at + 1] = b'D';
    folder.write("debian.img", disk);
}

#[test]
fn debian_unlocks_its_root_at_the_second_boot_but_not_with_a_changed_kernel() {
    let folder = Folder::new();
    fs::copy(debian_disk(), folder.path("debian.img")).unwrap();
    let zeros = "0".repeat(64);
    let enrol = format!(
        "PASSWORD={PASSPHRASE} systemd-cryptenroll --tpm2-device=auto --tpm2-pcrs=1+4+8+9+15:sha256={zeros} /dev/vda2"
    );
    let first = Console::of_boot(&folder, &enrol);
    assert_contains(&first.0, PROMPT);
    assert_contains(&first.0, "New TPM2 token enrolled");

    let second = Console::of_boot(&folder, "");
    assert!(!second.0.contains(PROMPT), "{}", second.0);
    // So whatever root was unlocked, even one that the host has put there, cannot unseal the key again.
    assert_ne!(second.pcr(15), zeros);

    change_the_kernel(&folder);
    let third = Console::of_boot(
        &folder,
        "journalctl -D /run/log/journal -o cat -t systemd-cryptsetup -g 'policy digest' | cat",
    );
    assert_contains(&third.0, PROMPT);
    assert_contains(&third.0, "Current policy digest does not match stored policy digest");
    // That is where GRUB measures the files that it reads.
    assert_ne!(third.pcr(9), second.pcr(9));
    for index in [1, 8] {
        assert_eq!(third.pcr(index), second.pcr(index), "PCR {index}");
    }
}
