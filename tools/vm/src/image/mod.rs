//! From what a user gives to a launch image with its manifest, and from an image to what is wrong with it.

mod certificates;
mod check;
mod key;
mod pkcs11;
mod recipe;

pub use certificates::secure_boot_certificates;
pub use check::{Finding, Status, check, needed_host};
pub use key::{KeyFile, SignedElsewhere, signature};
pub use pkcs11::{Pin, TokenKey, TokenUri};
pub use recipe::{DirectBoot, Inputs, Recipe, Tpm, policy, vmsa};

use igvm_images::{Error, GuestImage, Plan};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use snp_abi::report::GuestPolicy;
use std::collections::BTreeMap;

/// A launch, and the record of what went into it.
pub struct Built {
    /// [`Plan::to_igvm`] gives the file.
    pub plan: Plan,
    pub(crate) settings: Value,
    /// The SHA-256 of each input, by its role.
    pub(crate) inputs: BTreeMap<&'static str, String>,
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

impl Built {
    /// A cooperating guest from its executable. `window` is its memory in bytes, and starts at `base`.
    pub fn guest(
        elf: &[u8],
        window: u64,
        base: Option<u64>,
        policy: Option<GuestPolicy>,
    ) -> Result<Self, Error> {
        let mut image = GuestImage::new(elf, window);
        image.base = base;
        image.policy = policy.unwrap_or(image.policy);
        let plan = image.plan()?;
        let base = plan.required_memory.first().map(|window| window.start.to_string());
        let settings = json!({ "base": base, "window_mib": window >> 20 });
        Ok(Self { plan, settings, inputs: [("executable", sha256(elf))].into() })
    }

    /// The manifest of `image`, the plan's IGVM file. It names no path and no time, so it is as reproducible as that.
    pub fn manifest(&self, image: &[u8]) -> Value {
        json!({
            "format": "nested-svsm-manifest",
            "version": 1,
            "builder": concat!("nsvsm ", env!("CARGO_PKG_VERSION")),
            "image_sha256": sha256(image),
            "measurement": hex::encode(self.plan.measure()),
            "policy": format!("{:#x}", self.plan.policy.0),
            "settings": self.settings,
            "inputs_sha256": self.inputs,
        })
    }
}
