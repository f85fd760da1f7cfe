//! The options that describe a plain OVMF's launch, with the names that sev-snp-measure gives them.

use crate::failure::{Failure, OrBadInput};
use crate::files;
use anyhow::{Context, anyhow, ensure};
use clap::{Args, value_parser};
use igvm_images::{CpuSignature, KernelHashes, OvmfLaunch, VmmType};
use snp_abi::vmsa::SevFeatures;
use std::io;
use std::path::PathBuf;

/// The most vCPUs that KVM gives a VM.
const MAX_VCPUS: i64 = 4096;

/// QEMU hands the firmware files whose sizes have 32 bits.
const MAX_BOOT_FILE: u64 = u32::MAX as u64;

/// The VM around a plain OVMF.
#[derive(Args)]
#[command(about = None, long_about = None)]
pub(crate) struct MachineOptions {
    /// For a plain OVMF: how many vCPUs it starts with, as in QEMU's -smp.
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=MAX_VCPUS))]
    pub vcpus: Option<u16>,
    /// For a plain OVMF: the vCPUs' model, as in QEMU's -cpu, such as EPYC-v4 or EPYC-Genoa.
    #[arg(long, value_name = "MODEL", value_parser = parse_model, conflicts_with_all = ["vcpu_sig", "vcpu_family"])]
    vcpu_type: Option<CpuSignature>,
    /// In place of --vcpu-type: the vCPUs' signature, which is EAX of CPUID leaf 1.
    #[arg(long, value_name = "N", value_parser = parse_signature, conflicts_with = "vcpu_family")]
    vcpu_sig: Option<u32>,
    /// In place of --vcpu-type: the vCPUs' family, as /proc/cpuinfo has it.
    #[arg(long, value_name = "N", requires_all = ["vcpu_model", "vcpu_stepping"])]
    #[arg(value_parser = value_parser!(u16).range(1..=CpuSignature::MAX_FAMILY as i64))]
    vcpu_family: Option<u16>,
    /// The model in that family.
    #[arg(long, value_name = "N", requires = "vcpu_family", conflicts_with_all = ["vcpu_type", "vcpu_sig"])]
    vcpu_model: Option<u8>,
    /// The stepping of that model.
    #[arg(long, value_name = "N", requires = "vcpu_family", conflicts_with_all = ["vcpu_type", "vcpu_sig"])]
    #[arg(value_parser = value_parser!(u8).range(..16))]
    vcpu_stepping: Option<u8>,
    /// For a plain OVMF: SEV_FEATURES of its vCPUs, such as 0x21 with DebugSwap [default: 0x1].
    #[arg(long, value_name = "N", value_parser = parse_features)]
    guest_features: Option<u64>,
    /// For a plain OVMF: what launches it [default: QEMU].
    #[arg(long, value_enum, value_name = "VMM", ignore_case = true)]
    vmm_type: Option<VmmType>,
}

/// What the firmware boots.
#[derive(Args)]
#[command(about = None, long_about = None)]
pub(crate) struct BootOptions {
    /// The kernel that the firmware boots. A plain OVMF's digest then covers it, as with QEMU's kernel-hashes=on.
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,
    /// That kernel's initramfs [default: none].
    #[arg(long, value_name = "FILE", requires = "kernel")]
    pub initrd: Option<PathBuf>,
    /// That kernel's command line, as in QEMU's -append.
    #[arg(long, value_name = "STRING", allow_hyphen_values = true, requires = "kernel")]
    pub append: Option<String>,
}

fn parse_model(name: &str) -> Result<CpuSignature, String> {
    CpuSignature::of_model(name.trim()).ok_or_else(|| {
        let models = CpuSignature::MODELS.map(|(name, _, last)| format!("{name} (-v1 to -v{last})"));
        format!("the models are {}. For another, or for `-cpu host`, give --vcpu-sig", models.join(", "))
    })
}

