//! The demonstrations: a nested guest's image, and the job in L1 that runs it and prints its evidence.

use crate::{Job, LinuxRecipe, Parts, StockGuest, StockL1};
use anyhow::Result;
use nested_guest_abi::POOL_KERNEL_ARGUMENT;
use std::{env, fs};

/// What a Linux guest does. Not the kernel's whole log, where L1 could have the registers printed.
const LINUX_JOB: &str = r#"dmesg | grep -e 'SEV: SNP running at' -e 'efi: EFI v'; echo "$(nproc) CPUs""#;

/// The innermost guest, and what lies between it and L1.
#[derive(Clone, Copy)]
pub struct Demo {
    /// A Linux guest with two vCPUs, in place of the sample guest.
    pub linux: bool,
    /// L1's guest has a key of its own. The sample guest cannot, so it then runs in the SVSM's own image.
    pub keyed: bool,
}

impl Demo {
    /// Whether there is a second SVSM, between L1 and the sample guest.
    pub fn has_three_levels(self) -> bool {
        self.keyed && !self.linux
    }

    /// How many vCPUs L1 needs. Without nested run, it keeps one for itself.
    pub fn vcpus(self, has_nested_run: bool) -> u16 {
        1 + u16::from(self.linux) + u16::from(!has_nested_run)
    }

    /// The innermost guest's.
    pub fn image(self, parts: &Parts) -> Result<Vec<u8>> {
        if !self.linux {
            return parts.guest_image("sample");
        }
        let recipe = LinuxRecipe {
            job: Some(Job::new(LINUX_JOB)),
            append: StockGuest::QUICK,
            keyed: self.keyed,
            answers: true,
            ..LinuxRecipe::default()
        };
        Ok(recipe.build(Some(&StockGuest::prepare(parts)?))?.plan.to_igvm()?)
    }

    /// L1's job, which prints the evidence over `nonce`, in hex. The guest's console goes to standard error.
    pub fn job(self, parts: &Parts, l1: &StockL1, image: Vec<u8>, nonce: &str) -> Result<Job> {
        let kind = if self.keyed && self.linux { "--keyed" } else { "" };
        let sink = if self.has_three_levels() { ">/dev/vda" } else { "" };
        let mut job = Job::new(format!(
            "nsvsm guest run {kind} guest.igvm --nonce {nonce} --evidence evidence >&2 && cat evidence {sink}"
        ));
        job.add_file("guest.igvm", image)?;
        if self.has_three_levels() { in_second_svsm(parts, l1, &job, nonce) } else { Ok(job) }
    }
}

/// Runs the SVSM's image again, with a Linux that does `inner`. That Linux is the innermost guest's L1, which nobody
/// trusts. So it is not measured, and the nonce can be part of its initramfs. The evidence comes back on a small disk.
fn in_second_svsm(parts: &Parts, l1: &StockL1, inner: &Job, nonce: &str) -> Result<Job> {
    let stock = StockGuest::prepare(parts)?;
    let initrd = [stock.initramfs(&env::current_exe()?, inner)?, l1.driver_archive()?];
    let mut job = Job::new(format!(
        "truncate -s 64K disk &&
         nsvsm guest run --keyed svsm.igvm --memory 416M --kernel kernel --initrd initrd --disk disk \
         --append '{} {POOL_KERNEL_ARGUMENT}' --nonce {nonce} >&2 && tr -d '\\0' <disk",
        StockGuest::QUICK
    ));
    job.add_file("svsm.igvm", parts.svsm_image()?)?;
    job.add_file("kernel", fs::read(stock.kernel())?)?;
    job.add_file("initrd", initrd.concat())?;
    Ok(job)
}
