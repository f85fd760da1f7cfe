//! Why a call fails, and how each protocol says so.

use crate::{Fault, Unavailable};
use snp_abi::firmware::Status;
use snp_abi::svsm::SvsmStatus;

/// Why a page could not be used or changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageError {
    /// The address is misaligned or is not RAM.
    Address,
    /// The page is someone else's, or is in another state. Nothing was done.
    Refused,
    /// The page is already in the state asked for.
    Unchanged,
    /// Nothing was done: ask again for each 4 KiB page.
    SizeMismatch,
    /// The host has swapped or hidden the page.
    Lost,
    /// There is no room to record the change. Nothing was done.
    NoMemory,
}

/// Why a firmware command did not succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandError {
    /// The command's own answer.
    Firmware(Status),
    /// The command has no answer yet.
    Svsm(SvsmStatus),
}

impl From<Fault> for PageError {
    fn from(Fault: Fault) -> Self {
        Self::Lost
    }
}

impl From<PageError> for SvsmStatus {
    fn from(error: PageError) -> Self {
        match error {
            PageError::Address | PageError::Refused | PageError::Lost => Self::INVALID_ADDRESS,
            PageError::Unchanged => Self::FAIL_UNCHANGED,
            PageError::SizeMismatch => Self::FAIL_SIZEMISMATCH,
            PageError::NoMemory => Self::NEEDS_ONE_PAGE,
        }
    }
}

impl From<PageError> for CommandError {
    fn from(error: PageError) -> Self {
        match error {
            PageError::Address => Status::INVALID_ADDRESS.into(),
            PageError::Refused | PageError::Unchanged => Status::INVALID_PAGE_STATE.into(),
            PageError::SizeMismatch => Status::INVALID_PAGE_SIZE.into(),
            PageError::Lost => Status::HWERROR_PLATFORM.into(),
            PageError::NoMemory => SvsmStatus::NEEDS_ONE_PAGE.into(),
        }
    }
}

impl From<Unavailable> for CommandError {
    fn from(Unavailable: Unavailable) -> Self {
        Status::HWERROR_PLATFORM.into()
    }
}

impl From<Status> for CommandError {
    fn from(status: Status) -> Self {
        Self::Firmware(status)
    }
}

impl From<SvsmStatus> for CommandError {
    fn from(status: SvsmStatus) -> Self {
        Self::Svsm(status)
    }
}

/// Fails with `error` unless `condition` holds.
pub fn require<E>(condition: bool, error: E) -> Result<(), E> {
    if condition { Ok(()) } else { Err(error) }
}
