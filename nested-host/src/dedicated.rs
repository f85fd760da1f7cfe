//! A Linux guest on CPUs of its own, where the host has planes and no nested run.

use crate::device::{self, Dedicate, Device};
use crate::{Error, Guest};
use nested_guest_abi::dedicated::Dedication;
use rustix::io::Errno;
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};

/// The driver's `NSVSM_ARENA_OFFSET`.
const ARENA_OFFSET: u64 = 1 << 40;

/// How this host enters the vCPUs of a guest that has a board.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    /// L1 does, and serves every exit.
    NestedRun,
    /// The guest gets whole CPUs of L1's, and reaches its VMM through an arena.
    Dedicated,
}

impl Entry {
    /// Nested run if the host offers it, since that contains the guest's kernel too.
    pub fn of_host() -> Result<Self, Error> {
        let device = Device::open()?;
        match device.call(device::HOST_PROBE, "ask for the host's features", ()).map_err(Error::of_vmpl) {
            Err(Error::NoNestedRun) => dedicate(&device, 0).map(|_| Self::Dedicated),
            probed => probed.map(|()| Self::NestedRun),
        }
    }
}

/// What the VMM needs of a guest that has dedicated vCPUs.
#[derive(Debug)]
#[non_exhaustive]
pub struct Arena {
    /// It has the arena at `offset`.
    pub file: File,
    /// In bytes.
    pub offset: u64,
}

fn dedicate(device: &Device, cpus: u8) -> Result<Dedicate, Error> {
    let request = Dedicate { cpus: cpus.into(), ..Dedicate::default() };
    device.call(device::DEDICATE, "take CPUs for the guest", request).map_err(|error| match error.errno() {
        // A driver of an earlier version does not know the request.
        Some(Errno::OPNOTSUPP | Errno::NOTTY) => Error::NoNestedRun,
        Some(Errno::PROTONOSUPPORT) => Error::NoDedication,
        Some(Errno::PERM) => Error::MayNotDedicate,
        Some(Errno::NXIO) if cpus > 0 => dedicate(device, 0)
            .map_or_else(|error| error, |it| Error::TooFewCpus { wanted: cpus, spare: it.spare }),
        _ => error,
    })
}

/// Takes CPUs offline for the guest of `device`. Returns what its image is to be told.
pub(crate) fn take_cpus(device: &Device, cpus: u8) -> Result<Dedication, Error> {
    let Dedicate { apic_ids, arena, vmpl, .. } = dedicate(device, cpus)?;
    Ok(Dedication { cpus: cpus.into(), l1_vmpl: vmpl.into(), apic_ids, arena })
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
