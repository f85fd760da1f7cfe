//! A guest's messages (56860 chapter 7): encrypted ones that L1 relays, and plain ones that the guest hands over itself.

use super::{Outcome, cpuid, keys};
use crate::amd_sp::kind::read_request;
use crate::error::require;
use crate::gate::Gate;
use crate::guest::{Guest, Identity};
use crate::pages::page_at;
use crate::state::Cpu;
use crate::vcpu::Call;
use p384::elliptic_curve::subtle::ConstantTimeEq;
use snp_abi::Gpa;
use snp_abi::cpuid::{CpuidFunction, MAX_FUNCTIONS};
use snp_abi::firmware::{GuestRequest, Status};
use snp_abi::message::{
    KeyRequest, KeyResponse, MAX_PAYLOAD, Message, MessageError, MessageType, ReportRequest, ReportResponse,
};
use snp_abi::secrets::Vmpck;
use snp_abi::svsm::SvsmStatus;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

const MESSAGE_VERSION: u8 = 1;

/// The size of what precedes the functions in a CPUID request and in its response.
const CPUID_HEADER: usize = 16;

enum Request {
    Report(ReportRequest),
    Key(KeyRequest),
    /// With this many functions, which stay in the opened message.
    Cpuid(usize),
}

/// All that the answer needs, copied so that signing can happen outside the lock.
struct Accepted {
    request: Request,
    guest: Identity,
    vmrk: [u8; 32],
}

pub fn guest_request(gate: Gate<'_>, command: &GuestRequest) -> Outcome {
    let cpu = gate.cpu;
    let mut message = Message::new_box_zeroed().map_err(|_| Status::RESOURCE_LIMIT)?;
    let mut buffer = u64::new_vec_zeroed(MAX_PAYLOAD / 8).map_err(|_| Status::RESOURCE_LIMIT)?;
    let (accepted, vmpck, sequence) = gate.enter(|memory, _, guest| -> Outcome<_> {
        read_request(cpu, memory, command, &mut message)?;
        Ok((accept(guest, &mut message)?, guest.vmpck, guest.sequence))
    })?;

    let response =
        accepted.answer(cpu, &message.payload, buffer.as_mut_bytes()).ok_or(Status::INVALID_LENGTH)?;
    let kind = MessageType(message.header.message_type.0.wrapping_add(1));
    let index = message.header.vmpck;
    message.seal(&vmpck, index, sequence, kind, response).map_err(|_| Status::INVALID_LENGTH)?;
    Ok(cpu.write_l1(command.response, message.as_bytes())?)
}

/// GUEST_MESSAGE, through the caller's own gate. Nobody else sees the page, so there is no sequence number. The caller
/// still shows its VMPCK, since a guest may wipe that to keep its later code from asking.
pub fn plain_message(gate: Gate<'_>, call: &Call) -> Result<(), SvsmStatus> {
    let page = page_at(Gpa(call.rdx))?.start();
    let kind = u8::try_from(call.rcx).map(MessageType).or(Err(SvsmStatus::INVALID_PARAMETER))?;
    let accepted = gate.enter(|memory, _, guest| {
        let shown: Vmpck = memory.read(guest.owner(), Gpa(call.r8))?;
        require(shown.ct_eq(&guest.vmpck).into(), SvsmStatus::INVALID_REQUEST)?;
        let request = match kind {
            MessageType::REPORT_REQUEST => Request::Report(memory.read(guest.owner(), page)?),
            MessageType::KEY_REQUEST => Request::Key(memory.read(guest.owner(), page)?),
            _ => return Err(SvsmStatus::INVALID_PARAMETER),
        };
        Ok(Accepted { request, guest: guest.identity, vmrk: guest.vmrk })
    })?;
    let mut buffer = ReportResponse::new_zeroed();
    let response =
        accepted.answer(gate.cpu, &[], buffer.as_mut_bytes()).ok_or(SvsmStatus::INVALID_REQUEST)?;
    gate.enter(|memory, _, guest| Ok(memory.write(guest.owner(), page, response)?))
}

