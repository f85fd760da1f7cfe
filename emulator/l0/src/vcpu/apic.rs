//! The planes' APICs at work: their timers, and the messages between them.
//!
//! QEMU's APIC belongs to the device plane. Its INIT, SIPI and NMI would hit L0, so they travel as mail, like all
//! messages of the other planes.

use super::Vcpu;
use crate::hw::topology::apic_ids;
use crate::plane_apic::{Effect, LogicalId};
use crate::{clock, peers};
use core::time::Duration;
use emulator::abi::MAX_CPUS;
use hypervisor::apic::Message;
use spin::Mutex;

/// As in KVM, so that a guest cannot keep its host busy.
const SHORTEST_PERIOD: Duration = Duration::from_micros(200);

/// The trigger mode and level of a command, and their values in one that only ends an INIT.
const LEVEL_BITS: u32 = 3 << 14;
const DEASSERTED: u32 = 2 << 14;

/// By vCPU and plane, where a sender can see them.
static LOGICAL_IDS: Mutex<[[Option<LogicalId>; 4]; MAX_CPUS]> =
    Mutex::new([[Some(LogicalId::AT_RESET); _]; _]);

/// Every id fits: see [`crate::hw::topology`].
pub fn id_of(index: usize) -> u8 {
    apic_ids()[index] as u8
}

impl Vcpu {
    /// KVM looks only at the current plane's timer.
    pub(super) fn deadline(&self) -> Option<Duration> {
        self.planes[self.current.index()].apic.local.deadline()
    }

    fn arm_timer(&self) {
        self.deadline().into_iter().for_each(|deadline| clock::set_alarm(self.index, deadline));
    }

    /// Call after every NMI, which may be the alarm, and after a change of plane.
    pub(super) fn poll_timer(&mut self) {
        if self.deadline().is_some() {
            let now = clock::now();
            self.plane()
                .apic
                .local
                .expire(now, |deadline, period| (deadline + period).max(now + SHORTEST_PERIOD));
        }
        self.arm_timer();
    }

    /// The APIC's part of an INIT.
    pub(super) fn reset_apic(&mut self) {
        self.plane().apic.reset();
        self.publish_logical_id();
        if self.is_device_plane() {
            self.reset_device_apic();
        }
    }

    pub(super) fn publish_logical_id(&mut self) {
        LOGICAL_IDS.lock()[self.index][self.current.index()] = self.plane().apic.logical_id();
    }

    /// Reads if `written` is `None`. The result is `None` if the access faults.
    pub(super) fn access_apic_msr(&mut self, msr: u32, written: Option<u64>) -> Option<u64> {
        let effect = self.plane().apic.access_msr(msr, written)?;
        Some(self.carry_out(effect))
    }

    pub(super) fn access_apic_page(&mut self, offset: usize, written: Option<u64>) -> u64 {
        let effect = self.plane().apic.access_page(offset, written);
        self.publish_logical_id();
        self.carry_out(effect)
    }

    fn carry_out(&mut self, effect: Effect) -> u64 {
        match effect {
            Effect::Value(value) => return value,
            Effect::Send(message) => self.send_ipi(message),
            Effect::Timer => self.arm_timer(),
        }
        0
    }

    /// The vCPUs that a message from this one goes to. It stays within the current plane.
    pub(super) fn targets(&self, message: Message) -> impl Iterator<Item = usize> {
        let has_own_ids = message.is_logical() && !self.is_device_plane();
        let reaches = move |index: &usize| match has_own_ids
            .then(|| LOGICAL_IDS.lock()[*index][self.current.index()])
            .flatten()
        {
            Some(logical_id) => logical_id.is_among(message.destination as u8),
            None => message.reaches(Some(id_of(self.index)), id_of(*index)),
        };
        let most = if message.is_for_one() { 1 } else { MAX_CPUS };
        (0..peers::count()).filter(|index| peers::has_plane(*index, self.current)).filter(reaches).take(most)
    }

    pub(super) fn send_ipi(&self, message: Message) {
        if message.is_init() && message.command & LEVEL_BITS == DEASSERTED {
            return;
        }
        for index in self.targets(message) {
            peers::post(index, self.current, |letter| {
                // An INIT voids an earlier SIPI.
                letter.signals.startup &= !message.is_init();
                letter.signals.add(message);
            });
        }
    }
}
