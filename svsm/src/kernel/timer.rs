//! The GHCB's #HV timer, which takes the CPU back from a nested guest. KVM with planes lacks it.

use crate::hw::ghcb::Ghcb;
use snp_abi::ghcb::HypervisorFeatures;
use svsm_ext::Unavailable;

/// 10 ms at the 1 GHz of KVM's APIC bus.
pub const TIME_SLICE: u32 = 10_000_000;

/// One-shot and unmasked, with the first vector that is not an exception.
const LVT: u32 = 0x20;
const DIVIDE_BY_1: u32 = 0xb;

pub struct Timer(Option<Ghcb>);

impl Timer {
    pub fn new(ghcb: Ghcb, features: HypervisorFeatures) -> Self {
        Self(features.contains(HypervisorFeatures::RESTRICTED_INJECTION_TIMER).then_some(ghcb))
    }

    /// Asks for one event after `ticks`, if the host has the timer. Zero stops it.
    pub fn set(&self, ticks: u32) -> Result<(), Unavailable> {
        self.0.map_or(Ok(()), |ghcb| ghcb.set_hv_timer(LVT, DIVIDE_BY_1, ticks))
    }
}
