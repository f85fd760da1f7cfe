//! The stock Linux guest: L1's kernel, and an initramfs with busybox, the virtio drivers and `nsvsm`.

use super::debian::Debian;
use super::initramfs::Initramfs;
use crate::Parts;
use anyhow::Result;
use nested_guest_abi::POOL;
use nested_guest_abi::board::LOW_POOL;
use std::path::{Path, PathBuf};

/// q35 may end its low RAM at 2 GiB, and OVMF and L1's initramfs need the top of that.
const MAX_POOL: u64 = 1280 << 20;

/// L1's kernel arguments that set half of `memory` aside for guests, and their slices below 1 MiB.
pub(crate) fn pool_arguments(memory: u64) -> String {
    let main = POOL.start..POOL.start + (memory / 2).min(MAX_POOL);
    [LOW_POOL, main]
        .map(|pool| format!("memmap={:#x}%{:#x}-1+0x4e53", pool.end - pool.start, pool.start))
        .join(" ")
}

pub struct StockGuest(Debian);

impl StockGuest {
    /// Kernel arguments that suit an emulated CPU: each byte on the serial port is an exit, the crypto
    /// self-tests are slow, and a vCPU that waits for its turn looks like a drifting clock.
    pub const QUICK: &str = "quiet cryptomgr.notests tsc=reliable 8250.nr_uarts=1";

    /// Fetches what is not cached.
    pub fn prepare(parts: &Parts) -> Result<Self> {
        Debian::fetch(parts.cache()).map(Self)
    }

    pub fn kernel(&self) -> PathBuf {
        self.0.kernel()
    }

    /// `nsvsm` is the program that gets that name in the guest. The guest runs the shell script `job` if
    /// there is one, else the system that `root=` names, else a shell.
    pub fn initramfs(&self, nsvsm: &Path, job: Option<&str>) -> Result<Vec<u8>> {
        let mut archive = Initramfs::default();
        archive.add("init", include_bytes!("guest-init.sh"))?;
        archive.add_file("bin/busybox", &self.0.busybox())?;
        archive.add_file("bin/nsvsm", nsvsm)?;
        archive.add_libraries(nsvsm)?;
        for (index, module) in self.0.guest_modules()?.iter().enumerate() {
            let name = module.file_name().unwrap_or_default().display();
            archive.add_file(&format!("lib/modules/{index:02}-{name}"), module)?;
        }
        if let Some(job) = job {
            archive.add("job", job.as_bytes())?;
        }
        archive.finish()
    }
}
