//! The UEFI MM protocol, which carries OVMF's requests to the variable store.

use crate::Unavailable;
use crate::error::require;
use crate::state::{Caller, Cpu};
use crate::vcpu::Call;
use snp_abi::Gpa;
use snp_abi::program::{MAX_MESSAGE, Operation, Role};
use snp_abi::svsm::SvsmStatus;
use snp_abi::uefi::{MmHeader, REQUEST};
use zerocopy::FromZeros;

pub fn dispatch(cpu: Cpu<'_>, _: Caller, call: &mut Call) -> Result<(), SvsmStatus> {
    require(call.number == REQUEST, SvsmStatus::UNSUPPORTED_CALL)?;
    let address = Gpa(call.rcx);
    require(address.page_offset() == 0, SvsmStatus::INVALID_PARAMETER)?;
    // This only sizes the copy. The store parses the header in that copy for itself.
    let size = cpu.read_l1::<MmHeader>(address)?.size.saturating_add(size_of::<MmHeader>() as u64);
    require(size <= call.rdx.min(MAX_MESSAGE as u64), SvsmStatus::INVALID_PARAMETER)?;
    let mut message = u8::new_vec_zeroed(size as usize).map_err(|_| SvsmStatus::PROTOCOL_ERROR)?;
    cpu.read_l1_into(address, &mut message)?;
    let size = cpu
        .call_program(Role::Variables, Operation::REQUEST, &mut message, size as usize)
        .map_err(|Unavailable| SvsmStatus::PROTOCOL_ERROR)?;
    message.truncate(size);
    Ok(cpu.write_l1(address, &message)?)
}
