//! VMPL0's own timer, which takes the CPU back from a nested guest.

use crate::hw::ghcb::Ghcb;
use snp_abi::ghcb::HypervisorFeatures;
use svsm_ext::Unavailable;

/// 10 ms at the 1 GHz of KVM's APIC bus.
pub const TIME_SLICE: u32 = 10_000_000;

/// One-shot and unmasked, with the first vector that is not an exception.
const LVT: u32 = 0x20;
const DIVIDE_BY_1: u32 = 0xb;

const APIC_BASE: u32 = 0x1b;
const APIC_BASE_X2APIC: u64 = 0xc00;
const X2APIC_SPURIOUS: u32 = 0x80f;
const SPURIOUS_ENABLED: u64 = 0x1ff;
const X2APIC_LVT_TIMER: u32 = 0x832;
const X2APIC_INITIAL_COUNT: u32 = 0x838;
const X2APIC_DIVIDE: u32 = 0x83e;

pub enum Timer {
    /// The GHCB's #HV timer.
    Hv(Ghcb),
    /// The same registers in VMPL0's own x2APIC, for hosts without that feature.
    X2Apic(Ghcb),
}

impl Timer {
    pub fn new(ghcb: Ghcb, features: HypervisorFeatures) -> Result<Self, Unavailable> {
        if features.contains(HypervisorFeatures::RESTRICTED_INJECTION_TIMER) {
            return Ok(Self::Hv(ghcb));
        }
        ghcb.write_msr(APIC_BASE, ghcb.read_msr(APIC_BASE)? | APIC_BASE_X2APIC)?;
        ghcb.write_msr(X2APIC_SPURIOUS, SPURIOUS_ENABLED)?;
        ghcb.write_msr(X2APIC_LVT_TIMER, LVT.into())?;
        ghcb.write_msr(X2APIC_DIVIDE, DIVIDE_BY_1.into())?;
        Ok(Self::X2Apic(ghcb))
    }

    /// Asks for one event after `ticks`. Zero stops the timer.
    pub fn set(&self, ticks: u32) -> Result<(), Unavailable> {
        match self {
            Self::Hv(ghcb) => ghcb.set_hv_timer(LVT, DIVIDE_BY_1, ticks),
            Self::X2Apic(ghcb) => ghcb.write_msr(X2APIC_INITIAL_COUNT, ticks.into()),
        }
    }
}