/// Opens a request and uses up its sequence number, so that no two responses ever share one.
fn accept(guest: &mut Guest, message: &mut Message) -> Result<Accepted, Status> {
    let header = message.header;
    require(u32::from(header.vmpck) == guest.identity.vmpl, Status::INVALID_PARAM)?;
    let sequence = guest.sequence.checked_add(2).ok_or(Status::AEAD_OFLOW)?;
    require(header.sequence.checked_add(1) == Some(sequence), Status::AEAD_OFLOW)?;
    let payload = message.open(&guest.vmpck).map_err(|error| match error {
        MessageError::Malformed => Status::INVALID_PARAM,
        MessageError::BadTag => Status::BAD_MEASUREMENT,
    })?;
    require(header.message_version == MESSAGE_VERSION, Status::INVALID_PARAM)?;
    let request = parse(header.message_type, payload).ok_or(Status::INVALID_PARAM)?;
    guest.sequence = sequence;
    Ok(Accepted { request, guest: guest.identity, vmrk: guest.vmrk })
}

fn parse(kind: MessageType, payload: &[u8]) -> Option<Request> {
    match kind {
        MessageType::REPORT_REQUEST => Some(Request::Report(FromBytes::read_from_prefix(payload).ok()?.0)),
        MessageType::KEY_REQUEST => Some(Request::Key(FromBytes::read_from_prefix(payload).ok()?.0)),
        MessageType::CPUID_REQUEST => {
            let count = u32::read_from_prefix(payload).ok()?.0 as usize;
            let present = payload.get(CPUID_HEADER..)?.chunks_exact(size_of::<CpuidFunction>()).len();
            (count <= present.min(MAX_FUNCTIONS)).then_some(Request::Cpuid(count))
        }
        _ => None,
    }
}

impl Accepted {
    /// Writes the response at the start of `buffer`, which is zeroed and aligned.
    fn answer<'a>(&self, cpu: Cpu<'_>, payload: &[u8], buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        match &self.request {
            Request::Report(request) => {
                let response = ReportResponse::mut_from_prefix(buffer).ok()?.0;
                match self.report(cpu, request, response) {
                    Ok(()) => response.report_size = size_of_val(&response.report) as u32,
                    Err(status) => response.status = status,
                }
                Some(response.as_bytes())
            }
            Request::Key(request) => {
                let response = KeyResponse::mut_from_prefix(buffer).ok()?.0;
                match keys::derive(cpu, &self.guest, &self.vmrk, request) {
                    Ok(key) => response.key = key,
                    Err(status) => response.status = status,
                }
                Some(response.as_bytes())
            }
            Request::Cpuid(count) => {
                let size = size_of::<CpuidFunction>();
                let response = buffer.get_mut(..count.checked_mul(size)?.checked_add(CPUID_HEADER)?)?;
                [Status::SUCCESS.0, *count as u32].write_to_prefix(response).ok()?;
                let slots = response.get_mut(CPUID_HEADER..)?.chunks_exact_mut(size);
                for (slot, offered) in slots.zip(payload.get(CPUID_HEADER..)?.chunks_exact(size)) {
                    let offered = CpuidFunction::read_from_bytes(offered).ok()?;
                    cpuid::corrected(&offered, &cpu.svsm.chip.cpuid).write_to(slot).ok()?;
                }
                Some(response)
            }
        }
    }

    fn report(
        &self,
        cpu: Cpu<'_>,
        request: &ReportRequest,
        response: &mut ReportResponse,
    ) -> Result<(), Status> {
        require(request.reserved == [0; 24], Status::INVALID_PARAM)?;
        keys::check_vmpl(&self.guest, request.vmpl)?;
        keys::check_key_select(&self.guest, request.key_select)?;
        let report = &mut response.report;
        let signed =
            cpu.svsm.chip.attest(cpu.platform, &self.guest, request.vmpl, &request.report_data, report);
        signed.map_err(|_| Status::HWERROR_PLATFORM)
    }
}
