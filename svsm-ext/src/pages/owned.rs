//! The transitions of a page that keeps its owner: validation, and its life as a VMSA.

use super::{Memory, Owner, Record, Span, State};
use crate::error::{PageError, require};
use snp_abi::passthrough::PageAccess;
use snp_abi::rmp::Adjustment;
use snp_abi::{Frame, Permissions, Vmpl};

/// A page that no guest VMPL can reach any more, on its way to becoming a VMSA.
#[must_use]
pub struct Seized(Span, Record);

impl Memory<'_> {
    /// Grants L1 a page that the hardware launch validated.
    pub fn adopt(&mut self, owner: Owner<'_>, frame: Frame) -> Result<(), PageError> {
        let span = Span::small(frame);
        let record = self.begin(owner, span, owner.invalid())?;
        self.open_to(owner, span, record)
    }

    /// Grants a valid page to its owner, with the access that its record has.
    fn open_to(&mut self, owner: Owner<'_>, span: Span, record: Record) -> Result<(), PageError> {
        self.grant_access(span, owner.vmpl, record.access())?;
        self.set(span, record.becomes(owner.valid()));
        Ok(())
    }

    /// Checks that the page is `owner`'s and in `state`, and makes room for its next record.
    pub(super) fn begin(&mut self, owner: Owner<'_>, span: Span, state: State) -> Result<Record, PageError> {
        let record = self.record_for(owner, span)?;
        require(record.state() == state, PageError::Refused)?;
        // A guest may not take an open page from under L1, or have code written as a VMSA.
        require(matches!(record.access(), PageAccess::Full | PageAccess::Data), PageError::Refused)?;
        self.reserve(span).map(|()| record)
    }

    pub fn validate(&mut self, owner: Owner<'_>, span: Span) -> Result<(), PageError> {
        require(self.record_for(owner, span)?.state() != owner.valid(), PageError::Unchanged)?;
        let record = self.begin(owner, span, owner.invalid())?;
        self.fetch_given(span, record);
        self.make_valid(span)?;
        self.open_to(owner, span, record)
    }

    pub fn invalidate(&mut self, owner: Owner<'_>, span: Span) -> Result<(), PageError> {
        require(self.record_for(owner, span)?.state() != owner.invalid(), PageError::Unchanged)?;
        let record = self.begin(owner, span, owner.valid())?;
        self.revoke(span, Vmpl::Vmpl1)?;
        if !owner.is_l1() {
            self.scrub(span)?;
        }
        self.make_invalid(span)?;
        self.set(span, record.becomes(owner.invalid()));
        Ok(())
    }

    /// Takes every VMPL's access to a valid page of `owner`, so that its contents can be checked.
    pub fn seize(&mut self, owner: Owner<'_>, frame: Frame) -> Result<Seized, PageError> {
        let span = Span::small(frame);
        let record = self.begin(owner, span, owner.valid())?;
        self.revoke(span, Vmpl::Vmpl1)?;
        self.flush();
        Ok(Seized(span, record))
    }

    /// Gives a seized page back as it is.
    pub fn restore(&mut self, owner: Owner<'_>, Seized(span, record): Seized) -> Result<(), PageError> {
        self.open_to(owner, span, record)
    }

    /// From here on the host can run the page, if its EFER.SVME is set.
    pub fn make_vmsa(&mut self, owner: Owner<'_>, Seized(span, record): Seized) -> Result<(), PageError> {
        self.mark_vmsa(span, owner.vmpl)?;
        self.set(span, record.becomes(owner.vmsa()));
        Ok(())
    }

    /// The owner may read its VMSA: OVMF and Linux take the arguments of AP Creation from it.
    pub(super) fn mark_vmsa(&mut self, span: Span, target: Vmpl) -> Result<(), PageError> {
        self.flush();
        self.adjust(span, Adjustment { target, permissions: Permissions::READ, vmsa: true })
    }

    /// Succeeds if [`Self::unmake_vmsa`] may follow.
    pub fn check_vmsa(&self, owner: Owner<'_>, frame: Frame) -> Result<(), PageError> {
        require(self.record_for(owner, Span::small(frame))?.state() == owner.vmsa(), PageError::Refused)
    }

    /// Turns the VMSA of a stopped vCPU back into its owner's memory.
    pub fn unmake_vmsa(&mut self, owner: Owner<'_>, frame: Frame) -> Result<(), PageError> {
        let span = Span::small(frame);
        let record = self.begin(owner, span, owner.vmsa())?;
        // The one RMPADJUST that grants the page also clears its VMSA flag.
        self.open_to(owner, span, record)
    }
}
