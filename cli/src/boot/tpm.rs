//! `nsvsm boot --tpm`: which image has the TPM, and where its state is kept.

use crate::failure::Failure;
use crate::files::StateFile;
use anyhow::{Result, ensure};
use clap::Args;
use igvm_images::{Plan, SecureBootKeys};
use std::path::PathBuf;
use vm::image::{Recipe, Tpm};

#[derive(Args)]
pub struct TpmOptions {
    /// Gives L1 a TPM and UEFI variables, and measures its boot. The default image is then that of the recipe tpm.
    #[arg(long)]
    tpm: bool,
    /// The same with Secure Boot and Microsoft's keys. A kernel that is booted directly goes through Debian's shim.
    #[arg(long)]
    secure_boot: bool,
    /// Keeps the TPM and the UEFI variables in this file, which is made if it is missing. It implies --tpm.
    ///
    /// Only the image that made a state opens it, or a signed update of that. So a default image is kept as FILE.igvm,
    /// and is the default for that state from then on.
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
}

impl TpmOptions {
    pub fn are_given(&self) -> bool {
        self.tpm || self.secure_boot || self.state.is_some()
    }

    pub fn state_file(&self) -> Result<Option<StateFile>, Failure> {
        self.state.as_deref().map(StateFile::check).transpose()
    }

    /// That of the default image.
    pub fn recipe(&self) -> Recipe {
        let mut recipe = Recipe::default();
        recipe.tpm = self.are_given().then(|| Tpm { secure_boot: self.secure_boot, ..Tpm::default() });
        recipe
    }

    /// Those that the default image enrols.
    pub fn default_keys(&self) -> Option<SecureBootKeys> {
        self.secure_boot.then_some(SecureBootKeys::Microsoft)
    }

    /// Refuses an image that would boot without what was asked for.
    pub fn check_image(&self, plan: &Plan) -> Result<()> {
        ensure!(plan.has_tpm() || !self.are_given(), "it has no TPM: build one with `nsvsm image build tpm`");
        ensure!(
            plan.secure_boot().is_some() || !self.secure_boot,
            "it was built without Secure Boot. The recipe tpm-secure-boot has it, and needs a state file of its own"
        );
        Ok(())
    }
}