/// A number as Python writes it, which is how sev-snp-measure reads it.
fn parse_number(text: &str) -> anyhow::Result<u64> {
    let digits = text.trim().replace('_', "").to_ascii_lowercase();
    Ok(match digits.split_at_checked(2) {
        Some(("0b", bits)) => u64::from_str_radix(bits, 2)?,
        Some(("0o", octal)) => u64::from_str_radix(octal, 8)?,
        _ => text::number(&digits)?,
    })
}

fn parse_signature(text: &str) -> anyhow::Result<u32> {
    parse_number(text)?.try_into().ok().context("a signature has 32 bits")
}

fn parse_features(text: &str) -> anyhow::Result<u64> {
    let features = parse_number(text)?;
    let is_snp = SevFeatures(features).contains(SevFeatures::SNP_ACTIVE);
    ensure!(is_snp, "{features:#x} lacks bit 0, SNPActive, which every SEV-SNP guest has");
    Ok(features)
}

impl MachineOptions {
    /// The model, in whichever way it was given.
    fn signature(&self) -> Option<CpuSignature> {
        let in_parts = || Some(CpuSignature::new(self.vcpu_family?, self.vcpu_model?, self.vcpu_stepping?));
        self.vcpu_type.or(self.vcpu_sig.map(CpuSignature)).or_else(in_parts)
    }

    /// The launch, with one vCPU and the values of [`OvmfLaunch::new`] where none are given.
    pub(crate) fn or_defaults(&self) -> OvmfLaunch {
        let default = OvmfLaunch::new(self.vcpus.unwrap_or(1));
        OvmfLaunch {
            signature: self.signature().unwrap_or(default.signature),
            guest_features: self.guest_features.map_or(default.guest_features, SevFeatures),
            vmm: self.vmm_type.unwrap_or(default.vmm),
            ..default
        }
    }

    /// The launch. A guess at what has no default would give a digest that looks right and is not.
    pub(super) fn launch(&self) -> anyhow::Result<OvmfLaunch> {
        let launch = self.or_defaults();
        let lacks_model = launch.vmm.measures_signature() && self.signature().is_none();
        let missing = match (self.vcpus, lacks_model) {
            (None, true) => "number and model of its vCPUs: give --vcpus and --vcpu-type",
            (None, false) => "number of its vCPUs: give --vcpus",
            (Some(_), true) => "model of its vCPUs: give --vcpu-type, such as EPYC-Milan, or --vcpu-sig",
            (Some(_), false) => "",
        };
        ensure!(missing.is_empty(), "a plain OVMF's digest depends on the {missing}");
        if !launch.vmm.measures_signature() && self.signature().is_some() {
            eprintln!("note: under --vmm-type {} the digest is the same for every vCPU model", launch.vmm);
        }
        Ok(launch)
    }

    /// The first option that was given.
    fn given(&self) -> Option<&'static str> {
        let options = [
            ("--vcpus", self.vcpus.is_some()),
            ("--vcpu-type", self.vcpu_type.is_some()),
            ("--vcpu-sig", self.vcpu_sig.is_some()),
            ("--vcpu-family", self.vcpu_family.is_some()),
            ("--guest-features", self.guest_features.is_some()),
            ("--vmm-type", self.vmm_type.is_some()),
        ];
        options.into_iter().find_map(|(name, given)| given.then_some(name))
    }

    /// For a command that was given no plain OVMF.
    pub(crate) fn refuse(&self) -> Result<(), Failure> {
        let refusal =
            |name| anyhow!("{name} is for a plain OVMF, and no other file's digest is predicted from it");
        self.given().map(refusal).map_or(Ok(()), Err).or_bad_input()
    }
}

impl BootOptions {
    /// Reads the files.
    pub(crate) fn hashes(&self) -> Result<Option<KernelHashes>, Failure> {
        let hash = |path: &Option<PathBuf>| path.as_deref().map(|path| files::sha256(path, MAX_BOOT_FILE));
        let Some(kernel) = hash(&self.kernel).transpose()? else { return Ok(None) };
        let initrd = hash(&self.initrd).unwrap_or_else(|| Ok(artifacts::sha256(&mut io::empty())?))?;
        Ok(Some(KernelHashes::of_hashes(kernel, initrd, self.append.as_deref().unwrap_or_default())))
    }
}
