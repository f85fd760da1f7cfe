//! What the SVSM knows about one 4 KiB page.

use snp_abi::passthrough::PageAccess;
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

/// See docs/internals/page-ownership.md. Which guest a page belongs to follows from the guests' windows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum State {
    /// Not RAM, or the SVSM's own.
    Absent,
    /// The hardware disagreed with the record. The address is never used again.
    Poisoned,
    L1Invalid,
    L1Valid,
    L1Vmsa,
    /// Holds a guest's context.
    Context,
    /// Lent to the SVSM, for records.
    Deposited,
    /// In a window, with L1's bytes, and not launched.
    Held,
    GuestInvalid,
    /// Open to the guest's VMPL while the guest is resident, and to no other.
    GuestValid,
    /// Marked as a VMSA, and readable by the guest, while the guest is resident.
    GuestVmsa,
    /// Invalid, and L1 has had the host make it shared.
    GuestShared,
    /// Of a decommissioned guest, and not yet zeroed.
    ReleasedValid,
    ReleasedInvalid,
    /// Holds a `keyed` guest's context.
    KeyedContext,
    /// Invalid, and with the host for a `keyed` guest.
    Lent,
}

/// A [`State`], and for a page of a window its [`PageAccess`] and whether L1 gave it up invalid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Record(u8);

const _: () = assert!(State::Lent as u8 <= Record::STATE);

impl Record {
    const STATE: u8 = 0x0f;
    const ACCESS: u8 = 0x70;
    const GIVEN_INVALID: u8 = 0x80;

    pub const POISONED: Self = Self::new(State::Poisoned);
    pub const GUEST_GIVEN_INVALID: Self = Self(State::GuestInvalid as u8 | Self::GIVEN_INVALID);

    pub const fn new(state: State) -> Self {
        Self(state as u8)
    }

    pub fn state(self) -> State {
        State::try_read_from_bytes(&[self.0 & Self::STATE]).unwrap_or(State::Poisoned)
    }

    pub const fn given_invalid(self) -> bool {
        self.0 & Self::GIVEN_INVALID != 0
    }

    pub fn access(self) -> PageAccess {
        PageAccess::new(((self.0 & Self::ACCESS) >> 4).into()).unwrap_or(PageAccess::Data)
    }

    pub const fn with_access(self, access: PageAccess) -> Self {
        Self(self.0 & !Self::ACCESS | (access as u8) << 4)
    }

    /// The same page in another state, with the same owner.
    pub const fn becomes(self, state: State) -> Self {
        Self(self.0 & !Self::STATE | state as u8)
    }
}
