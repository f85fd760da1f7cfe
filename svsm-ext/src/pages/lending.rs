//! The transitions of a page that L1 lends: to a guest, for a guest's context, or to the SVSM.

use super::{Memory, Owner, Record, Span, State};
use crate::error::{PageError, require};
use snp_abi::keyed::GuestKind;
use snp_abi::passthrough::PageAccess;
use snp_abi::{Frame, Vmpl};

/// What measuring a page counts for, so that 2 MiB fill a step.
const HASHING_WORK: u64 = 4;

/// Pages of a window that are valid, closed to every guest VMPL, and not yet launched.
#[must_use]
pub struct Unlaunched(Span, Record);

impl Memory<'_> {
    /// Takes a valid page from L1.
    fn take_from_l1(&mut self, span: Span, state: State) -> Result<(), PageError> {
        require(self.record(span)?.state() == State::L1Valid, PageError::Refused)?;
        self.reserve(span)?;
        self.revoke(span, Vmpl::Vmpl1)?;
        self.set(span, Record::new(state));
        Ok(())
    }

    /// Takes a page for a window, valid or not.
    pub fn give(&mut self, span: Span) -> Result<(), PageError> {
        if self.record(span)?.state() != State::L1Invalid {
            return self.take_from_l1(span, State::Held);
        }
        self.reserve(span)?;
        self.set(span, Record::GUEST_GIVEN_INVALID);
        Ok(())
    }

    /// Takes a page for a context, and zeroes it.
    pub fn create_context(&mut self, frame: Frame, kind: GuestKind) -> Result<(), PageError> {
        let state = if kind == GuestKind::KEYED { State::KeyedContext } else { State::Context };
        self.take_from_l1(Span::small(frame), state)?;
        self.scrub(Span::small(frame))
    }

    pub fn release_context(&mut self, frame: Frame) -> Result<(), PageError> {
        self.reserve(Span::small(frame))?;
        self.set(Span::small(frame), Record::new(State::ReleasedValid));
        Ok(())
    }

    /// Readies pages for LAUNCH_UPDATE. Those that L1 gave up invalid become pages of zeros.
    pub fn prepare_launch(&mut self, guest: Owner<'_>, span: Span) -> Result<Unlaunched, PageError> {
        let record = self.record_for(guest, span)?;
        require(matches!(record.state(), State::Held | State::GuestInvalid), PageError::Refused)?;
        if record.state() == State::GuestInvalid {
            self.reserve(span)?;
            self.fetch_given(span, record);
            self.make_valid(span)?;
            self.set(span, record.becomes(State::Held));
        }
        self.charge(span.pages().saturating_mul(HASHING_WORK));
        self.reserve(span).map(|()| Unlaunched(span, record))
    }

    pub fn launch(&mut self, Unlaunched(span, record): Unlaunched) {
        self.set(span, record.becomes(State::GuestValid));
    }

    /// The page's EFER.SVME must be clear. It is marked as a VMSA only when the guest becomes resident.
    pub fn launch_vmsa(&mut self, Unlaunched(span, record): Unlaunched) {
        self.set(span, record.becomes(State::GuestVmsa));
    }

    /// Opens a page of its window to a guest that becomes resident. What the launch left out is
    /// invalidated, so that the guest finds it as it would on hardware.
    pub fn unpark(&mut self, span: Span, vmpl: Vmpl) -> Result<(), PageError> {
        let record = self.record(span)?;
        match record.state() {
            State::GuestValid => self.grant_access(span, vmpl, record.access()),
            State::GuestVmsa => self.mark_vmsa(span, vmpl),
            State::Held => {
                self.reserve(span)?;
                self.make_invalid(span)?;
                self.set(span, record.becomes(State::GuestInvalid));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Closes a page of its window to a stopped guest. After a failure, the page may still be open.
    pub fn park(&mut self, span: Span, vmpl: Vmpl) -> Result<(), PageError> {
        // A record that the host hides only for now must not let the page pass for parked later.
        match self.record(span).map_err(|_| self.poison(span))?.state() {
            State::GuestValid | State::GuestVmsa => self.revoke(span, vmpl),
            _ => Ok(()),
        }
    }

    /// Notes that an invalid page of a guest is about to become shared, or is private again. No instruction
    /// touches a shared page, since the host would take that as a request to convert it.
    pub fn set_shared(&mut self, guest: Owner<'_>, span: Span, shared: bool) -> Result<(), PageError> {
        let (from, to) = if shared {
            (State::GuestInvalid, State::GuestShared)
        } else {
            (State::GuestShared, State::GuestInvalid)
        };
        let record = self.begin(guest, span, from)?;
        self.set(span, record.becomes(to));
        Ok(())
    }

    /// Lets L1 take back a page of a guest that is parked for good.
    pub fn release(&mut self, span: Span) -> Result<(), PageError> {
        let record = self.record(span)?;
        let released = match record.state() {
            State::Held | State::GuestValid | State::GuestVmsa => State::ReleasedValid,
            State::GuestInvalid | State::GuestShared => State::ReleasedInvalid,
            _ => return Err(PageError::Refused),
        };
        self.reserve(span)?;
        if record.access() == PageAccess::Open {
            self.revoke(span, Vmpl::Vmpl1)?;
        }
        self.set(span, record.becomes(released));
        Ok(())
    }

    /// Rule 6: returns a released page to L1, zeroed, and valid or not as L1 gave it up.
    pub fn take_back(&mut self, l1: Owner<'_>, span: Span) -> Result<(), PageError> {
        let record = self.record(span)?;
        let valid = record.state() == State::ReleasedValid;
        require(valid || record.state() == State::ReleasedInvalid, PageError::Refused)?;
        self.reserve(span)?;
        match (valid, record.given_invalid()) {
            (true, _) => self.scrub(span)?,
            (false, false) => self.make_valid(span)?,
            (false, true) => {}
        }
        match (valid, record.given_invalid()) {
            (_, false) => self.grant(span, l1.vmpl)?,
            (true, true) => self.make_invalid(span)?,
            (false, true) => {}
        }
        self.set(span, Record::new(if record.given_invalid() { State::L1Invalid } else { State::L1Valid }));
        Ok(())
    }

    /// Takes valid pages of L1's for records. Needs no room, since a page can hold its own record.
    pub fn deposit(&mut self, span: Span) -> Result<(), PageError> {
        require(self.record(span)?.state() == State::L1Valid, PageError::Refused)?;
        self.revoke(span, Vmpl::Vmpl1)?;
        self.flush();
        span.frames().for_each(|frame| self.table.add_spare(frame));
        self.set(span, Record::new(State::Deposited));
        Ok(())
    }

    pub fn accepts_deposit(&self, span: Span) -> bool {
        self.table.accepts_spare(span.pages())
    }

    pub fn can_withdraw(&self) -> bool {
        self.table.has_spare()
    }

    /// Returns an unused deposited page to L1, zeroed. `None` if there is none to give.
    pub fn withdraw(&mut self, l1: Owner<'_>) -> Option<Frame> {
        let span = Span::small(self.table.take_spare()?);
        self.record(span).ok()?;
        if self.reserve(span).is_err() {
            self.table.add_spare(span.frame);
            return None;
        }
        self.scrub(span).and_then(|()| self.grant(span, l1.vmpl)).ok()?;
        self.set(span, Record::new(State::L1Valid));
        Some(span.frame)
    }
}
