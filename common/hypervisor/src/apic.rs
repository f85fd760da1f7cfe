//! A local APIC, which is always in x2APIC mode (APM chapter 16). Every interrupt is edge-triggered.

use core::mem::take;
use core::ops::RangeInclusive;
use core::time::Duration;
use snp_abi::Frame;

/// The MSR that places the APIC and sets its mode.
pub const MSR_BASE: u32 = 0x1b;
/// The bit of [`MSR_BASE`] that marks the first CPU.
pub const BOOT_CPU: u64 = 1 << 8;
/// The MSRs that are the APIC's registers.
pub const MSRS: RangeInclusive<u32> = 0x800..=0x8ff;

/// Read-only.
pub const ID: u32 = 0x802;
const VERSION: u32 = 0x803;
/// Holds back the vectors of its class and below.
pub const TASK_PRIORITY: u32 = 0x808;
const PROCESSOR_PRIORITY: u32 = 0x80a;
/// A write ends the highest interrupt in service.
pub const END_OF_INTERRUPT: u32 = 0x80b;
/// Reads as [`logical_id`].
pub const LOGICAL_ID: u32 = 0x80d;
/// Holds the software enable bit, which is the caller's to heed.
pub const SPURIOUS: u32 = 0x80f;
/// The first of eight, with a bit for each vector.
pub const IN_SERVICE: u32 = 0x810;
const TRIGGER_MODE: u32 = 0x818;
/// The first of eight words with a bit for each vector that waits.
pub const REQUESTED: u32 = 0x820;
const ERROR_STATUS: u32 = 0x828;
/// A write sends a [`Message`].
pub const COMMAND: u32 = 0x830;
/// The timer's vector and mode.
pub const LVT_TIMER: u32 = 0x832;
/// The last entry of the local vector table.
pub const LVT_ERROR: u32 = 0x837;
/// A write starts the timer, or with 0 stops it.
pub const INITIAL_COUNT: u32 = 0x838;
/// Read-only.
pub const CURRENT_COUNT: u32 = 0x839;
/// Divides the timer's bus, which runs at 1 GHz as in KVM.
pub const DIVIDE: u32 = 0x83e;
/// A write requests that vector.
pub const SELF_INTERRUPT: u32 = 0x83f;

/// The bit that silences an entry of the local vector table.
pub const MASKED: u32 = 1 << 16;
const PERIODIC: u32 = 1 << 17;
const FIRST_VECTOR: u8 = 16;

/// Delivery modes.
const FIXED: u32 = 0;
const LOWEST_PRIORITY: u32 = 1;
const NMI: u32 = 4;
const INIT: u32 = 5;
const STARTUP: u32 = 6;

/// An interrupt on its way to some APICs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    /// The low half of the command register, or of an I/O APIC's entry.
    pub command: u32,
    /// An APIC id, a logical id, or all ones for every APIC.
    pub destination: u32,
}

impl Message {
    /// An NMI for the APIC with id 0.
    pub const NMI_TO_FIRST: Self = Self { command: NMI << 8, destination: 0 };

    /// An ordinary interrupt for the APIC with id 0.
    pub fn fixed(vector: u8) -> Self {
        Self { command: vector.into(), destination: 0 }
    }

    /// What a write to [`COMMAND`] sends.
    pub fn from_command(value: u64) -> Self {
        Self { command: value as u32, destination: (value >> 32) as u32 }
    }

    fn mode(self) -> u32 {
        self.command >> 8 & 7
    }

    /// Whether it requests a vector.
    pub fn is_ordinary(self) -> bool {
        matches!(self.mode(), FIXED | LOWEST_PRIORITY)
    }

    /// Whether it is a non-maskable interrupt.
    pub fn is_nmi(self) -> bool {
        self.mode() == NMI
    }

    /// Whether only one of the APICs that it reaches takes it.
    pub fn is_for_one(self) -> bool {
        self.mode() == LOWEST_PRIORITY
    }

    /// Whether it is an INIT, or the end of one.
    pub fn is_init(self) -> bool {
        self.mode() == INIT
    }

    /// Whether its destination is a set of logical ids.
    pub fn is_logical(self) -> bool {
        self.command & 1 << 11 != 0 && self.shorthand() == 0 && self.destination != u32::MAX
    }

