//! The faults that the launch has asked of this host. It commits them by itself, with a real host's powers.

use super::Vcpu;
use crate::hw::launcher::{acts, boot_info};
use crate::memory::Memory;
use crate::throttle;
use core::cell::{Cell, RefCell};
use core::fmt;
use core::sync::atomic::Ordering::Relaxed;
use emulator::abi::faults::Fault;
use fastrand::Rng;
use hypervisor::ghcb::Setback;
use snp_abi::ghcb::{ExitCode, HypervisorFeatures};
use snp_abi::{Frame, Gpa, PageSize, Vmpl};

/// How many pages the host looks at to find a validated one, before it lets the occasion pass.
const TRIES: usize = 4096;

/// One vCPU's. Each fault has a sequence of its own, which no other fault and no other vCPU disturbs.
pub struct Dice {
    sequences: [RefCell<Rng>; Fault::ALL.len()],
    /// The last page state change was interrupted, so the next must get on.
    owes_progress: Cell<bool>,
}

impl Dice {
    pub fn new(vcpu: usize) -> Self {
        let seed = |fault| boot_info().faults.seed ^ (fault as u64) << 56 ^ (vcpu as u64) << 48;
        let sequences = Fault::ALL.map(|fault| RefCell::new(Rng::with_seed(seed(fault))));
        Self { sequences, owes_progress: Cell::new(false) }
    }

    /// If the host takes this occasion, a sequence for its further choices.
    fn roll(&self, fault: Fault) -> Option<Rng> {
        let odds = boot_info().faults.odds(fault);
        let mut sequence = self.sequences[fault as usize].borrow_mut();
        (odds != 0 && sequence.u32(..odds) == 0).then(|| sequence.fork())
    }
}

/// Any of the outer guest's validated pages, but for VMSAs, which may be running.
fn victim(memory: &Memory, choices: &mut Rng) -> Option<Frame> {
    let slots = &boot_info().slots;
    let bytes: u64 = slots.iter().map(|slot| slot.host.bytes).sum();
    (0..TRIES).find_map(|_| {
        let mut rest = choices.u64(..bytes);
        let frame = slots.iter().find_map(|slot| {
            let here = (rest < slot.host.bytes).then(|| Gpa(slot.guest.0 + rest).frame());
            rest = rest.saturating_sub(slot.host.bytes);
            here
        })?;
        let entry = memory.rmp().entry(memory.backing(frame)?)?;
        (entry.frame == frame && entry.validated && !entry.vmsa).then_some(frame)
    })
}

impl Vcpu {
    fn commit(&self, fault: Fault, act: fmt::Arguments<'_>) {
        acts()[fault as usize].fetch_add(1, Relaxed);
        trace!("vcpu {} {}: fault {}: {act}", self.index, self.vmpl, fault.name());
    }

    /// Only the exits of requests are occasions, since the others come by the clock. A write to the GHCB MSR is
    /// among them: it lies between a guest's announcing a call to its SVSM and making it.
    pub(super) fn meddle_after(&mut self, exit: ExitCode) {
        if self.nested.is_some() || !matches!(exit, ExitCode::VMMCALL | ExitCode::MSR) {
            return;
        }
        let is_upper_running = self.current != Vmpl::Vmpl0 && self.loaded.is_some();
        if is_upper_running && self.dice.roll(Fault::SpuriousEntries).is_some() {
            self.commit(Fault::SpuriousEntries, format_args!("enters VMPL0"));
            self.preempt();
        }
        if exit == ExitCode::VMMCALL {
            self.swap_pages();
            self.replace_page();
        }
    }

    fn swap_pages(&self) -> Option<()> {
        let mut choices = self.dice.roll(Fault::SwappedPages)?;
        let mut memory = self.guest.memory.write();
        let first = victim(&memory, &mut choices)?;
        let second = victim(&memory, &mut choices).filter(|second| *second != first)?;
        self.commit(Fault::SwappedPages, format_args!("swaps {first} and {second}"));
        memory.exchange(first, second)
    }

    fn replace_page(&self) -> Option<()> {
        let mut choices = self.dice.roll(Fault::ReplacedPages)?;
        let mut memory = self.guest.memory.write();
        let frame = victim(&memory, &mut choices)?;
        self.commit(Fault::ReplacedPages, format_args!("replaces {frame}"));
        [false, true]
            .into_iter()
            .try_for_each(|private| memory.convert(frame, PageSize::Size4K, private).ok())
    }

    pub(super) fn is_busy(&self) -> bool {
        let is_busy = self.dice.roll(Fault::Busy).is_some() || !throttle::admit();
        if is_busy {
            self.commit(Fault::Busy, format_args!("the host is busy"));
        }
        is_busy
    }

    pub(super) fn choose_setback(&self, frame: Frame, is_in_list: bool) -> Option<Setback> {
        if is_in_list && !self.dice.owes_progress.take() && self.dice.roll(Fault::PartialPageStates).is_some()
        {
            self.commit(Fault::PartialPageStates, format_args!("returns before {frame}"));
            self.dice.owes_progress.set(true);
            return Some(Setback::Interrupted);
        }
        self.dice.roll(Fault::RefusedPageStates)?;
        self.commit(Fault::RefusedPageStates, format_args!("refuses {frame}"));
        Some(Setback::Refused)
    }

    /// The act itself is [`Memory::convert`]'s.
    pub(super) fn note_small_pages(&self, first: Frame) {
        if boot_info().faults.odds(Fault::SmallPages) != 0 {
            self.commit(Fault::SmallPages, format_args!("makes 512 entries for {first}"));
        }
    }

    /// Those of `features` that the host lacks.
    pub(super) fn withhold(&self, features: HypervisorFeatures) -> HypervisorFeatures {
        let missing = features & HypervisorFeatures(boot_info().withheld_features);
        if !missing.is_empty() {
            self.commit(Fault::MissingFeature, format_args!("lacks the features {:#x}", missing.0));
        }
        missing
    }
}
