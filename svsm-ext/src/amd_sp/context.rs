//! The commands that make, describe and end a guest's context.

use super::Outcome;
use super::kind::Kind;
use crate::claim;
use crate::error::CommandError;
use crate::gate::Gate;
use crate::guest::Phase;
use crate::pages::{Span, page_at};
use crate::state::Cpu;
use snp_abi::firmware::{AddressCommand, GuestStatusCommand, PlatformStatus, Status};
use snp_abi::keyed::GuestKind;
use snp_abi::svsm::SvsmStatus;
use snp_abi::{Gpa, PageSize};
use zerocopy::IntoBytes;

pub fn platform_status(cpu: Cpu<'_>, command: &AddressCommand) -> Outcome {
    let hardware = cpu.svsm.chip.hardware(cpu.platform)?;
    cpu.with_vmpls(|memory, vmpls| {
        let status = PlatformStatus {
            api_major: hardware.current_version.major,
            api_minor: hardware.current_version.minor,
            state: 1,
            is_rmp_init: 1,
            build: hardware.current_version.build.into(),
            flags: 0,
            guest_count: vmpls.guests(),
            current_tcb: hardware.current_tcb,
            reported_tcb: hardware.reported_tcb,
        };
        Ok(memory.write(cpu.l1(), command.address, status.as_bytes())?)
    })
}

pub fn create(cpu: Cpu<'_>, command: &AddressCommand, kind: GuestKind) -> Outcome {
    super::kind(cpu, kind)?;
    cpu.with_vmpls(|memory, vmpls| {
        memory.create_context(page_at(command.address)?, kind)?;
        vmpls.add_guest();
        Ok(())
    })
}

pub fn guest_status(kind: &dyn Kind, gate: Gate<'_>, command: &GuestStatusCommand) -> Outcome {
    Ok(gate.cpu.write_l1(command.status, kind.status(gate)?.as_bytes())?)
}

/// Stops the guest, parks it for good and releases its window, in steps. The context page comes last.
pub fn decommission(kind: &dyn Kind, gate: Gate<'_>, _: &AddressCommand) -> Outcome {
    let context = gate.context.frame();
    let must_stop_vcpu = gate.enter(|memory, vmpls, guest| -> Outcome<_> {
        guest.phase = Phase::ENDING;
        gate.cpu.svsm.seats.lock().unbind(context);
        if guest.acquired_vcpu().is_some() {
            return Ok(true);
        }
        if let Some(spare) = vmpls.get(guest.vmpl()) {
            spare.expel(memory, context).map_err(unless_retried)?;
        }
        kind.end(gate.cpu, memory, guest)?;
        memory.release_context(context)?;
        vmpls.remove_guest(guest.vmpl());
        Ok(false)
    })?;
    if must_stop_vcpu {
        claim::release_any(gate).map_err(unless_retried)?;
        return Err(SvsmStatus::INCOMPLETE.into());
    }
    Ok(())
}

/// Passes on a status that asks for another call. Any other means that the host has broken the guest.
fn unless_retried(status: SvsmStatus) -> CommandError {
    match status {
        SvsmStatus::BUSY | SvsmStatus::INCOMPLETE => status.into(),
        _ => Status::HWERROR_PLATFORM.into(),
    }
}

/// TAKE_MEMORY for one page, whose size is bit 0 of its address.
pub fn reclaim(cpu: Cpu<'_>, command: &AddressCommand) -> Outcome {
    let span = Span::new(Gpa(command.address.0 & !1), PageSize::from_bit(command.address.0))?;
    Ok(cpu.with_memory(|memory| memory.take_back(cpu.l1(), span))?)
}
