//! The page protocol (56421 section 4): the checks on every request, and which function serves it.

use super::{Refusal, Request, Server, doorbell, instructions, requests};
use crate::apic::LocalApic;
use crate::event::GENERAL_PROTECTION;
use core::mem::offset_of;
use snp_abi::ghcb::{
    ExitCode, Field, Ghcb, Malformed, PROTOCOL_VERSION, REPLY_EXCEPTION, REPLY_MALFORMED, SaveArea,
};
use snp_abi::termination::Termination;
use snp_abi::{Gpa, Vmpl};

/// KVM's answer to a hypercall that it does not have.
const NO_HYPERCALL: u64 = -1000i64 as u64;

/// Returns the reply to `fields`, which the caller has copied from the GHCB that the plane registered.
pub fn serve_page<S: Server>(server: &mut S, ghcb: Gpa, fields: SaveArea) -> Result<SaveArea, S::Stop> {
    let reply = SaveArea { valid: [0; 2], ..fields };
    let mut request = Request { ghcb, fields, reply, code: ExitCode(0), info1: 0, info2: 0 };
    request.set(Field::ExitInfo1, 0);
    request.set(Field::ExitInfo2, 0);
    let (info1, info2) = match dispatch(server, &mut request) {
        Ok(()) => return Ok(request.reply),
        Err(Refusal::Malformed(reason)) => (REPLY_MALFORMED, reason.0),
        Err(Refusal::Exception(event)) => (REPLY_EXCEPTION, event),
        Err(Refusal::Stop(stop)) => return Err(stop),
    };
    request.set(Field::ExitInfo1, info1);
    request.set(Field::ExitInfo2, info2);
    Ok(request.reply)
}

fn dispatch<S: Server>(server: &mut S, request: &mut Request) -> Result<(), Refusal<S::Stop>> {
    let version_and_usage = Gpa(request.ghcb.0 | offset_of!(Ghcb, protocol_version) as u64);
    let Some([0..=PROTOCOL_VERSION, 0, 0]) = server.read_shared::<[u16; 3]>(version_and_usage) else {
        return Err(Malformed::INVALID_USAGE.into());
    };
    request.code = ExitCode(request.get(Field::ExitCode)?);
    request.info1 = request.get(Field::ExitInfo1)?;
    request.info2 = request.get(Field::ExitInfo2)?;
    server.admit(request)?;
    match request.code {
        ExitCode::CPUID => instructions::cpuid(server, request)?,
        ExitCode::IOIO => instructions::port(server, request)?,
        ExitCode::MSR => instructions::msr(server, request)?,
        ExitCode::MMIO_READ | ExitCode::MMIO_WRITE => instructions::mmio(server, request)?,
        ExitCode::DR7_READ | ExitCode::INVD | ExitCode::WBINVD => {}
        ExitCode::DR7_WRITE => _ = request.get(Field::Rax)?,
        ExitCode::RDPMC => {
            request.get(Field::Rcx)?;
            return Err(Refusal::Exception(GENERAL_PROTECTION));
        }
        ExitCode::VMMCALL => {
            request.get(Field::Rax).and(request.get(Field::Cpl))?;
            request.set(Field::Rax, NO_HYPERCALL);
        }
        ExitCode::NMI_COMPLETE => server.with_apic(LocalApic::end_nmi),
        ExitCode::AP_RESET_HOLD => {
            request.set(Field::ExitInfo2, S::RESET_HOLD_RESULT);
            server.hold_for_reset();
        }
        ExitCode::PAGE_STATE_CHANGE => requests::change_page_states(server, request)?,
        ExitCode::GUEST_REQUEST | ExitCode::EXTENDED_GUEST_REQUEST => requests::ask_amd_sp(server, request)?,
        ExitCode::AP_CREATION => server.create_vcpu(requests::ap_creation(request)?, request)?,
        ExitCode::APIC_ID_LIST => requests::list_apic_ids(server, request)?,
        ExitCode::HV_DOORBELL => doorbell::choose_page(server, request)?,
        ExitCode::HV_TIMER if S::HAS_HV_TIMER => doorbell::timer(server, request)?,
        ExitCode::RUN_VMPL => {
            let vmpl = Vmpl::new(request.info1).ok_or(Malformed::INVALID_INPUT)?;
            server.run_vmpl(vmpl).map_err(Refusal::Stop)?.then_some(()).ok_or(Malformed::INVALID_INPUT)?;
        }
        ExitCode::FEATURES => request.set(Field::ExitInfo2, server.features()),
        ExitCode::TERMINATE => {
            return Err(Refusal::Stop(server.terminate(Termination::from_bits(request.info1))));
        }
        _ => server.other_request(request)?,
    }
    Ok(())
}
