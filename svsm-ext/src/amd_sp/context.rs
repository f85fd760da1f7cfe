//! The commands that make, describe and end a guest's context.

use super::{Outcome, with_guest};
use crate::error::{CommandError, PageError};
use crate::nested::{self, Phase};
use crate::pages::{Span, page_at};
use crate::state::Cpu;
use snp_abi::firmware::{
    AddressCommand, FinishFlags, GuestState, GuestStatus, GuestStatusCommand, PlatformStatus, Status,
};
use snp_abi::svsm::SvsmStatus;
use snp_abi::{Gpa, PageSize};
use zerocopy::IntoBytes;

const ALIVE: [Phase; 4] = [Phase::INIT, Phase::STARTED, Phase::LAUNCH, Phase::RUNNING];
const ANY: [Phase; 5] = [Phase::INIT, Phase::STARTED, Phase::LAUNCH, Phase::RUNNING, Phase::ENDING];

pub fn platform_status(cpu: Cpu<'_>, command: &AddressCommand) -> Outcome {
    let hardware = cpu.svsm.chip.hardware(cpu.platform)?;
    cpu.with_levels(|memory, levels| {
        let status = PlatformStatus {
            api_major: hardware.current_version.major,
            api_minor: hardware.current_version.minor,
            state: 1,
            is_rmp_init: 1,
            build: hardware.current_version.build.into(),
            flags: 0,
            guest_count: levels.guests(),
            current_tcb: hardware.current_tcb,
            reported_tcb: hardware.reported_tcb,
        };
        Ok(memory.write(cpu.l1(), command.address, status.as_bytes())?)
    })
}

pub fn create(cpu: Cpu<'_>, command: &AddressCommand) -> Outcome {
    cpu.with_levels(|memory, levels| {
        memory.create_context(page_at(command.address)?)?;
        levels.add_guest();
        Ok(())
    })
}

pub fn guest_status(cpu: Cpu<'_>, command: &GuestStatusCommand) -> Outcome {
    with_guest(cpu, command.context, &ALIVE, |memory, _, guest| {
        let status = GuestStatus {
            policy: guest.identity.policy,
            // The VMPL is what keeps this kind of guest apart.
            asid: guest.identity.vmpl,
            state: match guest.phase {
                Phase::INIT => GuestState::INIT,
                Phase::RUNNING => GuestState::RUNNING,
                _ => GuestState::LAUNCH,
            },
            vcek_disabled: guest.identity.flags.contains(FinishFlags::VCEK_DISABLED).into(),
            ..GuestStatus::default()
        };
        Ok(memory.write(cpu.l1(), command.status, status.as_bytes())?)
    })
}

/// Stops the guest, parks it for good and releases its window, in steps. The context page comes last.
pub fn decommission(cpu: Cpu<'_>, command: &AddressCommand) -> Outcome {
    if release(cpu, command.address)? == Progress::MustStopVcpu {
        nested::release_any(cpu, command.address.frame()).map_err(unless_retried)?;
        return Err(SvsmStatus::INCOMPLETE.into());
    }
    Ok(())
}

#[derive(PartialEq, Eq)]
enum Progress {
    MustStopVcpu,
    Done,
}

/// Passes on a status that asks for another call. Any other means that the host has broken the guest.
fn unless_retried(status: SvsmStatus) -> CommandError {
    match status {
        SvsmStatus::BUSY | SvsmStatus::INCOMPLETE => status.into(),
        _ => Status::HWERROR_PLATFORM.into(),
    }
}

fn release(cpu: Cpu<'_>, address: Gpa) -> Outcome<Progress> {
    let context = address.frame();
    with_guest(cpu, address, &ANY, |memory, levels, guest| {
        guest.phase = Phase::ENDING;
        if guest.acquired_vcpu().is_some() {
            return Ok(Progress::MustStopVcpu);
        }
        let vmpl = guest.vmpl();
        if let Some(level) = levels.get(vmpl) {
            level.expel(memory, context).map_err(unless_retried)?;
        }
        memory.walk(&guest.window, &mut guest.released, |memory, span| match memory.release(span) {
            Err(PageError::NoMemory) => Err(PageError::NoMemory.into()),
            // A lost page stays lost. If it may be open to the level, parking has retired that.
            _ => Ok(()),
        })?;
        memory.release_context(context)?;
        levels.remove_guest(vmpl);
        Ok(Progress::Done)
    })
}

/// TAKE_MEMORY for one page, whose size is bit 0 of its address.
pub fn reclaim(cpu: Cpu<'_>, command: &AddressCommand) -> Outcome {
    let span = Span::new(Gpa(command.address.0 & !1), PageSize::from_bit(command.address.0))?;
    Ok(cpu.with_memory(|memory| memory.take_back(cpu.l1(), span))?)
}
