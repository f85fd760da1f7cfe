//! The interrupts that QEMU's APIC cannot carry.
//!
//! That APIC belongs to the device plane. Its INIT, SIPI and NMI would hit L0, so they travel as mail.
//! Every other level has a small virtual APIC, which reaches the guest only through the #HV doorbell.

use super::Vcpu;
use super::ghcb_page::{INVALID_INPUT, Refusal, Request};
use crate::hw::topology::apic_ids;
use crate::{clock, peers};
use core::ops::Range;
use snp_abi::ghcb::{Doorbell, DoorbellRequest, Field, TimerRegisters};
use snp_abi::{Frame, Gpa};
use zerocopy::IntoBytes;

pub const X2APIC_MSRS: Range<u32> = 0x800..0x900;

/// Registers, by their place among the x2APIC MSRs.
pub const ID: u8 = 0x02;
const EOI: u8 = 0x0b;
pub const ICR: u8 = 0x30;
const TIMER_LVT: u8 = 0x32;
const INITIAL_COUNT: u8 = 0x38;
const CURRENT_COUNT: u8 = 0x39;
const DIVIDE: u8 = 0x3e;

const TIMER_MASKED: u32 = 1 << 16;
const TIMER_PERIODIC: u32 = 1 << 17;
/// As in KVM, so that a guest cannot keep its host busy.
const MIN_PERIOD_NANOSECONDS: u64 = 200_000;

/// Delivery modes.
const FIXED: u64 = 0;
const LOWEST_PRIORITY: u64 = 1;
const NMI: u64 = 4;
const INIT: u64 = 5;
const SIPI: u64 = 6;

const LOGICAL: u64 = 1 << 11;
const BROADCAST: u32 = u32::MAX;

fn mode(command: u64) -> u64 {
    command >> 8 & 7
}

/// 0 for none, then self, all, and all others.
pub fn shorthand(command: u64) -> u64 {
    command >> 18 & 3
}

/// Whether L0 must deliver an IPI of the device plane.
pub fn is_virtual(command: u64) -> bool {
    !matches!(mode(command), FIXED | LOWEST_PRIORITY)
}

/// A logical x2APIC destination is a cluster of 16 ids, and a bit for each of them.
fn is_in_cluster(apic_id: u32, destination: u32) -> bool {
    destination >> 16 == apic_id / 16 && destination >> (apic_id % 16) & 1 == 1
}

/// An xAPIC command as an x2APIC one. Flat logical ids are the same in both, for the eight CPUs they allow.
pub fn widen(command: u64, destination: u64) -> u64 {
    command | if destination == 0xff { u64::from(BROADCAST) } else { destination } << 32
}

#[derive(Default)]
pub struct VirtualApic {
    doorbell: Option<Frame>,
    requested: [u64; 4],
    /// From a vector's delivery until its EOI. Interrupts do not nest.
    in_service: bool,
    timer: u32,
    divide: u32,
    initial_count: u32,
    deadline: Option<u64>,
}

fn add_vector(vectors: &mut [u64; 4], vector: u8) {
    vectors[usize::from(vector) / 64] |= 1 << (vector % 64);
}

impl VirtualApic {
    pub fn request(&mut self, vectors: [u64; 4]) {
        self.requested = core::array::from_fn(|word| self.requested[word] | vectors[word]);
    }

    pub fn can_deliver(&self) -> bool {
        self.doorbell.is_some() && !self.in_service && self.requested != [0; 4]
    }

    fn take_highest(&mut self) -> Option<u32> {
        let word = self.requested.iter().rposition(|word| *word != 0)?;
        let bit = self.requested[word].ilog2();
        self.requested[word] &= !(1 << bit);
        Some(word as u32 * 64 + bit)
    }

    /// The bus runs at 1 GHz, as in KVM.
    fn nanoseconds_per_tick(&self) -> u64 {
        1 << (((self.divide & 3 | self.divide >> 1 & 4) + 1) % 8)
    }

    fn period(&self) -> u64 {
        u64::from(self.initial_count) * self.nanoseconds_per_tick()
    }

    fn expire(&mut self, now: u64) {
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            let next = now + self.period().max(MIN_PERIOD_NANOSECONDS);
            self.deadline = (self.timer & TIMER_PERIODIC != 0).then_some(next);
            if self.timer & TIMER_MASKED == 0 && self.timer as u8 >= 16 {
                add_vector(&mut self.requested, self.timer as u8);
            }
        }
    }
}

impl Vcpu {
    pub(super) fn next_deadline(&self) -> Option<u64> {
        self.levels.iter().filter_map(|level| level.apic.deadline).min()
    }

    /// Call after every NMI, which may be the alarm.
    pub(super) fn poll_timers(&mut self) {
        if self.next_deadline().is_some() {
            let now = clock::now();
            self.levels.iter_mut().for_each(|level| level.apic.expire(now));
            clock::set_alarm(self.index, self.next_deadline());
        }
    }

