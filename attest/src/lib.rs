//! Collects and verifies AMD SEV-SNP evidence: single hardware reports, and chains that lead from the
//! hardware through the SVSM to a nested guest.
//!
//! Verification has two steps. [`Verifier::authenticate`] checks every signature from a trusted root down
//! to the last link. [`Authentic::appraise`] then holds the links against a [`Policy`]. Only the second
//! gives a [`Verified`], and [`Verifier::verify`] runs both. A [`Refusal`] lists each failed check.
//!
//! No policy accepts evidence without an identity, a challenge and, under AMD's roots, firmware with the
//! fixes of AMD's bulletins, unless it waives each by name.
//!
//! ```no_run
//! use nsvsm_attest::{Evidence, Policy, Verifier};
//! use std::{fs, time::SystemTime};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let challenge = [0; 64];
//! let evidence = Evidence::parse(&fs::read("evidence.json")?)?;
//! let policy = Policy::parse(&fs::read("policy.toml")?)?.expect_report_data(challenge);
//! let verified = Verifier::new(SystemTime::now()).verify(&evidence, &policy)?;
//! print!("{verified}");
//! # Ok(()) }
//! ```
//!
//! A container's evidence also holds its app's description and a statement. A policy accepts a receipt only after
//! [`Policy::expect_output`] or one of its like, and then nothing but a receipt.
//!
//! Evidence may also hold a quote of L1's TPM. [`Verified::boot`] then gives what L1 booted, and a policy can pin that.
//!
//! [`request`] collects evidence inside a guest. `kds`, behind the default feature `fetch`, is the only
//! module that uses the network. The crate `broker` is a whole relying party.

#![deny(missing_docs)]

mod authenticate;
mod format;
#[cfg(feature = "fetch")]
pub mod kds;
mod notes;
mod pki;
mod policy;
mod product;
mod refusal;
mod render;
mod tpm;
mod verified;
mod verifier;

pub use authenticate::Authentic;
pub use evidence::input::{InputError, MAX_INPUT_SIZE, parse_report_data};
pub use evidence::{Evidence, Link, LinkKind, MAX_LINKS, Tpm, request};
pub use format::parse_time;
#[cfg(feature = "images")]
pub use policy::levels::{
    Choices, container_policy, expect_boot, levels_of_app, levels_of_evidence, levels_of_images,
};
pub use policy::{BootPins, Expected, ImageSigner, Policy};
pub use product::Product;
pub use refusal::{Check, FailedCheck, Refusal};
pub use render::{Unverified, describe, describe_json, unreadable_json};
pub use snp_abi::digest::Measurement;
pub use snp_abi::report::AttestationReport;
pub use tpm::MeasuredBoot;
pub use verified::Verified;
pub use verifier::Verifier;
