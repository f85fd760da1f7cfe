//! The launch of a `keyed` guest. L1 fills its pages and assigns them in the RMP, as a host does.

use super::{Keyed, Outcome, host, pass_on, with_keyed};
use crate::NestedSnp;
use crate::error::{CommandError, require};
use crate::nested::Phase;
use crate::pages::Span;
use crate::state::Cpu;
use snp_abi::firmware::{
    Activate, Command, FinishFlags, HostReportRequest, LaunchFinish, LaunchStart, LaunchUpdate, Status,
};
use snp_abi::keyed::Statement;
use snp_abi::message::ReportResponse;
use snp_abi::nested_snp::{Call, MAX_ASID, RmpEntry};
use snp_abi::{Gpa, Page};
use zerocopy::{FromZeros, IntoBytes};

const ID_BLOCK_SIZE: usize = 96;

pub fn start(cpu: Cpu<'_>, command: &LaunchStart) -> Outcome {
    let host = host(cpu)?;
    with_keyed(cpu, command.context, &[Phase::INIT, Phase::STARTED], |_, _, guest| {
        // A migration agent or an incoming image would bring a guest that was launched elsewhere.
        require(command.flags == 0, Status::UNSUPPORTED)?;
        if guest.phase == Phase::INIT {
            create_real_context(host, guest)?;
        }
        let real = LaunchStart { context: guest.context, migration_agent: Gpa(0), ..*command };
        pass_on(host, Command::LAUNCH_START, real.as_bytes(), [&mut [], &mut []])?;
        activate(host, guest.context)?;
        (guest.phase, guest.statement.policy) = (Phase::LAUNCH, command.policy);
        Ok(())
    })
}

fn create_real_context(host: &dyn NestedSnp, guest: &mut Keyed) -> Outcome {
    let last = guest.window.ranges().last();
    let page = last.and_then(|range| range.start.frame().checked_add(range.pages.checked_sub(1)?));
    let page = page.filter(|page| page.number() != 0).ok_or(Status::INVALID_CONFIG)?;
    let assigned = host.update_rmp(&mut [Call::rmpupdate(page, RmpEntry::firmware())])?;
    require(assigned == 1, Status::INVALID_PAGE_STATE)?;
    pass_on(host, Command::GCTX_CREATE, page.start().as_bytes(), [&mut [], &mut []])?;
    (guest.phase, guest.context) = (Phase::STARTED, page.start());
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

pub fn update(cpu: Cpu<'_>, command: &LaunchUpdate) -> Outcome {
    let span = Span::new(command.page, command.page_size())?;
    let context = with_keyed(cpu, command.context, &[Phase::LAUNCH], |_, _, guest| {
        require(guest.window.contains(span.frame(), span.pages()), Status::INVALID_PAGE_OWNER)?;
        Ok(guest.context)
    })?;
    let real = LaunchUpdate { context, ..*command };
    pass_on(host(cpu)?, Command::LAUNCH_UPDATE, real.as_bytes(), [&mut [], &mut []])
}

/// The ID block stays the guest owner's, and goes to the AMD-SP as it is.
pub fn finish(cpu: Cpu<'_>, command: &LaunchFinish) -> Outcome {
    let host = host(cpu)?;
    let mut block = [0; ID_BLOCK_SIZE];
    let mut authentication = Page::new_box_zeroed().map_err(|_| Status::RESOURCE_LIMIT)?;
    let mut response = ReportResponse::new_box_zeroed().map_err(|_| Status::RESOURCE_LIMIT)?;
    with_keyed(cpu, command.context, &[Phase::LAUNCH], |memory, _, guest| {
        let [first, second] = host.exchange_pages();
        let mut real = LaunchFinish { context: guest.context, id_block: Gpa(0), id_auth: Gpa(0), ..*command };
        if command.flags.contains(FinishFlags::ID_BLOCK) {
            memory.read_into(cpu.l1(), command.id_block, &mut block)?;
            memory.read_into(cpu.l1(), command.id_auth, &mut *authentication)?;
            (real.id_block, real.id_auth) = (first, second);
        }
        pass_on(host, Command::LAUNCH_FINISH, real.as_bytes(), [&mut block, &mut *authentication])?;

        let length = size_of::<HostReportRequest>() as u32;
        let request = HostReportRequest { length, key_select: 0, context: guest.context, response: first };
        pass_on(host, Command::HV_REPORT_REQ, request.as_bytes(), [response.as_mut_bytes(), &mut []])?;
        require(response.status == Status::SUCCESS, response.status)?;
        require(response.report.policy == guest.statement.policy, Status::POLICY_FAILURE)?;
        (guest.phase, guest.statement) = (Phase::RUNNING, Statement::about(&response.report));
        Ok(())
    })
}
