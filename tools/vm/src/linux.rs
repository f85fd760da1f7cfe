//! The image of a Linux guest, from the user's parts and the stock guest's.

use crate::image::{Built, sha256};
use crate::l1::Purpose;
use crate::{Job, Parts, StockGuest};
use anyhow::{Context, Result, ensure};
use igvm_images::{DEFAULT_POLICY, LinuxImage, Opening, openings};
use serde_json::json;
use snp_abi::report::GuestPolicy;
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs;

/// What goes into a Linux guest's image. What it leaves out stays as [`LinuxImage::new`] has it.
#[derive(Default)]
pub struct LinuxRecipe<'a> {
    /// In place of the stock guest's.
    pub kernel: Option<Vec<u8>>,
    /// In place of the stock guest's, which a kernel of the user's gets only with a job.
    pub initrd: Option<Vec<u8>>,
    /// That initramfs loads our module, as the stock one does.
    pub has_module: bool,
    /// What the stock initramfs runs. Without one, it gives L1 a shell.
    pub job: Option<Job>,
    /// Follows the kernel arguments that every guest needs.
    pub append: &'a str,
    /// Leaves the memory, the vCPUs and the base to each launch. The recipe must then name none of them.
    pub relocatable: bool,
    /// In bytes.
    pub memory: Option<u64>,
    /// The most vCPUs that it can be run with.
    pub cpus: Option<u8>,
    /// Where a `vmpl` guest's memory starts in L1's.
    pub base: Option<u64>,
    /// Makes it a `keyed` guest, and not a `vmpl` one.
    pub keyed: bool,
    /// Before its job, the guest attests L1's nonce.
    pub answers: bool,
    /// By default it allows debugging only if there is an [`Self::opening`].
    pub policy: Option<GuestPolicy>,
}

impl LinuxRecipe<'_> {
    /// A guest starts below 4 GiB, and holds its initramfs twice.
    pub const MAX_INPUT_SIZE: u64 = 2 << 30;

    fn is_stock(&self) -> bool {
        self.kernel.is_none() && self.initrd.is_none()
    }

    /// Whether [`Self::build`] takes anything from the stock guest.
    pub fn needs_stock(&self) -> bool {
        self.kernel.is_none() || self.job.is_some()
    }

    /// What lets L1 read or steer the guest, if anything does.
    pub fn opening(&self) -> Option<String> {
        let shell = (self.is_stock() && self.job.is_none())
            .then(|| "without --job the guest gives L1 a shell".into());
        openings(self.append).first().map(Opening::to_string).or(shell)
    }

    /// Finds the mistakes that need nothing fetched, and returns the policy. An image that is open to L1 gets one
    /// that says so.
    pub fn check(&self) -> Result<GuestPolicy> {
        ensure!(!self.initrd.as_ref().is_some_and(Vec::is_empty), "the initramfs is empty");
        ensure!(
            !self.relocatable || (self.memory, self.cpus, self.base) == (None, None, None),
            "a relocatable image gets its memory, its vCPUs and its base when it is run"
        );
        let opening = self.opening();
        let default = if opening.is_some() { DEFAULT_POLICY | GuestPolicy::DEBUG } else { DEFAULT_POLICY };
        let policy = self.policy.unwrap_or(default);
        let debug = policy.contains(GuestPolicy::DEBUG);
        ensure!(
            !(debug && self.keyed) || self.is_stock(),
            "a keyed debug image needs the stock kernel and initramfs, which check its policy; to debug your \
             own, run them unmeasured with `nsvsm guest run --keyed OVMF.fd --kernel FILE`"
        );
        if let Some(opening) = opening {
            ensure!(
                debug,
                "{opening}, which only a debug image may do, and the policy {:#x} forbids debugging",
                policy.0
            );
        }
        Ok(policy)
    }

    /// The stock initramfs gets this very program as its `nsvsm`.
    pub fn build(&self, stock: Option<&StockGuest>) -> Result<Built> {
        let stock = || stock.context("the image needs the stock guest");
        let kernel = match &self.kernel {
            Some(own) => Cow::from(own),
            None => fs::read(stock()?.kernel())?.into(),
        };
        let loader = Parts::linux_loader()?;
        let mut image = LinuxImage::new(&loader, &kernel);
        image.relocatable = self.relocatable;
        image.append = self.append;
        image.memory = self.memory.unwrap_or(image.memory);
        image.cpus = self.cpus.unwrap_or(image.cpus);
        image.base = self.base.unwrap_or(image.base);
        image.keyed = self.keyed;
        image.answers = self.answers;
        image.has_module = self.is_stock() || self.has_module;
        image.policy = self.check()?;
        let initrd = match self.initrd.as_deref() {
            None if self.needs_stock() => {
                // Another init would not check the policy.
                ensure!(
                    !self.append.contains("rdinit="),
                    "the stock initramfs takes no rdinit=; name a job instead"
                );
                let debug = image.policy.contains(GuestPolicy::DEBUG);
                let purpose = Purpose { debug, answers: self.answers, stock_kernel: self.kernel.is_none() };
                stock()?.pack(&crate::this_program()?, self.job.as_ref(), purpose)?.into()
            }
            own => Cow::from(own.unwrap_or_default()),
        };
        image.initrd = &initrd;
        let is_fixed = !self.relocatable;
        let settings = json!({
            "relocatable": self.relocatable,
            "base": is_fixed.then(|| format!("{:#x}", if self.keyed { 0 } else { image.base })),
            "keyed": self.keyed,
            "evidence": self.answers,
            "memory_mib": is_fixed.then_some(image.memory >> 20),
            "cpus": is_fixed.then_some(image.cpus),
            "command_line": image.command_line(),
            "dedicated_command_line": image.dedicated_command_line(),
        });
        let mut inputs = BTreeMap::from([
            ("loader", sha256(&loader)),
            ("kernel", sha256(&kernel)),
            ("initrd", sha256(&initrd)),
        ]);
        inputs.extend(self.job.as_ref().and_then(Job::program).map(|program| ("job", sha256(program))));
        Ok(Built { plan: image.plan().context("cannot build the Linux guest")?, settings, inputs })
    }
}
