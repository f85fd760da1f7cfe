//! What the user named, read and checked before anything is fetched or built.

use super::profile::HostName;
use super::{Arguments, Firmware};
use crate::failure::{Failure, OrBadInput};
use crate::files;
use crate::image::LoaderOptions;
use anyhow::{Context, bail, ensure};
use igvm_images::{OvmfLaunch, Plan};
use std::fs::File;
use std::path::Path;
use vm::{Job, MAX_MEMORY, MAX_VCPUS, StockL1};

/// OVMF and Linux hold several copies of the initramfs at once, below 2 GiB.
const MAX_COPIED_BYTES: u64 = 256 << 20;
const MEMORY_PER_COPIED_BYTE: u64 = 16;

impl Arguments {
    pub(super) fn check(&self) -> anyhow::Result<()> {
        for path in self.kernel.iter().chain(&self.initrd) {
            let usable = || {
                ensure!(path.metadata()?.is_file(), "it is not a regular file");
                Ok(File::open(path)?)
            };
            usable().with_context(|| format!("cannot read {}", path.display()))?;
        }
        let emulates = self.trace.is_some() || self.exit_counts.is_some() || self.pipeline.need_emulator();
        ensure!(
            !emulates || (self.host != HostName::Plain && !self.hardware),
            "--trace, --exit-counts, --fault and --throttle need the emulator"
        );
        ensure!(self.cpu.cpu.is_none() || self.host != HostName::Plain, "--cpu needs the emulator");
        ensure!(
            !self.tpm.are_given() || self.host != HostName::Plain,
            "--tpm, --secure-boot and --state need the SVSM, which --host plain lacks"
        );
        if self.hardware {
            ensure!(
                self.loader == LoaderOptions::default(),
                "--hardware launches as QEMU does, so it takes neither --loader file nor --zero-pages native"
            );
        } else {
            ensure!(
                self.smp.is_none_or(|vcpus| u32::from(vcpus) <= MAX_VCPUS),
                "--smp takes at most {MAX_VCPUS} without --hardware"
            );
            ensure!(
                self.memory <= MAX_MEMORY,
                "--memory takes at most {}G without --hardware",
                MAX_MEMORY >> 30
            );
        }
        let fits = self.memory >= StockL1::MIN_MEMORY || !self.boots_stock_l1();
        ensure!(fits, "the stock L1 needs --memory {}M or more", StockL1::MIN_MEMORY >> 20);
        Ok(())
    }

    pub(super) fn job(&self) -> Result<Option<Job>, Failure> {
        let Some(command) = &self.run else { return Ok(None) };
        let mut job = Job::new(command);
        let limit = MAX_COPIED_BYTES.min(self.memory / MEMORY_PER_COPIED_BYTE);
        let mut total = 0;
        for path in &self.copy {
            let contents = files::read(path, MAX_COPIED_BYTES)?;
            total += contents.len() as u64;
            let add = || {
                ensure!(
                    total <= limit,
                    "this --memory has room for {} MiB of files; --disk has no limit",
                    limit >> 20
                );
                job.add_file(
                    path.file_name().and_then(|name| name.to_str()).context("its name is not UTF-8")?,
                    contents,
                )
            };
            add().or_cannot("copy", path)?;
        }
        Ok(Some(job))
    }

    pub(super) fn firmware(&self, image: &Path, bytes: Vec<u8>) -> Result<Firmware, Failure> {
        let firmware = || {
            let plan = if self.hardware {
                // That QEMU judges for itself what it can launch.
                self.loader.predict(image, &bytes)?
            } else if !igvm_images::is_igvm(&bytes) {
                let mut launch = OvmfLaunch::new(self.smp.unwrap_or(1));
                launch.signature = self.cpu.signature();
                Plan::from_ovmf(&bytes, &launch).context("it is not an IGVM file")?
            } else if self.host == HostName::Plain {
                bail!("--host plain takes OVMF, not an IGVM file")
            } else {
                self.loader.launch(image, &bytes)?
            };
            self.tpm.check_image(&plan)?;
            Ok((bytes, plan))
        };
        firmware().or_cannot("boot", image)
    }
}