    /// 0 if the destination counts. Then self, all, and all others.
    pub fn shorthand(self) -> u32 {
        self.command >> 18 & 3
    }

    /// Whether it goes to the APIC `id`. A device is no `sender`.
    pub fn reaches(self, sender: Option<u8>, id: u8) -> bool {
        match self.shorthand() {
            1 => sender == Some(id),
            2 => true,
            3 => sender != Some(id),
            _ if self.destination == u32::MAX => true,
            _ if self.is_logical() => {
                self.destination >> 16 == logical_id(id) >> 16
                    && self.destination & logical_id(id) & 0xffff != 0
            }
            _ => self.destination == u32::from(id),
        }
    }
}

/// A cluster of 16 ids in the upper half, and a bit for this one in the lower.
pub fn logical_id(id: u8) -> u32 {
    u32::from(id >> 4) << 16 | 1 << (id & 15)
}

#[derive(Clone, Copy, Default)]
struct Vectors([u32; 8]);

impl Vectors {
    fn insert(&mut self, vector: u8) {
        self.0[usize::from(vector / 32)] |= 1 << (vector % 32);
    }

    fn remove(&mut self, vector: u8) {
        self.0[usize::from(vector / 32)] &= !(1 << (vector % 32));
    }

    fn highest(&self) -> Option<u8> {
        let word = self.0.iter().rposition(|&word| word != 0)?;
        Some(word as u8 * 32 + self.0[word].ilog2() as u8)
    }
}

/// Any number of messages that have come, in a fixed size.
#[derive(Clone, Copy, Default)]
pub struct Signals {
    vectors: Vectors,
    nmi: bool,
    /// An APIC only notes this and `startup`, since vCPUs get their state by AP Creation.
    pub init: bool,
    /// A SIPI.
    pub startup: bool,
}

impl Signals {
    /// What an APIC takes while software has it disabled.
    pub fn without_vectors(self) -> Self {
        Self { vectors: Vectors::default(), ..self }
    }

    /// Ignores the modes that no guest here has use for.
    pub fn add(&mut self, message: Message) {
        match message.mode() {
            FIXED | LOWEST_PRIORITY => self.vectors.insert(message.command as u8),
            NMI => self.nmi = true,
            INIT => self.init = true,
            STARTUP => self.startup = true,
            _ => {}
        }
    }
}

/// It keeps no time: `now` is always on one clock of the caller's.
#[derive(Default)]
pub struct LocalApic {
    id: u8,
    pending: Signals,
    in_service: Vectors,
    in_nmi: bool,
    task_priority: u8,
    spurious: u32,
    /// From the timer's entry to the error's.
    lvt: [u32; 6],
    divide: u32,
    initial_count: u32,
    deadline: Option<Duration>,
    /// The page through which a plane with Restricted Injection gets its vectors.
    pub doorbell: Option<Frame>,
}

impl LocalApic {
    /// As after a reset.
    pub fn new(id: u8) -> Self {
        Self { id, spurious: 0xff, lvt: [MASKED; _], ..Self::default() }
    }

    /// `None` is a #GP.
    pub fn read(&self, msr: u32, now: Duration) -> Option<u64> {
        Some(u64::from(match msr {
            ID => self.id.into(),
            VERSION => (self.lvt.len() as u32 - 1) << 16 | 0x14,
            TASK_PRIORITY => self.task_priority.into(),
            PROCESSOR_PRIORITY => self.priority().into(),
            LOGICAL_ID => logical_id(self.id),
            SPURIOUS => self.spurious,
            IN_SERVICE..TRIGGER_MODE => self.in_service.0[(msr - IN_SERVICE) as usize],
            TRIGGER_MODE..REQUESTED | ERROR_STATUS | COMMAND => 0,
            REQUESTED..ERROR_STATUS => self.pending.vectors.0[(msr - REQUESTED) as usize],
            LVT_TIMER..=LVT_ERROR => self.lvt[(msr - LVT_TIMER) as usize],
            INITIAL_COUNT => self.initial_count,
            CURRENT_COUNT => {
                let left = self.deadline.unwrap_or_default().saturating_sub(now);
                return Some(left.as_nanos() as u64 / self.nanoseconds_per_count());
            }
            DIVIDE => self.divide,
            _ => return None,
        }))
    }

