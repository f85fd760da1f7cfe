//! The vCPUs of a cooperating guest. The driver chooses how to enter them, by what the host offers.

use crate::Error;
use crate::device::{self, Device, RunState};
use snp_abi::Gpa;
use snp_abi::nested::{RunExit, RunPage};
use snp_abi::nested_run::exit;
use zerocopy::FromBytes;

/// The driver's `NSVSM_RUN_CONTAINED`.
const CONTAINED: RunExit = RunExit(3);

/// Whether cooperating guests are entered through nested run, which keeps them from the host and from L1's devices.
pub fn guests_are_contained() -> Result<bool, Error> {
    match Device::open()?
        .call(device::CONTAIN_PROBE, "ask for the host's features", ())
        .map_err(Error::of_vmpl)
    {
        Err(Error::NoNestedRun) => Ok(false),
        probed => probed.map(|()| true),
    }
}

/// One of a guest's CPUs. Each can run on a thread of its own.
#[derive(Debug)]
pub struct Vcpu<'a> {
    device: &'a Device,
    vmsa: Gpa,
    page: Box<RunPage>,
}

/// Why a vCPU stopped running.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exit<'a> {
    /// Answer with [`Vcpu::reply`] before the next run.
    HostCall {
        /// One of `nested_guest_abi::HostCall`, or one that the guest and its VMM agree on.
        code: u64,
        /// The guest chose these bytes.
        data: &'a [u8],
    },
    /// Its time slice ended, or the SVSM served a call of its own.
    Preempted,
    /// It has not run for a moment, since a Linux guest has its VMPL or L1's other CPUs. That lasts until the Linux guest ends.
    Waiting,
}

impl<'a> Vcpu<'a> {
    pub(crate) fn new(device: &'a Device, vmsa: Gpa) -> Self {
        Self { device, vmsa, page: Box::default() }
    }

    /// Runs the vCPU for at most one time slice. [`Error::Contained`] says that it tried to leave its window.
    pub fn run(&mut self) -> Result<Exit<'_>, Error> {
        if !self.device.run(self.vmsa, &mut self.page)? {
            return Ok(Exit::Waiting);
        }
        let data = self.page.data.get(..self.page.length as usize);
        match (self.page.exit, data, data.and_then(|data| RunState::read_from_bytes(data).ok())) {
            (RunExit::HOST_CALL, Some(data), _) => Ok(Exit::HostCall { code: self.page.code, data }),
            (RunExit::PREEMPTED, ..) => Ok(Exit::Preempted),
            (CONTAINED, _, Some(state)) => Err(Error::Contained(misdeed(&state))),
            (other, ..) => Err(Error::UnknownExit(other.0)),
        }
    }

    /// Sets the answer to the open host call.
    pub fn reply(&mut self, code: u64, data: &[u8]) -> Result<(), Error> {
        self.page.data.get_mut(..data.len()).ok_or(Error::ReplyTooLong)?.copy_from_slice(data);
        self.page.code = code;
        self.page.length = data.len() as u32;
        Ok(())
    }

    /// In a guest that allows debugging: if the vCPU stopped in user mode, it raises #DB after its next instruction.
    pub fn trap(&self) -> Result<(), Error> {
        self.device.call(device::TRAP_VCPU, "trap the guest's vCPU", self.vmsa.0).map(drop)
    }
}

/// Completes "the guest …".
fn misdeed(state: &RunState) -> String {
    match state.exit() {
        exit::VMGEXIT => format!("sent the host the request {:#x}", state.ghcb_msr),
        exit::FAULT => format!("made an access to page {:#x} that the RMP forbids", state.info2),
        other => format!("ended with the exit {other}"),
    }
}
