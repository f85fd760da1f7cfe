//! Protocols of the SVSM that links this crate, such as a vTPM.

use crate::state::Cpu;
use crate::vcpu::Call;
use core::ops::RangeInclusive;
use snp_abi::Gpa;
use snp_abi::svsm::SvsmStatus;

/// A protocol that only L1 may call. It runs outside the crate's lock, with the caller stopped.
pub trait Service {
    /// For the core protocol's query.
    fn versions(&self) -> RangeInclusive<u32>;

    fn call(&self, request: &mut Request<'_>) -> Result<(), SvsmStatus>;
}

/// One call of a [`Service`], and its only safe way into guest memory.
pub struct Request<'a> {
    cpu: Cpu<'a>,
    /// The low half of RAX.
    pub number: u32,
    /// RCX, RDX and R8: the arguments, and then the results.
    pub registers: [u64; 3],
}

impl Request<'_> {
    /// Copies from L1's memory. Any other is `INVALID_ADDRESS`.
    pub fn read(&self, address: Gpa, bytes: &mut [u8]) -> Result<(), SvsmStatus> {
        Ok(self.cpu.with_memory(|memory| memory.read_into(self.cpu.l1(), address, bytes))?)
    }

    /// Copies to L1's memory. Any other is `INVALID_ADDRESS`, though earlier pages may have been written.
    pub fn write(&self, address: Gpa, bytes: &[u8]) -> Result<(), SvsmStatus> {
        Ok(self.cpu.with_memory(|memory| memory.write(self.cpu.l1(), address, bytes))?)
    }
}

pub fn call(cpu: Cpu<'_>, service: &dyn Service, call: &mut Call) -> Result<(), SvsmStatus> {
    let mut request = Request { cpu, number: call.number, registers: [call.rcx, call.rdx, call.r8] };
    let result = service.call(&mut request);
    [call.rcx, call.rdx, call.r8] = request.registers;
    result
}
