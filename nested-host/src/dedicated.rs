//! For the VMM of a Linux guest on CPUs of its own.

use crate::{Error, Guest, device};
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};

/// The driver's `NSVSM_ARENA_OFFSET`.
const ARENA_OFFSET: u64 = 1 << 40;

/// What the VMM needs of a guest that has dedicated vCPUs.
#[derive(Debug)]
#[non_exhaustive]
pub struct Arena {
    /// It has the arena at `offset`.
    pub file: File,
    /// In bytes.
    pub offset: u64,
}

impl Guest {
    /// `None` unless the guest was launched with dedicated vCPUs.
    pub fn arena(&self) -> Result<Option<Arena>, Error> {
        self.is_dedicated.then(|| Ok(Arena { file: self.shared_memory()?, offset: ARENA_OFFSET })).transpose()
    }

    /// Starts the guest on its CPUs. The eventfd `doorbell` counts the times that it rings.
    pub fn start_dedicated(&self, doorbell: BorrowedFd<'_>) -> Result<(), Error> {
        let file = doorbell.as_raw_fd() as u64;
        self.device.call(device::DEDICATED_START, "start the guest on its CPUs", file).map(drop)
    }

    /// Interrupts its boot vCPU.
    pub fn ring(&self, vector: u8) -> Result<(), Error> {
        self.device.call(device::RING, "interrupt the guest", vector.into()).map(drop)
    }
}
