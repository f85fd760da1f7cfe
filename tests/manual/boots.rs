//! The guides that need firmware or a VM.

use super::transcript::{follow, with_slow_blocks};
use crate::harness::{Folder, NSVSM};
use std::fs;
use std::io::Cursor;
use vm::{Parts, StockL1};

/// The init of the reader's own initramfs.
const INIT: &str = r#"
    #include <stdio.h>
    #include <sys/reboot.h>
    #include <termios.h>
    int main(void) { puts("all checks passed"); fflush(stdout); tcdrain(1); return reboot(RB_POWER_OFF); }"#;

/// The second guide uses the root that the first leaves behind.
#[test]
fn getting_started_and_running_your_own_program() {
    let folder = Folder::new();
    follow("getting-started", &folder);
    follow("your-program", &folder);
}

#[test]
fn containers() {
    follow("containers", &Folder::new());
}

/// The later guides use the broker and the root that the first leaves behind.
#[test]
fn secrets_channels_and_verifying_from_a_service() {
    let folder = Folder::new();
    follow("secrets", &folder);
    follow("verifying-service", &folder);
    if with_slow_blocks() {
        follow("channels", &folder);
    }
}

#[test]
fn testing_firmware_in_ci() {
    follow("firmware-ci", &Folder::new());
}

#[test]
fn running_launch_lines() {
    let folder = Folder::new();
    let l1 = StockL1::prepare(&Parts::open().unwrap(), NSVSM.as_ref()).unwrap();
    fs::copy(l1.kernel(), folder.path("vmlinuz")).unwrap();
    folder.compile(INIT, "init", &["-static"]);
    let init = (cpio::NewcBuilder::new("init").mode(0o100_755), Cursor::new(folder.read("init")));
    folder.write("initrd", cpio::write_cpio([init].into_iter(), Vec::new()).unwrap());
    folder.write("OVMF.fd", Parts::open().unwrap().ovmf().unwrap());
    follow("launch-lines", &folder);
}

#[test]
fn booting_the_outer_vm() {
    follow("booting", &Folder::new());
}

#[test]
fn awkward_hosts() {
    follow("awkward-hosts", &Folder::new());
}

#[test]
fn a_tpm_for_l1() {
    follow("tpm", &Folder::new());
}

#[test]
fn linux_guests() {
    follow("linux-guests", &Folder::new());
}

#[test]
fn writing_a_cooperating_guest() {
    follow("cooperating-guests", &Folder::new());
}

#[test]
fn keyed_guests() {
    follow("keyed-guests", &Folder::new());
}

#[test]
fn confining() {
    follow("confining", &Folder::new());
}

/// The guide to sealing has only slow blocks.
#[test]
fn building_signing_and_sealing() {
    follow("images", &Folder::new());
    let folder = Folder::new();
    folder.write("OVMF.fd", Parts::open().unwrap().ovmf().unwrap());
    follow("signing", &folder);
    if with_slow_blocks() {
        follow("sealing", &Folder::new());
    }
}

#[test]
fn proving_what_l1_booted() {
    let folder = Folder::new();
    let l1 = StockL1::prepare(&Parts::open().unwrap(), NSVSM.as_ref()).unwrap();
    fs::copy(l1.kernel(), folder.path("vmlinuz")).unwrap();
    folder.write("initrd", l1.initramfs(None).unwrap());
    follow("measured-boot", &folder);
}

#[test]
fn benchmarks() {
    follow("benchmarks", &Folder::new());
}

#[test]
fn the_self_test() {
    follow("selftest", &Folder::new());
}

#[test]
fn results_for_pipelines() {
    follow("pipelines", &Folder::new());
}

#[test]
fn installing() {
    follow("installing", &Folder::new());
}

#[test]
fn running_several_guests() {
    follow("several-guests", &Folder::new());
}
