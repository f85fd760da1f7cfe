//! Making Linux guests and their disks.

use super::{Finished, Folder};
use igvm_images::Plan;

/// The host of a test of containers. CI has each test on one, and `NSVSM_TEST_HOST` puts them all on another.
pub fn host_or(usual: &str) -> String {
    std::env::var("NSVSM_TEST_HOST").unwrap_or_else(|_| usual.into())
}

impl Folder {
    pub fn hostile_kernel(&self) {
        let flags = "-ffreestanding -nostdlib -static -no-pie -fpie -mgeneral-regs-only -fno-stack-protector";
        self.compile(
            include_str!("../nested_linux/hostile.c"),
            "hostile",
            &flags.split(' ').collect::<Vec<_>>(),
        );
    }

    pub fn linux_image(&self, output: &str, options: &[&str]) -> Finished {
        self.nsvsm(&[&["image", "build", "-o", output], options].concat())
    }

    pub fn file_system(&self, tree: &str, size: &str) {
        self.run("/sbin/mke2fs", &["-q", "-t", "ext4", "-d", tree, &format!("{tree}.img"), size]).exits(0);
    }

    pub fn measurement(&self, image: &str) -> String {
        hex::encode(Plan::from_igvm(&self.read(image)).unwrap().measure())
    }
}
