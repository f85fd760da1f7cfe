//! `keyed` guests: their commands go on to the real AMD-SP, which alone holds their secrets. L1 fills their
//! pages and assigns them in the RMP, as a host does.
//!
//! A command that changes the context waits for the AMD-SP under the lock, so that its steps stay together.
//! There are three in a guest's life. All others wait outside it.
//!
//! Commands and answers travel in shared pages, which the host and L1 can change. The ownership rules
//! depend on none of them, but an endorsement does: see docs/reference/evidence.md.

mod unassign;

use super::Outcome;
use super::kind::{Kind, read_request};
use crate::NestedSnp;
use crate::error::{CommandError, PageError, require};
use crate::gate::Gate;
use crate::guest::{Guest, Phase};
use crate::pages::{Memory, Span};
use crate::state::Cpu;
use snp_abi::firmware::*;
use snp_abi::id_block::IdBlock;
use snp_abi::keyed::Statement;
use snp_abi::message::{Message, ReportResponse};
use snp_abi::nested_snp::{Call, MAX_ASID, RmpEntry};
use snp_abi::rmp::RmpStatus;
use snp_abi::svsm::SvsmStatus;
use snp_abi::{Gpa, Page};
use zerocopy::{FromZeros, IntoBytes};

pub struct KeyedKind;

impl Kind for KeyedKind {
    /// The pages become shared memory.
    fn give(&self, cpu: Cpu<'_>, memory: &mut Memory<'_>, span: Span) -> Result<(), PageError> {
        host(cpu).or(Err(PageError::Refused))?;
        memory.lend(span)
    }

    fn end(&self, cpu: Cpu<'_>, memory: &mut Memory<'_>, guest: &mut Guest) -> Outcome {
        let host = host(cpu)?;
        if guest.real_context != Gpa(0) {
            // If the AMD-SP refuses, it keeps that one page, and the guest still loses all others.
            host.command(Command::DECOMMISSION, guest.real_context.as_bytes(), [&mut [], &mut []])?;
            guest.real_context = Gpa(0);
        }
        Ok(memory.walk(&guest.window, &mut guest.released, |memory, span| {
            let recalled = match unassign::unassign(memory, host, span) {
                Ok(()) => memory.recall(span),
                Err(RmpStatus::FAIL_INUSE) => return Err(SvsmStatus::BUSY),
                Err(_) => Err(PageError::Lost),
            };
            // A page that the host keeps stays lent, and so out of everyone's reach.
            require(recalled != Err(PageError::NoMemory), PageError::NoMemory.into())
        })?)
    }

    fn is_reachable(&self) -> bool {
        false
    }

    fn start(&self, gate: Gate<'_>, command: &LaunchStart, _: u64) -> Outcome {
        let host = host(gate.cpu)?;
        gate.enter(|_, _, guest| {
            // A migration agent or an incoming image would bring a guest that was launched elsewhere.
            require(command.flags == 0, Status::UNSUPPORTED)?;
            if guest.phase == Phase::INIT {
                create_real_context(host, guest)?;
            }
            let real = LaunchStart { context: guest.real_context, migration_agent: Gpa(0), ..*command };
            pass_on(host, Command::LAUNCH_START, real.as_bytes(), [&mut [], &mut []])?;
            activate(host, guest.real_context)?;
            guest.identity.policy = command.policy;
            guest.phase = Phase::LAUNCH;
            Ok(())
        })
    }

    fn update(&self, gate: Gate<'_>, command: &LaunchUpdate) -> Outcome {
        let span = Span::new(command.page, command.page_size())?;
        let context = gate.enter(|_, _, guest| -> Outcome<_> {
            require(guest.window.contains(span.frame(), span.pages()), Status::INVALID_PAGE_OWNER)?;
            Ok(guest.real_context)
        })?;
        let real = LaunchUpdate { context, ..*command };
        pass_on(host(gate.cpu)?, Command::LAUNCH_UPDATE, real.as_bytes(), [&mut [], &mut []])
    }

