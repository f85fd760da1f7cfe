//! The memory of a `keyed` guest, out of the VM and back.

use super::{Outcome, host, refusal, with_keyed};
use crate::NestedSnp;
use crate::error::{PageError, require};
use crate::nested::{Phase, for_each_span};
use crate::pages::{Memory, Span};
use crate::state::Cpu;
use crate::vcpu::Call;
use snp_abi::firmware::{AddressCommand, Command};
use snp_abi::nested_snp::{self, RmpEntry};
use snp_abi::rmp::RmpStatus;
use snp_abi::svsm::SvsmStatus;
use snp_abi::{Frame, Gpa, PageSize};
use zerocopy::IntoBytes;

/// How many RMP updates one request to the host carries. They are on the stack.
const BATCH: usize = 32;

/// GIVE_MEMORY. The pages become shared memory, which L1 fills and assigns to the guest.
pub fn give(cpu: Cpu<'_>, call: &mut Call) -> Result<(), SvsmStatus> {
    let given = with_keyed(cpu, Gpa(call.rcx), &[Phase::INIT], |memory, _, guest| {
        let host = host(cpu)?;
        Ok(for_each_span(memory, call, |memory, span| {
            let window = guest.window.with(span.frame(), span.pages()).ok_or(SvsmStatus::INVALID_REQUEST)?;
            memory.lend(host, span)?;
            guest.window = window;
            Ok(span)
        })?)
    });
    given.map_err(refusal)
}

/// Ends the guest and releases its window, in steps. The context page comes last.
pub fn decommission(cpu: Cpu<'_>, command: &AddressCommand) -> Outcome {
    let any = [Phase::INIT, Phase::STARTED, Phase::LAUNCH, Phase::RUNNING, Phase::ENDING];
    let host = host(cpu)?;
    with_keyed(cpu, command.address, &any, |memory, levels, guest| {
        guest.phase = Phase::ENDING;
        if guest.context != Gpa(0) {
            // If the AMD-SP refuses, it keeps that one page, and the guest still loses all others.
            host.command(Command::DECOMMISSION, guest.context.as_bytes(), [&mut [], &mut []])?;
            guest.context = Gpa(0);
        }
        memory.walk(&guest.window, &mut guest.released, |memory, span| {
            let recalled = match unassign(memory, host, span) {
                Ok(()) => memory.recall(host, span),
                Err(RmpStatus::FAIL_INUSE) => return Err(SvsmStatus::BUSY),
                Err(_) => Err(PageError::Lost),
            };
            // A page that the host keeps stays lent, and so out of everyone's reach.
            require(recalled != Err(PageError::NoMemory), PageError::NoMemory.into())
        })?;
        memory.release_context(command.address.frame())?;
        levels.remove_guest(None);
        Ok(())
    })
}

/// Gives `span` to the host in the RMP, whichever sizes of entries L1 has left in it.
fn unassign(memory: &mut Memory<'_>, host: &dyn NestedSnp, span: Span) -> Result<(), RmpStatus> {
    let to_host = |frame, size| nested_snp::Call::rmpupdate(frame, RmpEntry::hypervisor(size));
    let huge = PageSize::Size2M;
    if span.pages() == huge.pages() && host.update_rmp(&mut [to_host(span.frame(), huge)]) == Ok(1) {
        return Ok(());
    }
    let mut frames = span.frames().peekable();
    while frames.peek().is_some() {
        let mut batch = [nested_snp::Call::default(); BATCH];
        let filled = batch.iter_mut().zip(&mut frames).map(|(call, frame)| {
            *call = to_host(frame, PageSize::Size4K);
        });
        let count = filled.count();
        let mut rest = batch.get_mut(..count).unwrap_or_default();
        while !rest.is_empty() {
            let done = host.update_rmp(rest).map_err(|_| RmpStatus::FAIL_INPUT)?;
            let Some((failed, after)) = rest.get_mut(done..).and_then(<[_]>::split_first_mut) else { break };
            memory.charge_host(1);
            unassign_stubborn(host, failed.address.frame())?;
            rest = after;
        }
    }
    Ok(())
}

/// For a page that is the firmware's, was readied for a launch that never took it, or is part of a 2 MiB entry.
fn unassign_stubborn(host: &dyn NestedSnp, frame: Frame) -> Result<(), RmpStatus> {
    // The last update tells whether either of these helped.
    let _ = host.update_rmp(&mut [nested_snp::Call::psmash(frame.align_down(PageSize::Size2M))]);
    let _ = host.command(Command::PAGE_RECLAIM, frame.start().as_bytes(), [&mut [], &mut []]);
    let mut update = [nested_snp::Call::rmpupdate(frame, RmpEntry::hypervisor(PageSize::Size4K))];
    let done = host.update_rmp(&mut update);
    let [nested_snp::Call { status, .. }] = update;
    require(done == Ok(1), RmpStatus(status))
}