    /// `None` is a #GP. The command register is the caller's to handle.
    pub fn write(&mut self, msr: u32, value: u32, now: Duration) -> Option<()> {
        match msr {
            TASK_PRIORITY => self.task_priority = value as u8,
            END_OF_INTERRUPT => self.end_interrupt(),
            SPURIOUS => self.spurious = value & 0x1ff,
            ERROR_STATUS => {}
            LVT_TIMER..=LVT_ERROR => self.lvt[(msr - LVT_TIMER) as usize] = value,
            INITIAL_COUNT => {
                self.initial_count = value;
                self.deadline = (value != 0).then(|| now + self.period());
            }
            DIVIDE => self.divide = value,
            SELF_INTERRUPT => self.receive(Message::fixed(value as u8)),
            _ => return None,
        }
        Some(())
    }

    fn nanoseconds_per_count(&self) -> u64 {
        1 << (((self.divide >> 1 & 4 | self.divide & 3) + 1) % 8)
    }

    fn period(&self) -> Duration {
        Duration::from_nanos(u64::from(self.initial_count) * self.nanoseconds_per_count())
    }

    /// When the timer is due, if it runs.
    pub fn deadline(&self) -> Option<Duration> {
        self.deadline
    }

    /// Fires the timer if it is due. `repeat` turns a periodic timer's deadline and period into its next deadline.
    pub fn expire(&mut self, now: Duration, repeat: impl FnOnce(Duration, Duration) -> Duration) {
        let Some(deadline) = self.deadline.filter(|&deadline| deadline <= now) else { return };
        let entry = self.lvt[0];
        self.deadline = (entry & PERIODIC != 0).then(|| repeat(deadline, self.period()));
        if entry & MASKED == 0 {
            self.receive(Message::fixed(entry as u8));
        }
    }

    /// [`Self::expire`] for a timer that does not drift, and cannot keep the caller busy. Returns the next deadline.
    pub fn advance(&mut self, now: Duration) -> Option<Duration> {
        const SHORTEST_PERIOD: Duration = Duration::from_micros(500);
        self.expire(now, |deadline, period| (deadline + period).max(now + SHORTEST_PERIOD));
        self.deadline
    }

    /// Drops a request for one of the first 16 vectors.
    pub fn receive(&mut self, message: Message) {
        if !message.is_ordinary() || message.command as u8 >= FIRST_VECTOR {
            self.pending.add(message);
        }
    }

    /// Takes over the vectors and the NMI of messages that have waited elsewhere.
    pub fn accept(&mut self, signals: &Signals) {
        self.pending.vectors.0.iter_mut().zip(signals.vectors.0).for_each(|(word, more)| *word |= more);
        self.pending.nmi |= signals.nmi;
    }

    /// Whether an INIT, and whether a start-up message, has come since the last call.
    pub fn take_startup(&mut self) -> (bool, bool) {
        (take(&mut self.pending.init), take(&mut self.pending.startup))
    }

    fn priority(&self) -> u8 {
        self.task_priority.max(self.in_service.highest().unwrap_or(0) & 0xf0)
    }

    /// The highest requested vector, if its class is above the processor's priority.
    pub fn deliverable(&self) -> Option<u8> {
        self.pending.vectors.highest().filter(|vector| vector >> 4 > self.priority() >> 4)
    }

    /// Takes the vector to offer for one run, so that a second request during the run is not lost in it.
    pub fn offer(&mut self) -> Option<u8> {
        self.deliverable().inspect(|&vector| self.pending.vectors.remove(vector))
    }

    /// After that run, the vector is in service or is requested again.
    pub fn settle(&mut self, offered: u8, delivered: bool) {
        if delivered { self.in_service.insert(offered) } else { self.pending.vectors.insert(offered) }
    }

    /// Whether a vector can go to the doorbell. Interrupts do not nest there.
    pub fn can_ring(&self) -> bool {
        self.doorbell.is_some()
            && self.pending.vectors.highest().is_some()
            && self.in_service.highest().is_none()
    }

    pub(crate) fn take_for_doorbell(&mut self) -> Option<(Frame, u8)> {
        let vector = self.pending.vectors.highest().filter(|_| self.can_ring())?;
        self.pending.vectors.remove(vector);
        self.in_service.insert(vector);
        self.doorbell.zip(Some(vector))
    }

