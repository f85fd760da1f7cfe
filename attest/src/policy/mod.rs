//! The second step of verification: the evidence is of the guest that the relying party means.

mod appraise;
mod boot;
mod bulletins;
mod container;
mod corim;
mod file;
#[cfg(feature = "images")]
pub mod levels;
mod pins;
mod platform;
mod reference;
mod required;
mod secret;
mod template;
mod values;

pub use pins::BootPins;
pub(crate) use required::{hides_ciphertext, is_signed};
pub use template::{Expected, ImageSigner};

use crate::InputError;
use file::Level;
use snp_abi::digest::Measurement;
use std::ops::RangeInclusive;
use std::time::SystemTime;

/// What each level of the evidence must be. `docs/reference/policy.md` lists the keys.
///
/// The default accepts nothing until it is given a measurement and a challenge. It then accepts a single
/// report of a guest that allows neither debugging nor migration, and under AMD's roots only from firmware
/// with the fixes of AMD's bulletins.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// From the hardware down.
    levels: Vec<Level>,
    min_depth: Option<usize>,
    max_depth: Option<usize>,
    leaf: Leaf,
    any_tcb: bool,
    /// When a CoRIM is valid.
    period: Option<RangeInclusive<SystemTime>>,
}

/// Rules for the last link, on top of those for its level.
#[derive(Clone, Debug, Default)]
struct Leaf {
    measurement: Option<Measurement>,
    report_data: Option<[u8; 64]>,
    allow_debug: bool,
    any_measurement: bool,
    any_challenge: bool,
    any_host_data: bool,
    allow_stdin: bool,
    purpose: container::Purpose,
}

impl Policy {
    /// Reads a policy file, where an error names the line, or a CoRIM. The content tells which.
    pub fn parse(bytes: &[u8]) -> Result<Self, InputError> {
        corim::read(bytes).unwrap_or_else(|| file::read(bytes))
    }

    /// A policy file as a CoRIM: reference values for other verifiers, and the whole file for [`Self::parse`].
    pub fn to_corim(file: &[u8]) -> Result<Vec<u8>, InputError> {
        corim::write(file)
    }

    /// Also demands this measurement of the last link.
    #[must_use]
    pub fn expect_measurement(mut self, measurement: Measurement) -> Self {
        self.leaf.measurement = Some(measurement);
        self
    }

    /// Also demands this report data of the last link, or this nonce if that link is an anchor, or this
    /// `user-data` if it has Azure's claims. Of a container it demands this challenge in a receipt, or this
    /// data of the workload's.
    #[must_use]
    pub fn expect_report_data(mut self, data: [u8; 64]) -> Self {
        self.leaf.report_data = Some(data);
        self
    }

    /// Accepts a last link that allows debugging, unless it is an anchor.
    #[must_use]
    pub fn allow_debug(mut self) -> Self {
        self.leaf.allow_debug = true;
        self
    }

    /// Waives the need for an identity of the last link, unless it is an SVSM's or a container's. It may be any software.
    #[must_use]
    pub fn any_measurement(mut self) -> Self {
        self.leaf.any_measurement = true;
        self
    }

    /// Waives the need for a challenge. The evidence may be a replay.
    #[must_use]
    pub fn any_challenge(mut self) -> Self {
        self.leaf.any_challenge = true;
        self
    }

    /// Waives the floors from AMD's bulletins. The policy's own `min_tcb` still holds.
    #[must_use]
    pub fn any_tcb(mut self) -> Self {
        self.any_tcb = true;
        self
    }
}
