//! The requests that only SEV guests have: page states, vCPUs, and messages to the AMD-SP.

use super::{ApCreation, Refusal, Request, Server, Setback, aligned};
use snp_abi::ghcb::{
    ApRequest, ExitCode, Field, GUEST_REQUEST_INVALID_LENGTH, MAX_PAGE_STATE_ENTRIES, Malformed,
    PageOperation, PageStateEntry, PageStateHeader,
};
use snp_abi::message::{Message, MessageType};
use snp_abi::{Gpa, PAGE_SIZE, Vmpl};
use zerocopy::IntoBytes;

/// SW_EXITINFO2 of a page state change that failed.
const BAD_HEADER: u64 = 1 << 32 | 1;
const BAD_ENTRY: u64 = 1 << 32 | 2;
const HOST_ERROR: u64 = 0x100 << 32;

pub fn change_page_states<S: Server>(server: &S, request: &mut Request) -> Result<(), Malformed> {
    let offset = |index: usize| (size_of::<PageStateHeader>() + index * size_of::<PageStateEntry>()) as u64;
    let start = request.scratch(offset(0))?;
    let mut header: PageStateHeader = server.read_shared(start).ok_or(Malformed::INVALID_SCRATCH)?;
    let count = usize::from(header.last) + 1;
    if count > MAX_PAGE_STATE_ENTRIES || request.scratch(offset(count)).is_err() {
        request.set(Field::ExitInfo2, BAD_HEADER);
        return Ok(());
    }
    let mut entries = [PageStateEntry::default(); MAX_PAGE_STATE_ENTRIES];
    'list: for batch in
        entries[..count].get_mut(header.current.into()..).unwrap_or_default().chunks_mut(S::PAGE_STATE_BATCH)
    {
        let place = Gpa(start.0 + offset(header.current.into()));
        server.read_shared_bytes(place, batch.as_mut_bytes()).ok_or(Malformed::INVALID_SCRATCH)?;
        for run in batch.chunk_by(are_neighbours) {
            let stop = match server.setback(run[0].frame(), true) {
                Some(Setback::Interrupted) => Some(0),
                Some(Setback::Refused) => Some(HOST_ERROR),
                None => (!change_neighbours(server, run)).then_some(BAD_ENTRY),
            };
            if let Some(status) = stop {
                request.set(Field::ExitInfo2, status);
                break 'list;
            }
            header.current += run.len() as u16;
        }
    }
    server.write_shared(start, header.as_bytes()).ok_or(Malformed::INVALID_SCRATCH)
}

fn are_neighbours(first: &PageStateEntry, second: &PageStateEntry) -> bool {
    first.operation() == second.operation()
        && first.frame().checked_add(first.size().pages()) == Some(second.frame())
}

fn change_neighbours(server: &impl Server, run: &[PageStateEntry]) -> bool {
    let pages = run.iter().map(|entry| entry.size().pages()).sum();
    run.iter().all(|entry| entry.frame().is_aligned(entry.size()))
        && match run[0].operation() {
            PageOperation::PRIVATE => server.convert(run[0].frame(), pages, true),
            PageOperation::SHARED => server.convert(run[0].frame(), pages, false),
            other => matches!(other, PageOperation::SMASH_HINT | PageOperation::UNSMASH_HINT),
        }
}

/// Every page is checked first: a guest that misses a response can never use its key again.
pub fn ask_amd_sp<S: Server>(server: &S, request: &mut Request) -> Result<(), Refusal<S::Stop>> {
    let from = aligned(request.info1)?.start();
    let to = aligned(request.info2)?.start();
    let usable = from != to && server.read_shared::<u8>(to).is_some();
    let mut message: Message = server.read_shared(from).filter(|_| usable).ok_or(Malformed::INVALID_INPUT)?;
    let is_report = message.header.message_type == MessageType::REPORT_REQUEST;
    if request.code == ExitCode::EXTENDED_GUEST_REQUEST && is_report {
        let buffer = aligned(request.get(Field::Rax)?)?;
        let needed = server.certificates().len().div_ceil(PAGE_SIZE) as u64;
        if request.get(Field::Rbx)? < needed {
            request.set(Field::Rbx, needed);
            request.set(Field::ExitInfo2, u64::from(GUEST_REQUEST_INVALID_LENGTH) << 32);
            return Ok(());
        }
        server.write_shared(buffer.start(), server.certificates()).ok_or(Malformed::INVALID_INPUT)?;
    }
    match server.ask_amd_sp(&mut message).map_err(Refusal::Stop)? {
        0 => server.write_shared(to, message.as_bytes()).ok_or(Malformed::INVALID_INPUT)?,
        error => request.set(Field::ExitInfo2, error),
    }
    Ok(())
}

pub fn ap_creation(request: &Request) -> Result<ApCreation, Malformed> {
    let action = ApRequest(request.info1 as u16);
    let vmsa = match action {
        ApRequest::CREATE | ApRequest::CREATE_ON_INIT => Some(aligned(request.info2)?),
        ApRequest::DESTROY => None,
        _ => return Err(Malformed::INVALID_INPUT),
    };
    let vmpl = Vmpl::new(request.info1 >> 16 & 0xffff).ok_or(Malformed::INVALID_INPUT)?;
    Ok(ApCreation { apic_id: (request.info1 >> 32) as u32, vmpl, action, vmsa })
}

/// RAX is the size of the buffer in pages, and one is enough. The list starts with its length.
pub fn list_apic_ids(server: &impl Server, request: &mut Request) -> Result<(), Malformed> {
    let pages = request.get(Field::Rax)?;
    request.set(Field::Rax, pages.max(1));
    if pages == 0 {
        return Ok(());
    }
    let start = aligned(request.info1)?.start();
    let words = [server.apic_ids().count() as u32].into_iter().chain(server.apic_ids());
    let mut places = (0..PAGE_SIZE as u64).step_by(4).map(|offset| Gpa(start.0 + offset)).zip(words);
    places
        .try_for_each(|(place, word)| server.write_shared(place, word.as_bytes()))
        .ok_or(Malformed::INVALID_INPUT)
}
