//! The calls of 58019, and which caller may make which.

mod attestation;
mod manifests;
mod nested;
mod page_lists;
mod tpm;
mod variables;
mod vcpus;

pub use nested::dedicated;

use crate::error::require;
use crate::platform::{L1Memory, Request, Service};
use crate::state::{Caller, Cpu, Handler};
use crate::vcpu::Call;
use snp_abi::Gpa;
use snp_abi::nested::PROTOCOL as NESTED_PROTOCOL;
use snp_abi::svsm::{ATTEST_PROTOCOL, CORE_PROTOCOL, CoreCall, SvsmStatus};

/// The one version of every protocol of this crate.
const VERSION: u32 = 1;

enum Protocol<'a> {
    Own(Handler),
    Linked(&'a dyn Service),
}

fn protocol<'a>(cpu: Cpu<'a>, caller: Caller, number: u32) -> Option<Protocol<'a>> {
    let has_programs = cpu.platform.programs().is_some();
    match (number, caller) {
        (CORE_PROTOCOL, _) => Some(Protocol::Own(core_call)),
        (NESTED_PROTOCOL, _) => Some(Protocol::Own(nested::dispatch)),
        (ATTEST_PROTOCOL, Caller::L1) => Some(Protocol::Own(|cpu, _, call| attestation::attest(cpu, call))),
        (snp_abi::tpm::PROTOCOL, Caller::L1) if has_programs => Some(Protocol::Own(tpm::dispatch)),
        (snp_abi::uefi::PROTOCOL, Caller::L1) if has_programs => Some(Protocol::Own(variables::dispatch)),
        (_, Caller::L1) => cpu.platform.service(number).map(Protocol::Linked),
        (_, Caller::Guest(_)) => None,
    }
}

pub fn dispatch(cpu: Cpu<'_>, caller: Caller, call: &mut Call) -> Result<(), SvsmStatus> {
    match protocol(cpu, caller, call.protocol).ok_or(SvsmStatus::UNSUPPORTED_PROTOCOL)? {
        Protocol::Own(handler) => handler(cpu, caller, call),
        Protocol::Linked(linked) => {
            let registers = [call.rcx, call.rdx, call.r8];
            let mut request = Request { memory: &cpu, number: call.number, registers };
            let result = linked.call(&mut request);
            [call.rcx, call.rdx, call.r8] = request.registers;
            result
        }
    }
}

impl L1Memory for Cpu<'_> {
    fn read(&self, address: Gpa, bytes: &mut [u8]) -> Result<(), SvsmStatus> {
        Ok(self.read_l1_into(address, bytes)?)
    }

    fn write(&self, address: Gpa, bytes: &[u8]) -> Result<(), SvsmStatus> {
        Ok(self.write_l1(address, bytes)?)
    }
}

/// The highest and lowest version of the protocol in the high half of `request`, or 0 if the version in its
/// low half is not offered.
fn query(cpu: Cpu<'_>, caller: Caller, request: u64) -> u64 {
    let versions = protocol(cpu, caller, (request >> 32) as u32).map(|protocol| match protocol {
        Protocol::Own(_) => VERSION..=VERSION,
        Protocol::Linked(linked) => linked.versions(),
    });
    let offered = versions.filter(|versions| versions.contains(&(request as u32)));
    offered.map_or(0, |versions| u64::from(*versions.end()) << 32 | u64::from(*versions.start()))
}

fn core_call(cpu: Cpu<'_>, caller: Caller, call: &mut Call) -> Result<(), SvsmStatus> {
    match (CoreCall(call.number), caller) {
        (CoreCall::REMAP_CA, _) => vcpus::remap_calling_area(cpu, caller, call),
        (CoreCall::PVALIDATE, _) => page_lists::pvalidate(cpu, caller, call),
        (CoreCall::CREATE_VCPU, _) => vcpus::create(cpu, caller, call),
        (CoreCall::DELETE_VCPU, _) => vcpus::delete(cpu, caller, call),
        (CoreCall::DEPOSIT_MEM, Caller::L1) => page_lists::deposit(cpu, call),
        (CoreCall::WITHDRAW_MEM, Caller::L1) => page_lists::withdraw(cpu, call),
        (CoreCall::QUERY_PROTOCOL, _) => {
            call.rcx = query(cpu, caller, call.rcx);
            Ok(())
        }
        (CoreCall::CONFIGURE_VTOM, _) => {
            // Bit 0 asks whether vTOM can be configured, and it cannot.
            require(call.rcx & 1 == 1, SvsmStatus::INVALID_REQUEST)?;
            call.rcx = 0;
            Ok(())
        }
        _ => Err(SvsmStatus::UNSUPPORTED_CALL),
    }
}