    /// Reads if `written` is `None`. Other registers read as zero and ignore writes.
    pub(super) fn access_virtual_apic(&mut self, register: u8, written: Option<u64>) -> u64 {
        let apic = &mut self.levels[self.current.index()].apic;
        match (register, written) {
            (ID, None) => return apic_ids()[self.index].into(),
            (TIMER_LVT, None) => return apic.timer.into(),
            (DIVIDE, None) => return apic.divide.into(),
            (INITIAL_COUNT, None) => return apic.initial_count.into(),
            (CURRENT_COUNT, None) => {
                return apic.deadline.unwrap_or(0).saturating_sub(clock::now()) / apic.nanoseconds_per_tick();
            }
            (EOI, Some(_)) => apic.in_service = false,
            (ICR, Some(command)) => self.send_ipi(command),
            (TIMER_LVT, Some(value)) => apic.timer = value as u32,
            (DIVIDE, Some(value)) => apic.divide = value as u32,
            (INITIAL_COUNT, Some(value)) => {
                apic.initial_count = value as u32;
                apic.deadline = (apic.initial_count != 0).then(|| clock::now() + apic.period());
                clock::set_alarm(self.index, self.next_deadline());
            }
            _ => {}
        }
        0
    }

    /// The vCPUs that an x2APIC command of this one goes to.
    pub(super) fn targets(&self, command: u64) -> impl Iterator<Item = usize> {
        let destination = (command >> 32) as u32;
        (0..peers::count()).filter(move |index| match shorthand(command) {
            0 if destination == BROADCAST => true,
            0 if command & LOGICAL != 0 => is_in_cluster(apic_ids()[*index], destination),
            0 => destination == apic_ids()[*index],
            1 => *index == self.index,
            2 => true,
            _ => *index != self.index,
        })
    }

    /// Sends an x2APIC command to the current level of other vCPUs.
    pub(super) fn send_ipi(&self, command: u64) {
        for index in self.targets(command) {
            peers::post(index, self.current, |letter| match mode(command) {
                FIXED | LOWEST_PRIORITY => add_vector(&mut letter.vectors, command as u8),
                NMI => letter.nmi |= self.is_device_plane(),
                INIT => letter.init = true,
                SIPI => letter.sipi = true,
                _ => {}
            });
        }
    }

    /// Puts the next vector in the doorbell page. Returns whether the guest is to get a #HV for it.
    pub(super) fn ring_doorbell(&mut self) -> bool {
        let apic = &mut self.level().apic;
        let (Some(page), Some(vector)) = (apic.doorbell, apic.take_highest()) else { return false };
        apic.in_service = true;
        let Some(old) = self.read_shared::<Doorbell>(page.start()) else {
            self.fail(format_args!("the #HV doorbell page at {page} is not shared memory"));
        };
        let new = (old - Doorbell::VECTOR) | Doorbell(vector) | Doorbell::NO_FURTHER_SIGNAL;
        self.write_shared(page.start(), new.as_bytes());
        !old.contains(Doorbell::NO_FURTHER_SIGNAL)
    }

    pub(super) fn doorbell_event(&mut self, request: &mut Request) -> Result<(), Refusal> {
        let page = Frame::starting_at(Gpa(request.info2))
            .filter(|page| self.read_shared::<u8>(page.start()).is_some());
        let restricted = self.is_restricted();
        let doorbell = &mut self.level().apic.doorbell;
        match DoorbellRequest(request.info1) {
            _ if !restricted => return Err(INVALID_INPUT),
            DoorbellRequest::GET_PREFERRED => {
                request.set(Field::ExitInfo2, u64::MAX);
                return Ok(());
            }
            DoorbellRequest::SET => *doorbell = Some(page.ok_or(INVALID_INPUT)?),
            DoorbellRequest::CLEAR => *doorbell = None,
            DoorbellRequest::QUERY => {}
            _ => return Err(INVALID_INPUT),
        }
        request.set(Field::ExitInfo2, doorbell.map_or(0, |page| page.start().0));
        Ok(())
    }

    pub(super) fn timer_event(&mut self, request: &mut Request) -> Result<(), Refusal> {
        let (set, chosen) = (request.info1 == 0, TimerRegisters(request.info2));
        let allowed =
            TimerRegisters::all() - if set { TimerRegisters::CURRENT_COUNT } else { TimerRegisters::empty() };
        if !self.is_restricted() || request.info1 > 1 || !allowed.contains(chosen) {
            return Err(INVALID_INPUT);
        }
        for (flag, field, register) in [
            (TimerRegisters::LVT, Field::Rax, TIMER_LVT),
            (TimerRegisters::DIVIDE, Field::Rbx, DIVIDE),
            (TimerRegisters::INITIAL_COUNT, Field::Rcx, INITIAL_COUNT),
            (TimerRegisters::CURRENT_COUNT, Field::Rdx, CURRENT_COUNT),
        ] {
            if chosen.contains(flag) && set {
                self.access_virtual_apic(register, Some(request.get(field)?));
            } else if chosen.contains(flag) {
                request.set(field, self.access_virtual_apic(register, None));
            }
        }
        Ok(())
    }
}
