//! Recipes: the TOML files that say what goes into the SVSM's image.

use super::{Built, sha256};
use anyhow::{Context, Result, bail, ensure};
use igvm_images::{KernelHashes, Programs, SvsmImage, VmsaPlacement};
use log::LevelFilter;
use ovmf_build::Platform;
use serde::Deserialize;
use serde_json::json;
use sha2::{Digest, Sha256};
use snp_abi::Vmpl;
use snp_abi::report::GuestPolicy;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

const MAX_SIZE: usize = 64 << 10;
const VERSION: u32 = 1;

const SHIPPED: [(&str, &str); 6] = [
    ("release", include_str!("../../../../igvm-images/recipes/release.toml")),
    ("release-memory", include_str!("../../../../igvm-images/recipes/release-memory.toml")),
    ("debug", include_str!("../../../../igvm-images/recipes/debug.toml")),
    ("measured", include_str!("../../../../igvm-images/recipes/measured.toml")),
    ("tpm", include_str!("../../../../igvm-images/recipes/tpm.toml")),
    ("tpm-secure-boot", include_str!("../../../../igvm-images/recipes/tpm-secure-boot.toml")),
];

/// What goes into the SVSM's image. What it leaves out stays as [`SvsmImage::new`] has it.
#[derive(Default)]
pub struct Recipe {
    /// The guest policy, which the digest does not cover.
    pub policy: Option<GuestPolicy>,
    /// Decides which hosts give the image its digest.
    pub vmsa: Option<VmsaPlacement>,
    /// An executable in place of this project's SVSM.
    pub svsm: Option<PathBuf>,
    /// Firmware in place of the pinned OVMF.
    pub ovmf: Option<PathBuf>,
    /// Turns measured direct boot on.
    pub direct_boot: Option<DirectBoot>,
    /// Adds a TPM and UEFI variables.
    pub tpm: Option<Tpm>,
    l1_vmpl: Option<Vmpl>,
    log_level: Option<LevelFilter>,
    memory_size: Option<u64>,
}

/// The only Linux that L1 may boot.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DirectBoot {
    /// A recipe may leave it to the command line.
    pub kernel: Option<PathBuf>,
    /// Without one, L1 may have none.
    pub initrd: Option<PathBuf>,
    /// The kernel's whole command line.
    pub append: Option<String>,
}

/// The TPM and the variable store.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tpm {
    /// Enrols keys that neither L1 nor the host can remove.
    pub secure_boot: bool,
    /// Files with the certificates that may sign what boots, in place of Microsoft's.
    pub certificates: Option<Vec<PathBuf>>,
    /// An executable in place of this project's TPM.
    pub engine: Option<PathBuf>,
    /// An executable in place of this project's variable store.
    pub variable_store: Option<PathBuf>,
}

/// What the files of a recipe hold. [`crate::Parts`] supplies each executable that is `None`.
#[derive(Default)]
pub struct Inputs {
    /// The SVSM's kernel.
    pub svsm: Option<Vec<u8>>,
    /// An `OVMF.fd`.
    pub ovmf: Option<Vec<u8>>,
    /// The TPM.
    pub engine: Option<Vec<u8>>,
    /// The variable store.
    pub variable_store: Option<Vec<u8>>,
    /// For Secure Boot, in DER.
    pub certificates: Vec<Vec<u8>>,
    /// The SHA-256 of the kernel for measured direct boot.
    pub kernel: Option<[u8; 32]>,
    /// The SHA-256 of its initramfs.
    pub initrd: Option<[u8; 32]>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    policy: Option<u64>,
    l1_vmpl: Option<u64>,
    log_level: Option<String>,
    svsm_memory_mib: Option<u32>,
    vmsa: Option<String>,
    svsm: Option<PathBuf>,
    ovmf: Option<PathBuf>,
    direct_boot: Option<DirectBoot>,
    tpm: Option<Tpm>,
}

impl Recipe {
    /// `None` unless `name` is that of a recipe which comes with the program.
    pub fn shipped(name: &Path) -> Option<Result<Self>> {
        let (_, text) = SHIPPED.iter().find(|(shipped, _)| name.as_os_str() == *shipped)?;
        Some(Self::parse(text.as_bytes(), Path::new("")))
    }

    /// Paths in the recipe are relative to `folder`.
    pub fn parse(bytes: &[u8], folder: &Path) -> Result<Self> {
        ensure!(bytes.len() <= MAX_SIZE, "it is no executable, and a recipe has at most {MAX_SIZE} bytes");
        ensure!(
            text::decode(bytes).is_some(),
            "it is no ELF executable, and not text in UTF-8, or in UTF-16 with a mark"
        );
        let file: File = text::toml(bytes, VERSION)?.contents;
        let locate = |path: Option<PathBuf>| path.map(|path| folder.join(path));
        if let Some(Tpm { secure_boot, certificates: Some(certificates), .. }) = &file.tpm {
            ensure!(*secure_boot, "certificates go with secure_boot = true");
            ensure!(!certificates.is_empty(), "certificates is empty: leave it out for Microsoft's");
        }
        Ok(Self {
            policy: file.policy.map(policy).transpose()?,
            l1_vmpl: file.l1_vmpl.map(l1_vmpl).transpose()?,
            log_level: file.log_level.as_deref().map(log_level).transpose()?,
            memory_size: file.svsm_memory_mib.map(memory_size).transpose()?,
            vmsa: file.vmsa.as_deref().map(vmsa).transpose()?,
            svsm: locate(file.svsm),
            ovmf: locate(file.ovmf),
            direct_boot: (file.direct_boot).map(|boot| DirectBoot {
                kernel: locate(boot.kernel),
                initrd: locate(boot.initrd),
                ..boot
            }),
            tpm: file.tpm.map(|tpm| Tpm {
                certificates: tpm
                    .certificates
                    .map(|paths| paths.iter().map(|path| folder.join(path)).collect()),
                engine: locate(tpm.engine),
                variable_store: locate(tpm.variable_store),
                ..tpm
            }),
        })
    }

