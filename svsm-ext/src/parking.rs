//! How any number of guests share the spare VMPLs: one is resident at each, and the rest are parked.
//!
//! A guest's vCPU has EFER.SVME set only inside a call that has entered the VMPL, or while L1 has acquired
//! it. So a VMPL with neither has every vCPU stopped, and parking never waits for one under the lock.

use crate::error::{PageError, require};
use crate::pages::Memory;
use crate::window::Window;
use alloc::vec::Vec;
use snp_abi::svsm::SvsmStatus;
use snp_abi::{Frame, Vmpl};

/// How often other guests are refused while the one whose turn it is makes no call.
const PATIENCE: u32 = 1024;

/// What RUN_VCPU returns when the guest's VMPL is retired.
pub const RETIRED: SvsmStatus = SvsmStatus::PROTOCOL_ERROR;

/// The numbers are those of the first page still to do.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Access {
    Granting(u64),
    Open,
    Revoking(u64),
}

/// The one guest whose pages may be open to a VMPL.
#[derive(Clone, Hash)]
struct Resident {
    context: Frame,
    window: Window,
    access: Access,
}

#[derive(Clone, Hash)]
pub struct SpareVmpl {
    vmpl: Vmpl,
    guests: u32,
    resident: Option<Resident>,
    /// The resident's vCPUs that may be running, or are being served.
    running: u32,
    /// One of them could not be stopped, and counts as running for ever.
    runaway: bool,
    /// The resident has an acquired vCPU.
    pinned: bool,
    /// Rule 7: no guest becomes resident here again.
    retired: bool,
    /// The guest that is moving in. Others wait for it, or two could evict each other for ever.
    turn: Option<Frame>,
    refusals: u32,
}

impl SpareVmpl {
    pub const fn new(vmpl: Vmpl) -> Self {
        Self {
            vmpl,
            guests: 0,
            resident: None,
            running: 0,
            runaway: false,
            pinned: false,
            retired: false,
            turn: None,
            refusals: 0,
        }
    }

    fn houses(&self, context: Frame) -> bool {
        self.resident.as_ref().is_some_and(|resident| resident.context == context)
    }

    /// Whether the guest's pages may be granted: it is resident, and no walk to close them has begun.
    pub fn is_open_to(&self, context: Frame) -> bool {
        let closing = |resident: &Resident| matches!(resident.access, Access::Revoking(1..));
        self.houses(context) && !self.resident.as_ref().is_some_and(closing)
    }

    pub fn retire(&mut self) {
        if !core::mem::replace(&mut self.retired, true) {
            log::warn!(
                "{} is retired until reboot: the host may be hiding a page that is open to it",
                self.vmpl
            );
        }
    }

    /// Makes the guest resident, step by step. On success it has one more running vCPU.
    pub fn enter(
        &mut self,
        memory: &mut Memory<'_>,
        context: Frame,
        window: &Window,
    ) -> Result<(), SvsmStatus> {
        require(self.houses(context) || !self.retired, RETIRED)?;
        if self.pinned {
            // Nobody queues, since an acquired vCPU may stay for ever.
            require(self.houses(context), SvsmStatus::BUSY)?;
            // An eviction may have been asked for just before the pin, but it cannot have begun.
            self.running = self.running.saturating_add(1);
            return Ok(());
        }
        if self.turn.is_some_and(|other| other != context) && self.refusals < PATIENCE {
            self.refusals = self.refusals.saturating_add(1);
            return Err(SvsmStatus::BUSY);
        }
        self.turn = Some(context);
        self.refusals = 0;
        let result = self.move_in(memory, context, window);
        if !matches!(result, Err(SvsmStatus::BUSY | SvsmStatus::INCOMPLETE)) {
            self.turn = None;
        }
        result.map(|()| self.running = self.running.saturating_add(1))
    }

    fn move_in(
        &mut self,
        memory: &mut Memory<'_>,
        context: Frame,
        window: &Window,
    ) -> Result<(), SvsmStatus> {
        let leaving = |resident: &Resident| matches!(resident.access, Access::Revoking(_));
        if !self.houses(context) || self.resident.as_ref().is_some_and(leaving) {
            self.evict(memory)?;
            require(!self.retired, RETIRED)?;
        }
        let vmpl = self.vmpl;
        let resident =
            self.resident.get_or_insert(Resident { context, window: *window, access: Access::Granting(0) });
        if let Access::Granting(cursor) = &mut resident.access {
            memory.walk(window, cursor, |memory, span| match memory.unpark(span, vmpl) {
                // The guest faults if it touches such a page, and parking it again retires the VMPL.
                Ok(()) | Err(PageError::Lost) => Ok(()),
                Err(error) => Err(error.into()),
            })?;
            resident.access = Access::Open;
        }
        Ok(())
    }

