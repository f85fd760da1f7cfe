//! The choice between nested run and dedicated vCPUs, and taking the CPUs for the second.

use crate::Error;
use crate::device::{self, Dedicate, Device};
use nested_guest_abi::dedicated::Dedication;
use rustix::io::Errno;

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
pub fn take_cpus(device: &Device, cpus: u8) -> Result<Dedication, Error> {
    let Dedicate { apic_ids, arena, vmpl, .. } = dedicate(device, cpus)?;
    Ok(Dedication { cpus: cpus.into(), l1_vmpl: vmpl.into(), apic_ids, arena })
}
