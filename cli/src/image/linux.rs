//! `nsvsm image build --memory`: the image of a Linux guest.

use super::sha256;
use crate::failure::{Failure, OrBadInput};
use crate::{files, size};
use anyhow::Context;
use clap::Args;
use igvm_images::{LinuxImage, Plan};
use nsvsm_vm::{Parts, StockGuest};
use serde_json::{Value, json};
use snp_abi::report::GuestPolicy;
use std::collections::BTreeMap;
use std::env;
use std::path::Path;

/// A guest has less than 4 GiB, and holds its initramfs twice.
const MAX_INPUT_SIZE: u64 = 2 << 30;

#[derive(Args)]
#[command(next_help_heading = "A Linux guest, from --kernel, --initrd, --append and --base")]
pub struct LinuxOptions {
    /// Builds a Linux guest with this much memory, such as 256M. Without --kernel it is Debian's, with a
    /// stock initramfs.
    #[arg(long, value_name = "SIZE", value_parser = size::parse_memory, conflicts_with_all = ["input", "source", "window"])]
    memory: Option<u64>,
    /// The most vCPUs that it can be run with [default: 2].
    #[arg(long, value_name = "N", requires = "memory")]
    cpus: Option<u8>,
}

/// The options that `image build` also has for other kinds of image.
pub struct Inputs<'a> {
    pub kernel: Option<&'a Path>,
    pub initrd: Option<&'a Path>,
    pub append: &'a str,
    pub base: Option<u64>,
    pub policy: Option<GuestPolicy>,
}

impl LinuxOptions {
    /// Whether a Linux guest is to be built.
    pub fn are_given(&self) -> bool {
        self.memory.is_some()
    }

    /// The plan, and the manifest's settings and inputs.
    pub fn build(&self, inputs: &Inputs) -> Result<(Plan, Value, BTreeMap<&'static str, String>), Failure> {
        let initrd = inputs.initrd.map(|path| files::read(path, MAX_INPUT_SIZE)).transpose()?;
        let (kernel, initrd) = match inputs.kernel {
            Some(path) => (files::read(path, MAX_INPUT_SIZE)?, initrd.unwrap_or_default()),
            None => {
                let stock = StockGuest::prepare(&Parts::open()?)?;
                let initrd = initrd.map_or_else(|| stock.initramfs(&env::current_exe()?, None), Ok)?;
                (files::read(&stock.kernel(), MAX_INPUT_SIZE)?, initrd)
            }
        };
        let mut image = LinuxImage::new(&kernel);
        (image.initrd, image.append) = (&initrd, inputs.append);
        (image.memory, image.cpus) = (self.memory.unwrap_or(image.memory), self.cpus.unwrap_or(image.cpus));
        (image.base, image.policy) =
            (inputs.base.unwrap_or(image.base), inputs.policy.unwrap_or(image.policy));
        let plan = image.plan().context("cannot build the Linux guest").or_bad_input()?;
        let settings = json!({
            "base": format!("{:#x}", image.base),
            "memory_mib": image.memory >> 20,
            "cpus": image.cpus,
            "command_line": image.command_line(),
        });
        Ok((plan, settings, [("kernel", sha256(&kernel)), ("initrd", sha256(&initrd))].into()))
    }
}