    /// The pinned OVMF that suits it.
    pub fn platform(&self) -> Result<Platform> {
        Ok(match (&self.direct_boot, &self.tpm) {
            (None, None) => Platform::Ovmf,
            (Some(_), None) => Platform::AmdSev,
            (None, Some(_)) => Platform::Tpm,
            (Some(_), Some(_)) => {
                bail!(
                    "an image with a TPM boots any kernel and measures it: pin the kernel in a policy, not in the image"
                )
            }
        })
    }

    /// The image, once every executable that it needs is in `given`.
    pub fn build(&self, given: &Inputs) -> Result<Built> {
        let Inputs { kernel, initrd, .. } = *given;
        let mut inputs = BTreeMap::new();
        let mut take = |role, bytes: &Option<Vec<u8>>| {
            let bytes = bytes.clone().with_context(|| format!("the {role} is missing"))?;
            inputs.insert(role, sha256(&bytes));
            anyhow::Ok(bytes)
        };
        let svsm = &take("svsm", &given.svsm)?;
        let ovmf = &take("ovmf", &given.ovmf)?;
        let programs = match &self.tpm {
            Some(tpm) => {
                Some((tpm, take("engine", &given.engine)?, take("variable_store", &given.variable_store)?))
            }
            None => None,
        };
        inputs.extend(kernel.map(|hash| ("kernel", hex::encode(hash))));
        inputs.extend(initrd.map(|hash| ("initrd", hex::encode(hash))));
        let append = self.direct_boot.as_ref().map(|boot| boot.append.as_deref().unwrap_or_default());
        ensure!(kernel.is_some() == append.is_some(), "measured direct boot and a kernel's hash go together");
        let initrd = initrd.unwrap_or_else(|| Sha256::digest([]).into());

        let mut image = SvsmImage::new(svsm, ovmf);
        image.policy = self.policy.unwrap_or(image.policy);
        image.l1_vmpl = self.l1_vmpl.unwrap_or(image.l1_vmpl);
        image.log_level = self.log_level.unwrap_or(image.log_level);
        image.memory_size = self.memory_size.unwrap_or(image.memory_size);
        image.kernel_hashes =
            kernel.zip(append).map(|(kernel, append)| KernelHashes::of_hashes(kernel, initrd, append));
        image.vmsa = self.vmsa.unwrap_or(image.vmsa);
        image.programs = programs.as_ref().map(|(settings, tpm, variables)| Programs {
            tpm,
            variables,
            secure_boot: settings.secure_boot.then_some(&given.certificates),
        });
        let mut settings = json!({
            "l1_vmpl": image.l1_vmpl.index(),
            "log_level": image.log_level.as_str().to_lowercase(),
            "svsm_memory_mib": image.memory_size >> 20,
            "vmsa": image.vmsa.to_string(),
            "append": append,
        });
        if let Some(tpm) = &self.tpm {
            let certificates: Vec<_> = given.certificates.iter().map(|der| sha256(der)).collect();
            settings["tpm"] = json!({ "secure_boot": tpm.secure_boot, "certificates_sha256": certificates });
        }
        Ok(Built { plan: image.plan()?, settings, inputs })
    }
}

/// The guest policy with these bits, unless every AMD-SP would refuse it.
pub fn policy(bits: u64) -> Result<GuestPolicy> {
    let policy = GuestPolicy(bits);
    ensure!(
        policy.contains(GuestPolicy::MUST_BE_ONE),
        "the policy {bits:#x} lacks bit 17; the usual one is 0x30000"
    );
    ensure!(bits & !GuestPolicy::all().0 == 0, "the policy {bits:#x} has reserved bits set");
    Ok(policy)
}

/// The placement that `name` stands for, in any case.
pub fn vmsa(name: &str) -> Result<VmsaPlacement> {
    let mut placements = [VmsaPlacement::Fixed, VmsaPlacement::Memory].into_iter();
    placements.find(|it| it.to_string().eq_ignore_ascii_case(name)).context("vmsa must be fixed or memory")
}

fn l1_vmpl(vmpl: u64) -> Result<Vmpl> {
    Vmpl::new(vmpl).filter(|_| matches!(vmpl, 1 | 2)).context("l1_vmpl must be 1 or 2")
}

fn log_level(name: &str) -> Result<LevelFilter> {
    name.parse().ok().context("log_level must be off, error, warn, info, debug or trace")
}

fn memory_size(mib: u32) -> Result<u64> {
    ensure!((4..=256).contains(&mib) && mib.is_multiple_of(2), "svsm_memory_mib must be even, from 4 to 256");
    Ok(u64::from(mib) << 20)
}
