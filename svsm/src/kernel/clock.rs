//! The programs' time. The host sets the counter's rate and tells it, so the time is the host's word.

use crate::hw::ghcb::Ghcb;
use crate::hw::instructions::tsc;
use crate::hw::shared::Shared;

/// Takes the address for KVM's `pvclock_vcpu_time_info`, with bit 0 set.
const MSR_SYSTEM_TIME: u32 = 0x4b56_4d01;
/// There, the factor from ticks to nanoseconds: a multiplier in units of 2^-32, and a signed shift.
const SCALE: usize = 24;

/// For a host that does not tell: an EPYC's counter makes 2 to 4 million ticks in a millisecond.
const USUAL_RATE: u64 = 3_000_000;

pub struct Clock {
    start: u64,
    ticks_in_millisecond: u64,
}

impl Clock {
    pub fn new(ghcb: Ghcb, page: Shared) -> Self {
        // A refusal leaves the page zero.
        let _ = ghcb.write_msr(MSR_SYSTEM_TIME, page.gpa().0 | 1);
        let mut scale = [0; 8];
        page.read(SCALE, &mut scale);
        let _ = ghcb.write_msr(MSR_SYSTEM_TIME, 0);
        let multiplier = u64::from(u64::from_le_bytes(scale) as u32);
        let rate = 1_000_000u64.wrapping_shl((32 - i32::from(scale[4] as i8)) as u32).checked_div(multiplier);
        Self { start: tsc(), ticks_in_millisecond: rate.filter(|rate| *rate != 0).unwrap_or(USUAL_RATE) }
    }

    /// It goes back if the host makes it.
    pub fn milliseconds(&self) -> u64 {
        tsc().saturating_sub(self.start) / self.ticks_in_millisecond
    }
}
