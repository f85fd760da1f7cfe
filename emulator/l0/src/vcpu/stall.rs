//! An access that the RMP forbids. KVM enters the guest again, which faults again, for as long as it takes.

use super::Vcpu;
use crate::hw::cpu;
use crate::{clock, peers};
use core::fmt;
use core::time::Duration;
use emulator::abi::ending::Cause;
use rmp::Fault;
use snp_abi::ghcb::ExitCode;
use snp_abi::{Frame, Vmpl};

/// The pause between two tries, so that they do not take a whole core. Mail cuts it short.
const PAUSE: Duration = Duration::from_millis(10);
/// How long the watchdog lets a vCPU try, before it ends a run that would only hang.
const PATIENCE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Violation {
    pub vmpl: Vmpl,
    pub verb: &'static str,
    pub frame: Frame,
    pub fault: Fault,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { vmpl, verb, frame, fault } = self;
        write!(f, "RMP violation: {vmpl} tried to {verb} page {frame}: {fault}")
    }
}

/// The violation that the watchdog has its eye on. Other exits do not end it, since interrupts still get through.
pub struct Stall {
    violation: Violation,
    since: Duration,
    last_seen: Duration,
}

impl Vcpu {
    pub(super) fn stall(&mut self, violation: Violation) {
        let now = clock::now();
        self.watch(violation, now);
        self.unload(ExitCode::NESTED_PAGE_FAULT.0);
        let next_try = now + PAUSE;
        clock::set_alarm(self.index, self.deadline().map_or(next_try, |deadline| deadline.min(next_try)));
        cpu::sleep();
        self.poll_timer();
    }

    fn watch(&mut self, violation: Violation, now: Duration) {
        self.stall.take_if(|stall| now > stall.last_seen + PATIENCE);
        if self.stall.is_none() {
            trace!("vcpu {}: stalls on an {violation}, at RIP {:#x}", self.index, self.vmcb.state.rip);
        }
        // A plane above the device plane is another vCPU's to take away, for as long as one could.
        let is_upper = self.guest.device_plane.get().is_some_and(|device| self.current > *device);
        let may_be_rescued = is_upper && !peers::others_have_stopped(self.index);
        let stall = self.stall.get_or_insert(Stall { violation, since: now, last_seen: now });
        if stall.violation != violation {
            return;
        }
        stall.last_seen = now;
        if may_be_rescued {
            stall.since = now;
        } else if now >= stall.since + PATIENCE {
            self.end(Cause::RmpViolation(violation.frame.start()), format_args!("{violation}"));
        }
    }
}
