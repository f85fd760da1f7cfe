//! The vTPM protocol (58019 section 8).

use crate::Unavailable;
use crate::error::require;
use crate::state::{Caller, Cpu};
use crate::vcpu::Call;
use snp_abi::Gpa;
use snp_abi::program::{Operation, Role};
use snp_abi::svsm::SvsmStatus;
use snp_abi::tpm::{MAX_COMMAND, SEND_COMMAND, SendCommand, TpmCall};

/// What a TPM in failure mode answers: no sessions, 10 bytes, TPM_RC_FAILURE.
const FAILURE: [u8; 10] = [0x80, 0x01, 0, 0, 0, 10, 0, 0, 0x01, 0x01];

/// Linux and edk2 have one page for a response and its size.
const MAX_RESPONSE: usize = MAX_COMMAND - size_of::<u32>();

pub fn dispatch(cpu: Cpu<'_>, _: Caller, call: &mut Call) -> Result<(), SvsmStatus> {
    match TpmCall(call.number) {
        TpmCall::QUERY => {
            call.rcx = 1 << SEND_COMMAND;
            call.rdx = 0;
            Ok(())
        }
        TpmCall::COMMAND => send(cpu, Gpa(call.rcx)),
        _ => Err(SvsmStatus::UNSUPPORTED_CALL),
    }
}

fn send(cpu: Cpu<'_>, address: Gpa) -> Result<(), SvsmStatus> {
    let after = |bytes: usize| Gpa(address.0.saturating_add(bytes as u64));
    let request: SendCommand = cpu.read_l1(address)?;
    let size = u32::from_le_bytes(request.size) as usize;
    // Any other locality could reset PCRs that only a dynamic launch may, and L1 is not one.
    let is_offered = u32::from_le_bytes(request.platform_command) == SEND_COMMAND && request.locality == 0;
    require(is_offered, SvsmStatus::INVALID_PARAMETER)?;
    let mut message = [0; MAX_COMMAND];
    let command = message.get_mut(..size).ok_or(SvsmStatus::INVALID_PARAMETER)?;
    cpu.read_l1_into(after(size_of::<SendCommand>()), command)?;

    let reply = cpu.call_program(Role::Tpm, Operation::REQUEST, &mut message, size);
    let response = match reply {
        Ok(size @ ..=MAX_RESPONSE) => message.get(..size).unwrap_or(&FAILURE),
        Ok(_) | Err(Unavailable) => &FAILURE,
    };
    cpu.write_l1(after(size_of::<u32>()), response)?;
    Ok(cpu.write_l1(address, &(response.len() as u32).to_le_bytes())?)
}
