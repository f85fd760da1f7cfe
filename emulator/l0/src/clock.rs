//! Time. L0 keeps the HPET for its own alarms, and gives the guest KVM's paravirtual clock instead.

use crate::hw::{cpu, mmio, topology};
use core::ops::Range;
use core::time::Duration;
use hypervisor::clock::{Moment, TimeInfo};

pub const HPET: Range<u64> = 0xfed0_0000..0xfed0_1000;

const HPET_CONFIG: u64 = HPET.start + 0x10;
const HPET_COUNTER: u64 = HPET.start + 0xf0;
const NANOSECONDS_PER_TICK: u64 = 10;
const CALIBRATION: Duration = Duration::from_millis(50);

/// The time since the launch began.
pub fn now() -> Duration {
    Duration::from_nanos(mmio::read(HPET_COUNTER, 8) * NANOSECONDS_PER_TICK)
}

fn timer(index: usize) -> u64 {
    HPET.start + 0x100 + 0x20 * index as u64
}

/// Call once for each CPU, before [`set_alarm`].
pub fn route_alarm(index: usize) {
    const ENABLED_AS_MESSAGE: u64 = 1 << 2 | 1 << 14;
    mmio::write(timer(index) + 0x10, 8, topology::message_address(index) << 32 | cpu::DELIVER_NMI);
    mmio::write(timer(index), 8, ENABLED_AS_MESSAGE);
}

/// Has an NMI sent to the CPU `index` at `deadline`, in place of any earlier alarm. No alarm is ever taken back,
/// since most are replaced in time and the rest cost one exit.
pub fn set_alarm(index: usize, deadline: Duration) {
    mmio::write(timer(index) + 8, 8, (deadline.as_nanos() as u64).div_ceil(NANOSECONDS_PER_TICK));
}

/// Starts the HPET.
pub fn start() -> Moment<Duration> {
    mmio::write(HPET_CONFIG, 8, 1);
    Moment::read(now, cpu::tsc)
}

/// Measures the TSC's rate from `start` until now.
pub fn calibrate(start: Moment<Duration>) -> TimeInfo {
    while now() < start.time + CALIBRATION {}
    let end = Moment::read(now, cpu::tsc);
    TimeInfo::new(start.ticks, end.ticks - start.ticks, end.time - start.time)
}
