//! vCPUs that L1 enters by itself, through the host's nested run.
//!
//! An acquired vCPU keeps EFER.SVME set between calls, and so keeps its guest resident. Its flag is set
//! before SVME is, and cleared only after a stop has succeeded.

use crate::claim::Claim;
use crate::gate::Gate;
use crate::protocol::dispatch;
use crate::vcpu::Call;
use snp_abi::Gpa;
use snp_abi::svsm::SvsmStatus;

pub fn acquire(gate: Gate<'_>, call: &Call) -> Result<(), SvsmStatus> {
    Claim::new(gate, Gpa(call.rdx), false)?.acquire()
}

pub fn serve(gate: Gate<'_>, call: &Call) -> Result<(), SvsmStatus> {
    Claim::new(gate, Gpa(call.rdx), true)?.answer(dispatch)
}

pub fn release(gate: Gate<'_>, call: &Call) -> Result<(), SvsmStatus> {
    Claim::new(gate, Gpa(call.rdx), true)?.release()
}
