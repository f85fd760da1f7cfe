//! The transitions that the host takes part in, above all those of a page that leaves the VM for a `keyed` guest.

use super::{Memory, Owner, Record, Span, State};
use crate::error::{PageError, require};
use snp_abi::ghcb::PageOperation;
use snp_abi::{PageSize, Vmpl};

/// The work that a page's requests to the host count for.
const HOST_WORK: u64 = 32;

impl Memory<'_> {
    /// Rule 1: invalidates a page of L1's, so that no backing page stays valid at its address, and only then
    /// lets the host have it.
    pub fn lend(&mut self, span: Span) -> Result<(), PageError> {
        let record = match self.record(span)?.state() {
            State::L1Valid => Record::new(State::Lent),
            State::L1Invalid => Record::GUEST_GIVEN_INVALID.becomes(State::Lent),
            _ => return Err(PageError::Refused),
        };
        self.reserve(span)?;
        if !record.given_invalid() {
            self.revoke(span, Vmpl::Vmpl1)?;
            self.make_invalid(span)?;
        }
        self.set(span, record);
        self.flush();
        self.charge(HOST_WORK);
        // A host that refuses keeps the guest from launching, and the page comes back like any other.
        let _ = self.platform.change_page_state(span.frame, span.size, PageOperation::SHARED);
        Ok(())
    }

    /// Counts further pages that each took requests to the host.
    pub fn charge_host(&mut self, pages: u64) {
        self.charge(HOST_WORK.saturating_mul(pages));
    }

    /// Lets L1 take back a lent page that the host has again. Whatever backs it is then validated and zeroed.
    pub fn recall(&mut self, span: Span) -> Result<(), PageError> {
        let record = self.record(span)?;
        require(record.state() == State::Lent, PageError::Refused)?;
        self.reserve(span)?;
        self.charge(HOST_WORK);
        // One that L1 gave invalid goes back invalid, so the host need not supply it until someone validates it.
        if !record.given_invalid() {
            self.platform
                .change_page_state(span.frame, span.size, PageOperation::PRIVATE)
                .or(Err(PageError::Lost))?;
        }
        self.set(span, record.becomes(State::ReleasedInvalid));
        Ok(())
    }

    /// A page that L1 gave invalid may never have been private. Under nested run its guest cannot ask the host.
    pub(super) fn fetch_given(&mut self, span: Span, record: Record) {
        if record.given_invalid() && self.platform.nested_snp().is_some() {
            self.ask_for_private(span);
        }
    }

    /// For an L1 that is about to validate 2 MiB without knowing their state, and so may not have asked the host.
    pub fn fetch_unaccepted(&mut self, owner: Owner<'_>, span: Span) {
        let is_unaccepted = self.record(span).is_ok_and(|record| record.state() == State::L1Invalid);
        if owner.is_l1() && span.size == PageSize::Size2M && is_unaccepted {
            self.ask_for_private(span);
        }
    }

    /// PVALIDATE alone would have the host convert the page 4 KiB at a time. No rule depends on the answer.
    fn ask_for_private(&mut self, span: Span) {
        self.charge(HOST_WORK);
        let _ = self.platform.change_page_state(span.frame, span.size, PageOperation::PRIVATE);
    }
}