    /// Ends the highest interrupt in service.
    pub fn end_interrupt(&mut self) {
        self.in_service.highest().into_iter().for_each(|vector| self.in_service.remove(vector));
    }

    /// Whether nothing waits for the end of an interrupt.
    pub fn is_idle(&self) -> bool {
        self.pending.vectors.highest().or(self.in_service.highest()).is_none()
    }

    /// Whether one interrupt is in service, and nothing waits for its end.
    pub fn serves_lone_interrupt(&self) -> bool {
        let in_service: u32 = self.in_service.0.iter().map(|word| word.count_ones()).sum();
        in_service == 1 && self.pending.vectors.highest().is_none()
    }

    /// Whether an NMI is requested, and the last is complete.
    pub fn has_nmi(&self) -> bool {
        self.pending.nmi && !self.in_nmi
    }

    /// [`Self::has_nmi`], for a caller that then injects it.
    pub fn take_nmi(&mut self) -> bool {
        let taken = self.has_nmi();
        self.pending.nmi &= !taken;
        self.in_nmi |= taken;
        taken
    }

    /// The guest says when an NMI is complete, since a hypervisor cannot see its IRET.
    pub fn end_nmi(&mut self) {
        self.in_nmi = false;
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use super::*;
    use std::vec::Vec;

    const fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    #[test]
    fn a_vector_waits_for_the_end_of_one_of_its_class_or_above() {
        let mut apic = LocalApic::new(0);
        [0x31, 0x32, 0x05].into_iter().for_each(|vector| apic.receive(Message::fixed(vector)));
        assert_eq!(apic.offer(), Some(0x32));
        apic.settle(0x32, true);
        assert_eq!(apic.deliverable(), None);
        apic.write(END_OF_INTERRUPT, 0, ms(0));
        assert_eq!(apic.offer(), Some(0x31));
        assert!(apic.is_idle());
    }

    #[test]
    fn a_request_during_the_run_that_delivers_its_vector_is_kept() {
        let mut apic = LocalApic::new(0);
        apic.receive(Message::fixed(0x40));
        let offered = apic.offer().unwrap();
        apic.receive(Message::fixed(0x40));
        apic.settle(offered, true);
        apic.write(END_OF_INTERRUPT, 0, ms(0));
        assert_eq!(apic.deliverable(), Some(0x40));
    }

    #[test]
    fn the_timer_counts_down_at_the_divided_rate_and_repeats() {
        let mut apic = LocalApic::new(0);
        for (msr, value) in [(DIVIDE, 3), (LVT_TIMER, PERIODIC | 0xec), (INITIAL_COUNT, 250_000)] {
            apic.write(msr, value, ms(0)).unwrap();
        }
        assert_eq!(apic.read(CURRENT_COUNT, ms(1)), Some(187_500));
        assert_eq!((apic.advance(ms(3)), apic.deliverable()), (Some(ms(4)), None));
        assert_eq!((apic.advance(ms(5)), apic.deliverable()), (Some(ms(8)), Some(0xec)));
    }

    #[test]
    fn a_doorbell_takes_one_vector_at_a_time_whatever_its_class() {
        let page = snp_abi::Gpa(0x1000).frame();
        let mut apic = LocalApic::new(0);
        apic.receive(Message::fixed(0x30));
        assert_eq!(apic.take_for_doorbell(), None);
        apic.doorbell = Some(page);
        assert_eq!(apic.take_for_doorbell(), Some((page, 0x30)));
        apic.receive(Message::fixed(0xf0));
        assert!(!apic.can_ring());
        apic.end_interrupt();
        assert_eq!(apic.take_for_doorbell(), Some((page, 0xf0)));
    }

    #[test]
    fn each_way_of_addressing_reaches_its_cpus() {
        let reached = |command, destination| -> Vec<u8> {
            (0..18).filter(|&id| Message { command, destination }.reaches(Some(1), id)).collect()
        };
        assert_eq!(reached(0, 17), [17]);
        assert_eq!(reached(1 << 11, 0b101), [0, 2]);
        assert_eq!(reached(1 << 11, 1 << 16 | 2), [17]);
        assert_eq!(reached(1 << 18, 0), [1]);
        assert_eq!(reached(3 << 18, 0).len(), 17);
    }
}
