//! `keyed` guests: from an SEV-SNP image to a guest that has run. See docs/internals/vmm.md.

pub(crate) mod chipset;
pub(crate) mod fw_cfg;

use crate::config::Config;
use crate::cpuid;
use crate::ending::{Ending, Error};
use crate::kind::KeyedKind;
use crate::launch::{Board, pipeline};
use chipset::Chipset;
use fw_cfg::FwCfg;
use igvm_images::Role;
use nested_host::{Keyed, KeyedImage};
use snp_abi::cpuid::{CpuidPage, LEAF_ENCRYPTION};
use std::io::Write;

/// Precedes the user's arguments. The board has no PCI devices, and each bounce buffer costs time to share.
const ARGUMENTS: &str = "console=ttyS0 pci=off swiotlb=4096 panic=-1";
/// Spares the console a "PCI: Fatal". An image with kernel hashes has measured the line without it.
const NO_PCI_PROBE: &str = "initcall_blacklist=pci_arch_init ";

/// EAX of [`LEAF_ENCRYPTION`]: an SVSM runs above this level.
const HAS_SVSM: u32 = 1 << 28;

/// What the guest's firmware finds besides the devices. None of it is measured. A Linux image has no firmware.
#[derive(Default)]
#[non_exhaustive]
pub struct Firmware {
    /// The kernel that OVMF starts, if any.
    pub kernel: Vec<u8>,
    /// That kernel's initramfs.
    pub initrd: Vec<u8>,
    /// Follows the arguments that every guest needs.
    pub append: String,
}

/// [`run`](crate::run) for a `keyed` guest. The image has the number of vCPUs.
pub fn run_keyed(
    image: &KeyedImage,
    firmware: Firmware,
    config: Config,
    output: &mut (dyn Write + Send),
) -> Result<Ending, Error> {
    let Firmware { kernel, initrd, append } = firmware;
    let cpus = image.cpus();
    let is_measured = matches!(image.role(), Role::Svsm { kernel_hashes: true, .. });
    let command_line = format!("{}{ARGUMENTS} {append}", if is_measured { "" } else { NO_PCI_PROBE });
    let chipset = Chipset::new(FwCfg::new(image.memory(), cpus, kernel, initrd, command_line.trim_end()));
    pipeline(image, config, output, |mut options| {
        let cpuid = options
            .cpuid
            .insert(cpuid_page(image.board().map_or(cpus, |board| board.listed_cpus(cpus))))
            .clone();
        let keyed = Keyed::launch(image, &options)?;
        let kind = Box::new(KeyedKind::new(keyed.guest.launched_vcpus()[0].features));
        let endorsement = Some(keyed.endorsement()?);
        Ok((
            keyed.guest,
            Some(Board { kind, cpus, cpuid, port_devices: vec![Box::new(chipset)], endorsement }),
        ))
    })
}

/// The guest starts at VMPL0 of its own VM, whatever runs above L1.
fn cpuid_page(cpus: u8) -> Box<CpuidPage> {
    let mut page = cpuid::page(cpus);
    let functions = page.functions.iter_mut().filter(|function| function.leaf == LEAF_ENCRYPTION);
    functions.for_each(|function| function.eax &= !HAS_SVSM);
    page
}