    /// The ID block stays the guest owner's, and goes to the AMD-SP as it is.
    fn finish(&self, gate: Gate<'_>, command: &LaunchFinish) -> Outcome {
        let host = host(gate.cpu)?;
        let mut block = [0; size_of::<IdBlock>()];
        let mut authentication = Page::new_box_zeroed().map_err(|_| Status::RESOURCE_LIMIT)?;
        let mut response = ReportResponse::new_box_zeroed().map_err(|_| Status::RESOURCE_LIMIT)?;
        gate.enter(|memory, _, guest| {
            let [first, second] = host.exchange_pages();
            let context = guest.real_context;
            let mut real = LaunchFinish { context, id_block: Gpa(0), id_auth: Gpa(0), ..*command };
            if command.flags.contains(FinishFlags::ID_BLOCK) {
                memory.read_into(gate.cpu.l1(), command.id_block, &mut block)?;
                memory.read_into(gate.cpu.l1(), command.id_auth, &mut *authentication)?;
                real = LaunchFinish { id_block: first, id_auth: second, ..real };
            }
            pass_on(host, Command::LAUNCH_FINISH, real.as_bytes(), [&mut block, &mut *authentication])?;

            let length = size_of::<HostReportRequest>() as u32;
            let request = HostReportRequest { length, key_select: 0, context, response: first };
            pass_on(host, Command::HV_REPORT_REQ, request.as_bytes(), [response.as_mut_bytes(), &mut []])?;
            require(response.status == Status::SUCCESS, response.status)?;
            require(response.report.policy == guest.identity.policy, Status::POLICY_FAILURE)?;
            guest.statement = Statement::about(&response.report);
            guest.phase = Phase::RUNNING;
            Ok(())
        })
    }

    fn status(&self, gate: Gate<'_>) -> Outcome<GuestStatus> {
        let context = gate.enter(|_, _, guest| Outcome::Ok(guest.real_context))?;
        let mut status = GuestStatus::default();
        if context != Gpa(0) {
            let host = host(gate.cpu)?;
            let [exchange, _] = host.exchange_pages();
            let real = GuestStatusCommand { context, status: exchange };
            pass_on(host, Command::GUEST_STATUS, real.as_bytes(), [status.as_mut_bytes(), &mut []])?;
        }
        Ok(status)
    }

    /// Both messages are encrypted under a key that the SVSM never sees.
    fn guest_request(&self, gate: Gate<'_>, command: &GuestRequest) -> Outcome {
        let mut messages = <[Message; 2]>::new_box_zeroed().map_err(|_| Status::RESOURCE_LIMIT)?;
        let [request, response] = &mut *messages;
        let context = gate.enter(|memory, _, guest| {
            read_request(gate.cpu, memory, command, request).map(|()| guest.real_context)
        })?;
        let host = host(gate.cpu)?;
        let [first, second] = host.exchange_pages();
        let real = GuestRequest { context, request: first, response: second };
        let exchange = [request.as_mut_bytes(), response.as_mut_bytes()];
        pass_on(host, Command::GUEST_REQUEST, real.as_bytes(), exchange)?;
        Ok(gate.cpu.write_l1(command.response, response.as_bytes())?)
    }
}

/// ENDORSE: signs what the launch noted, and writes it to L1's memory at `to`.
pub fn endorse(gate: Gate<'_>, to: Gpa) -> Result<(), SvsmStatus> {
    let statement = gate.enter(|_, _, guest| Ok::<_, SvsmStatus>(guest.statement))?;
    let endorsement = gate.cpu.svsm.chip.endorse(&statement).map_err(|_| SvsmStatus::PROTOCOL_ERROR)?;
    Ok(gate.cpu.write_l1(to, endorsement.as_bytes())?)
}

pub(super) fn host(cpu: Cpu<'_>) -> Result<&dyn NestedSnp, Status> {
    cpu.platform.nested_snp().ok_or(Status::UNSUPPORTED)
}

/// Runs a command on the real AMD-SP, whose refusal becomes ours.
fn pass_on(host: &dyn NestedSnp, command: Command, buffer: &[u8], exchange: [&mut [u8]; 2]) -> Outcome {
    let status = host.command(command, buffer, exchange)?;
    require(status == Status::SUCCESS, status.into())
}

fn create_real_context(host: &dyn NestedSnp, guest: &mut Guest) -> Outcome {
    let last = guest.window.ranges().last();
    let page = last.and_then(|range| range.start.frame().checked_add(range.pages.checked_sub(1)?));
    let page = page.filter(|page| page.number() != 0).ok_or(Status::INVALID_CONFIG)?;
    let assigned = host.update_rmp(&mut [Call::rmpupdate(page, RmpEntry::firmware())])?;
    require(assigned == 1, Status::INVALID_PAGE_STATE)?;
    pass_on(host, Command::GCTX_CREATE, page.start().as_bytes(), [&mut [], &mut []])?;
    guest.real_context = page.start();
    guest.phase = Phase::STARTING;
    Ok(())
}

/// The AMD-SP knows which ASIDs are taken, so the SVSM keeps no list.
fn activate(host: &dyn NestedSnp, context: Gpa) -> Outcome {
    for asid in 1..=MAX_ASID {
        let command = Activate { context, asid, reserved: 0 };
        match pass_on(host, Command::ACTIVATE, command.as_bytes(), [&mut [], &mut []]) {
            Err(CommandError::Firmware(Status::ASID_OWNED | Status::INVALID_CONFIG)) => {}
            outcome => return outcome,
        }
    }
    Err(Status::RESOURCE_LIMIT.into())
}
