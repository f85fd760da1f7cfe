//! The virtual AMD-SP: the firmware commands of 56860, for guests that run at a spare VMPL.

mod chip;
mod context;
mod cpuid;
mod debug;
mod id_block;
pub mod keyed;
mod keys;
mod launch;
mod messages;
mod policy;
mod update;

pub use chip::Chip;
pub use update::add_pages;

use crate::error::{CommandError, PageError, require};
use crate::nested::{Guest, Levels, Phase};
use crate::pages::{Memory, page_at};
use crate::state::Cpu;
use crate::vcpu::Call;
use snp_abi::Gpa;
use snp_abi::firmware::{Command, Status};
use snp_abi::svsm::SvsmStatus;
use zerocopy::{FromBytes, IntoBytes};

type Outcome<T = ()> = Result<T, CommandError>;

/// Runs the command RCX with its buffer at RDX, and leaves its status in RCX.
pub fn command(cpu: Cpu<'_>, call: &mut Call) -> Result<(), SvsmStatus> {
    let buffer = Gpa(call.rdx);
    let outcome = match Command(u32::try_from(call.rcx).unwrap_or(u32::MAX)) {
        command if keyed::takes(cpu, command, call) => keyed::command(cpu, command, call),
        Command::PLATFORM_STATUS => run(cpu, buffer, context::platform_status),
        Command::GCTX_CREATE => run(cpu, buffer, context::create),
        Command::GUEST_STATUS => run(cpu, buffer, context::guest_status),
        Command::DECOMMISSION => run(cpu, buffer, context::decommission),
        Command::PAGE_RECLAIM => run(cpu, buffer, context::reclaim),
        Command::LAUNCH_START => run(cpu, buffer, |cpu, command| launch::start(cpu, command, call.r8)),
        Command::LAUNCH_UPDATE => run(cpu, buffer, update::update),
        Command::LAUNCH_FINISH => run(cpu, buffer, launch::finish),
        Command::GUEST_REQUEST => run(cpu, buffer, messages::guest_request),
        Command::DBG_DECRYPT => run(cpu, buffer, debug::decrypt),
        Command::DBG_ENCRYPT => run(cpu, buffer, debug::encrypt),
        Command::INIT | Command::INIT_EX => Err(Status::INVALID_PLATFORM_STATE.into()),
        other if other.name().is_some() => Err(Status::UNSUPPORTED.into()),
        _ => Err(Status::INVALID_COMMAND.into()),
    };
    let status = match outcome {
        Ok(()) => Status::SUCCESS,
        Err(CommandError::Firmware(status)) => status,
        Err(CommandError::Svsm(status)) => return Err(status),
    };
    call.rcx = status.0.into();
    Ok(())
}

/// Copies the command's buffer, once. Not inlined, so that the commands do not share one huge stack frame.
#[inline(never)]
fn run<T: FromBytes + IntoBytes>(
    cpu: Cpu<'_>,
    buffer: Gpa,
    handler: impl FnOnce(Cpu<'_>, &T) -> Outcome,
) -> Outcome {
    let request = cpu.with_memory(|memory| memory.read(cpu.l1(), buffer)).map_err(SvsmStatus::from)?;
    handler(cpu, &request)
}

/// The state gate: runs `action` on the guest in `context`, if that is in one of `phases`.
fn with_guest<R>(
    cpu: Cpu<'_>,
    context: Gpa,
    phases: &[Phase],
    action: impl FnOnce(&mut Memory<'_>, &mut Levels, &mut Guest) -> Outcome<R>,
) -> Outcome<R> {
    let gated = cpu.with_guest(page_at(context)?, |memory, levels, guest| {
        require(phases.contains(&guest.phase), Status::INVALID_GUEST_STATE)?;
        action(memory, levels, guest)
    });
    gated.map_err(|error| match error {
        PageError::Refused => CommandError::from(Status::INVALID_GUEST),
        error => error.into(),
    })?
}
