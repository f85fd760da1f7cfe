//! The stock Linux guest: L1's kernel, and an initramfs with busybox, the virtio drivers and `nsvsm`.

use super::Job;
use super::debian::Debian;
use super::initramfs::Initramfs;
use crate::Parts;
use anyhow::{Result, ensure};
use std::path::{Path, PathBuf};

/// Debian's kernel, with an initramfs of busybox, the virtio drivers and `nsvsm`.
pub struct StockGuest {
    debian: Debian,
    module: PathBuf,
}

/// What the stock initramfs is told of its image.
pub(crate) struct Purpose {
    pub debug: bool,
    /// It attests L1's nonce before its job.
    pub answers: bool,
    /// The image has Debian's kernel, so our module must load.
    pub stock_kernel: bool,
}

impl StockGuest {
    /// Kernel arguments that suit an emulated CPU: each byte on the serial port is an exit, the crypto
    /// self-tests are slow, and a vCPU that waits for its turn looks like a drifting clock.
    pub const QUICK: &str = "quiet cryptomgr.notests tsc=reliable 8250.nr_uarts=1";

    /// Fetches and builds what is not cached.
    pub fn prepare(parts: &Parts) -> Result<Self> {
        let debian = Debian::fetch(parts.cache())?;
        Ok(Self { module: debian.guest_module(parts)?, debian })
    }

    /// A bzImage in the cache, the same as the stock L1 has.
    pub fn kernel(&self) -> PathBuf {
        self.debian.kernel()
    }

    /// Our module for that kernel, in the cache.
    pub fn module(&self) -> &Path {
        &self.module
    }

    /// An initramfs for firmware to boot, unmeasured, that runs `job`.
    pub fn initramfs(&self, nsvsm: &Path, job: &Job) -> Result<Vec<u8>> {
        self.pack(nsvsm, Some(job), Purpose { debug: false, answers: false, stock_kernel: false })
    }

    /// `nsvsm` is the program that gets that name in the guest. The guest runs `job` if there is one, else the system
    /// that `root=` names, else a shell. The last two are for a `debug` image.
    pub(crate) fn pack(
        &self,
        nsvsm: &Path,
        job: Option<&Job>,
        Purpose { debug, answers, stock_kernel }: Purpose,
    ) -> Result<Vec<u8>> {
        ensure!(
            debug || job.is_some(),
            "a guest without a job gives L1 a shell, which only a debug image may do"
        );
        let mut archive = Initramfs::default();
        let settings =
            format!("debug={debug} job={} answers={answers} stock_kernel={stock_kernel}\n", job.is_some());
        archive.add("etc/guest", settings.as_bytes())?;
        archive.add_file("bin/busybox", &self.debian.busybox())?;
        archive.add_nsvsm(nsvsm)?;
        for (index, module) in self.debian.modules_of("guest")?.iter().enumerate() {
            let name = module.file_name().unwrap_or_default();
            let folder = match name.to_str() {
                Some("virtio_mmio.ko") => "lib/modules/transport",
                Some("sev-guest.ko") => "lib/modules/reports",
                _ => "lib/modules",
            };
            archive.add_file(&format!("{folder}/{index:02}-{}", name.display()), module)?;
        }
        archive.add_file("lib/modules/own/nested_guest.ko", &self.module)?;
        if let Some(job) = job {
            job.pack(&mut archive)?;
        }
        // Linux goes on after an archive that it could unpack only in part. It then finds no init.
        archive.add("init", include_bytes!("guest-init.sh"))?;
        archive.finish()
    }
}
