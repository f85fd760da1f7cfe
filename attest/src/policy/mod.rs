//! The second step of verification: the evidence is of the guest that the relying party means.

mod appraise;
mod file;
mod values;

use crate::InputError;
use file::Level;
use snp_abi::digest::Measurement;

/// What each level of the evidence must be. `docs/policy.md` lists the keys.
///
/// The default accepts a single report of any guest that allows neither debugging nor migration, and
/// no chain.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// From the hardware down.
    levels: Vec<Level>,
    min_depth: Option<usize>,
    max_depth: Option<usize>,
    leaf: Leaf,
}

/// Rules for the last link, on top of those for its level.
#[derive(Clone, Debug, Default)]
struct Leaf {
    measurement: Option<Measurement>,
    report_data: Option<[u8; 64]>,
    allow_debug: bool,
}

impl Policy {
    /// Reads a policy file. An error names the line.
    pub fn parse(bytes: &[u8]) -> Result<Self, InputError> {
        file::read(bytes)
    }

    /// The text of a starting policy with one level for each measurement, the SVSM's first.
    ///
    /// `nonce` is pinned as the last level's report data and, in a chain, as the anchor's nonce too.
    pub fn template(measurements: &[Measurement], nonce: Option<&[u8; 64]>) -> String {
        file::template(measurements, nonce, false)
    }

    /// The same, for a chain that ends in a `keyed` guest.
    pub fn keyed_template(measurements: &[Measurement], nonce: Option<&[u8; 64]>) -> String {
        file::template(measurements, nonce, true)
    }

    /// Also demands this measurement of the last link.
    #[must_use]
    pub fn expect_measurement(mut self, measurement: Measurement) -> Self {
        self.leaf.measurement = Some(measurement);
        self
    }

    /// Also demands this report data of the last link, or this nonce if that link is an anchor.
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
}
