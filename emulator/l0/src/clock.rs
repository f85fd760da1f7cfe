//! Time. L0 keeps the HPET for its own alarms, and gives the guest KVM's paravirtual clock instead.

use crate::hw::{cpu, physical, start::boot_info};
use core::ops::Range;
use zerocopy::{Immutable, IntoBytes};

pub const HPET: Range<u64> = 0xfed0_0000..0xfed0_1000;

const HPET_CONFIG: u64 = HPET.start + 0x10;
const HPET_COUNTER: u64 = HPET.start + 0xf0;
const NANOSECONDS_PER_TICK: u64 = 10;
const CALIBRATION_NANOSECONDS: u64 = 50_000_000;

/// Nanoseconds since the launch began.
pub fn now() -> u64 {
    physical::read_register(HPET_COUNTER, 8) * NANOSECONDS_PER_TICK
}

/// Has an NMI sent to the CPU `index` at `deadline`, in place of any earlier alarm.
pub fn set_alarm(index: usize, deadline: Option<u64>) {
    const ENABLED_AS_MESSAGE: u64 = 1 << 2 | 1 << 14;
    let timer = HPET.start + 0x100 + 0x20 * index as u64;
    if let Some(deadline) = deadline {
        physical::write_register(timer + 0x10, 8, cpu::message_address(index) << 32 | cpu::DELIVER_NMI);
        physical::write_register(timer, 8, ENABLED_AS_MESSAGE);
        physical::write_register(timer + 8, 8, deadline.div_ceil(NANOSECONDS_PER_TICK));
    } else {
        physical::write_register(timer, 8, 0);
    }
}

/// One moment on both clocks.
#[derive(Clone, Copy)]
pub struct Moment {
    tsc: u64,
    nanoseconds: u64,
}

impl Moment {
    /// Starts the HPET.
    pub fn first() -> Self {
        physical::write_register(HPET_CONFIG, 8, 1);
        Self::now()
    }

    /// The tightest of several tries, because QEMU's host may interrupt any one of them.
    fn now() -> Self {
        let tries = [(); 16].map(|()| (cpu::tsc(), now(), cpu::tsc()));
        let (before, nanoseconds, after) =
            tries.into_iter().min_by_key(|(a, _, b)| b - a).unwrap_or_default();
        Self { tsc: before.midpoint(after), nanoseconds }
    }
}

/// KVM's `pvclock_vcpu_time_info`. It never changes, since QEMU's TSC runs at one rate on all CPUs.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct ParavirtualClock {
    version: u64,
    tsc: u64,
    nanoseconds: u64,
    multiplier: u32,
    shift: u8,
    flags: u8,
    reserved: u16,
}

impl ParavirtualClock {
    /// Measures the TSC's rate from `start` until now.
    pub fn calibrate(start: Moment) -> Self {
        const TSC_IS_STABLE: u8 = 1;
        while now() < start.nanoseconds + CALIBRATION_NANOSECONDS {}
        let end = Moment::now();
        let ratio = (u128::from(end.nanoseconds - start.nanoseconds) << 32) / u128::from(end.tsc - start.tsc);
        let shift = (128 - ratio.leading_zeros()).saturating_sub(32);
        Self {
            version: 2,
            tsc: start.tsc,
            nanoseconds: 0,
            multiplier: (ratio >> shift) as u32,
            shift: shift as u8,
            flags: TSC_IS_STABLE,
            reserved: 0,
        }
    }

    /// KVM's `pvclock_wall_clock`: the time of day at which this clock read zero.
    pub fn epoch() -> [u32; 3] {
        [2, boot_info().unix_seconds as u32, 0]
    }
}