    /// Enters for the resident guest, once no other call is in progress for it.
    pub fn enter_alone(&mut self) -> Result<(), SvsmStatus> {
        require(!self.runaway, RETIRED)?;
        require(self.running == 0, SvsmStatus::BUSY).map(|()| self.running = 1)
    }

    /// Ends what [`Self::enter`] or [`Self::enter_alone`] began.
    pub fn leave(&mut self, stopped: bool) {
        if stopped {
            self.running = self.running.saturating_sub(1);
        } else {
            self.runaway = true;
            self.retire();
        }
    }

    /// Parks the resident guest, step by step.
    fn evict(&mut self, memory: &mut Memory<'_>) -> Result<(), SvsmStatus> {
        require(!self.runaway, RETIRED)?;
        let Some(resident) = &mut self.resident else { return Ok(()) };
        let mut cursor = if let Access::Revoking(cursor) = resident.access { cursor } else { 0 };
        resident.access = Access::Revoking(cursor);
        require(self.running == 0 && !self.pinned, SvsmStatus::BUSY)?;

        let vmpl = self.vmpl;
        let mut closed = true;
        let result = memory.walk(&resident.window, &mut cursor, |memory, span| {
            closed &= memory.park(span, vmpl).is_ok();
            Ok(())
        });
        resident.access = Access::Revoking(cursor);
        if !closed {
            self.retire();
        }
        result.map(|()| self.resident = None)
    }

    /// Parks a guest for good, step by step.
    pub fn expel(&mut self, memory: &mut Memory<'_>, context: Frame) -> Result<(), SvsmStatus> {
        self.turn.take_if(|turn| *turn == context);
        if self.houses(context) { self.evict(memory) } else { Ok(()) }
    }
}

#[derive(Clone, Hash)]
pub struct SpareVmpls {
    vmpls: Vec<SpareVmpl>,
    /// The number of contexts, with a VMPL or not.
    guests: u32,
}

impl SpareVmpls {
    pub const fn new(vmpls: Vec<SpareVmpl>) -> Self {
        Self { vmpls, guests: 0 }
    }

    #[cfg(feature = "snapshot")]
    pub fn without_refusals(mut self) -> Self {
        self.vmpls.iter_mut().for_each(|spare| spare.refusals = 0);
        self
    }

    pub const fn guests(&self) -> u32 {
        self.guests
    }

    pub fn get(&mut self, vmpl: Option<Vmpl>) -> Option<&mut SpareVmpl> {
        self.vmpls.iter_mut().find(|spare| Some(spare.vmpl) == vmpl)
    }

    pub const fn add_guest(&mut self) {
        self.guests = self.guests.saturating_add(1);
    }

    /// Picks a VMPL for a guest's whole life: the one wished for, else of those that are not pinned, the one with
    /// the fewest guests.
    pub fn assign(&mut self, wish: u64) -> Option<Vmpl> {
        let spare = self
            .vmpls
            .iter_mut()
            .filter(|spare| !spare.retired)
            .min_by_key(|spare| (spare.vmpl as u64 != wish, spare.pinned, spare.guests))?;
        spare.guests = spare.guests.saturating_add(1);
        Some(spare.vmpl)
    }

    pub fn remove_guest(&mut self, vmpl: Option<Vmpl>) {
        self.guests = self.guests.saturating_sub(1);
        if let Some(spare) = self.get(vmpl) {
            spare.guests = spare.guests.saturating_sub(1);
        }
    }

    /// Notes whether a guest has an acquired vCPU.
    pub fn pin(&mut self, context: Frame, pinned: bool) {
        self.vmpls.iter_mut().filter(|spare| spare.houses(context)).for_each(|spare| spare.pinned = pinned);
    }

    /// The guest's context is lost, and with it the account of its vCPUs.
    pub fn abandon(&mut self, context: Frame) {
        self.vmpls.iter_mut().filter(|spare| spare.houses(context)).for_each(SpareVmpl::retire);
    }
}
