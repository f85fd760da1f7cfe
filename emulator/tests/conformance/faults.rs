//! Each fault happens as the guest would see it on a real host, is counted, and comes again with its seed.

use crate::run::{Host, Run};
use conformance::layout::{FREE, shared, vmsa_of};
use conformance::{Guest, Program};
use emulator::Fault;
use snp_abi::PageSize::{Size2M, Size4K};
use snp_abi::Vmpl::{Vmpl0, Vmpl1};
use snp_abi::ghcb::{
    ExitCode, Field, HypervisorFeatures, Malformed, MsrCode, PageOperation, PageStateEntry, REPLY_MALFORMED,
    VC_PAGE_NOT_VALIDATED, msr_page_state, msr_run_vmpl,
};
use snp_abi::rmp::RmpStatus;
use snp_abi::vmsa::Vmsa;
use snp_abi::{Gpa, PageSize};
use std::mem::offset_of;
use zerocopy::IntoBytes;

const FEATURES: u64 = MsrCode::FEATURES_REQUEST.with(0);

/// Runs `guest` on a host with one fault. The trace must show as many acts as were counted.
#[track_caller]
fn check(guest: &Guest, fault: Fault, odds: u32, seed: u64) -> Run {
    let mut host = Host { traces: true, ..Host::default() };
    host.faults.set(fault, odds);
    host.faults.seed = seed;
    let run = host.check(guest);
    assert_eq!(run.trace.matches(&format!(": fault {}: ", fault.name())).count() as u64, run.acts[&fault]);
    assert_eq!(run.acts.values().sum::<u64>(), run.acts[&fault]);
    run
}

/// A report would be made of requests, and so of further occasions.
fn halting(mut guest: Guest) -> Guest {
    guest.programs[0].rest();
    guest.ends_with("every vCPU has halted")
}

/// Asks for `count` pages from [`FREE`] on, of which `done` are done. Returns the header for no further progress.
#[track_caller]
fn make_private(program: &mut Program, size: PageSize, count: u64, done: u64) -> u64 {
    let header = (count - 1) << 16 | done;
    let entry =
        |index| PageStateEntry::new(Gpa(FREE + index * size.bytes()).frame(), size, PageOperation::PRIVATE);
    let list: Vec<_> = [header].into_iter().chain((0..count).map(|index| entry(index).bits)).collect();
    let fields =
        [(Field::ExitCode, ExitCode::PAGE_STATE_CHANGE.0), (Field::ExitInfo1, 0), (Field::ExitInfo2, 0)];
    program.raw_request(&fields, list.as_bytes());
    header
}

#[test]
fn a_large_page_is_made_of_small_entries() {
    let mut guest = Guest::new();
    let program = &mut guest.programs[0];
    make_private(program, Size2M, 1, 0);
    program.reply(Field::ExitInfo2).gives(0u64);
    program.pvalidate(FREE, Size2M, true).gives(RmpStatus::FAIL_SIZEMISMATCH.0);
    program.pvalidate(FREE + 0x1f_f000, Size4K, true).gives(0u64).carry(false);
    assert_eq!(check(&halting(guest), Fault::SmallPages, 1, 0).acts[&Fault::SmallPages], 1);
}

/// An SW_EXITINFO2 of 0 with entries left means "interrupted, try again" (56421 section 4.1.6).
#[test]
fn a_list_of_page_state_changes_is_left_half_done_but_gets_on() {
    let mut guest = Guest::new();
    let program = &mut guest.programs[0];
    for (done, progress) in [(0, 0), (0, 1), (1, 1)] {
        let header = make_private(program, Size4K, 2, done);
        program.reply(Field::ExitInfo2).gives(0u64);
        program.scratch().gives(header + progress);
    }
    let run = check(&halting(guest), Fault::PartialPageStates, 1, 0);
    assert_eq!(run.trace.matches("is now private").count(), 2);
}

/// KVM answers with VMGEXIT_PSC_ERROR_GENERIC when QEMU fails.
#[test]
fn a_refused_page_state_change_changes_nothing() {
    let mut guest = Guest::new();
    let program = &mut guest.programs[0];
    program.store(shared(FREE), 7);
    let header = make_private(program, Size4K, 1, 0);
    program.reply(Field::ExitInfo2).gives(0x100u64 << 32);
    program.scratch().gives(header);
    let request = msr_page_state(Gpa(FREE).frame(), PageOperation::PRIVATE);
    program.msr_request(request).answers(MsrCode::PAGE_STATE_RESPONSE.with(1 << 20));
    program.load(shared(FREE)).gives(7u64);
    assert_eq!(check(&halting(guest), Fault::RefusedPageStates, 1, 0).acts[&Fault::RefusedPageStates], 2);
}

#[test]
fn a_seed_fixes_which_requests_find_the_host_busy() {
    let mut guest = Guest::new();
    for _ in 0..24 {
        guest.programs[0].request(ExitCode::GUEST_REQUEST, [FREE, FREE + 0x1000], &[]);
        guest.programs[0].reply(Field::ExitInfo2);
    }
    let guest = halting(guest);
    let [first, again, other] = [1, 1, 2].map(|seed| check(&guest, Fault::Busy, 2, seed));
    let busy = first.outcomes[0].iter().filter(|outcome| outcome.rax == 2 << 32).count() as u64;
    assert!((4..=20).contains(&busy) && busy == first.acts[&Fault::Busy], "{busy}");
    assert!(first.outcomes == again.outcomes && first.outcomes != other.outcomes);
}

#[test]
fn vmpl0_is_entered_unasked_and_its_guest_goes_on_afterwards() {
    const INTERRUPT: u64 = 0x60;
    let mut guest = Guest::with_planes(&[Vmpl1]);
    let [svsm, l1, ..] = &mut guest.programs;
    // Once after each of WRMSR, VMGEXIT and RDMSR.
    for _ in 0..3 {
        svsm.run(Vmpl1);
        svsm.load(vmsa_of(Vmpl1) + offset_of!(Vmsa, guest_exit_code) as u64).gives(INTERRUPT);
    }
    svsm.run(Vmpl1).never_completes();
    l1.msr_request(MsrCode::PREFERRED_GHCB_REQUEST.with(0))
        .answers(MsrCode::PREFERRED_GHCB_RESPONSE.with((1 << 52) - 1));
    l1.rest();
    assert_eq!(check(&halting(guest), Fault::SpuriousEntries, 1, 0).acts[&Fault::SpuriousEntries], 3);
}

#[test]
fn a_missing_feature_is_neither_announced_nor_served() {
    use HypervisorFeatures as Has;
    let mut guest = Guest::new();
    let program = &mut guest.programs[0];
    program.msr_request(FEATURES).answers(MsrCode::FEATURES_RESPONSE.with(Has::SNP.0));
    for code in [ExitCode::AP_CREATION, ExitCode::HV_DOORBELL, ExitCode::APIC_ID_LIST, ExitCode::RUN_VMPL] {
        program.request(code, [0; 2], &[(Field::Rax, 0)]);
        program.reply(Field::ExitInfo1).gives(REPLY_MALFORMED);
        program.reply(Field::ExitInfo2).gives(Malformed::INVALID_EVENT.0);
    }
    program.run(Vmpl0).answers(msr_run_vmpl(Vmpl0));
    let host = Host { withheld_features: (Has::all() - Has::SNP).0, ..Host::default() };
    assert_eq!(host.check(&halting(guest)).acts[&Fault::MissingFeature], 6);
}

/// A guest that validates 4 MiB, gives the host one occasion, and then reads each page in its last step.
fn reading() -> Guest {
    let each_page = |instruction: &[u8]| {
        // mov rbx, rax; again: mov rax, rbx; the instruction; add rbx, 0x1000; cmp rbx, end; jne again
        let end = (FREE + (4 << 20)) as u32;
        let next = [&[0x48, 0x81, 0xc3, 0, 0x10, 0, 0, 0x48, 0x81, 0xfb], end.as_bytes()].concat();
        let body = [&[0x48, 0x89, 0xd8], instruction, &next].concat();
        [&[0x48, 0x89, 0xc3], &body[..], &[0x75, (body.len() as u8 + 2).wrapping_neg()]].concat()
    };
    let mut guest = Guest::new();
    let program = &mut guest.programs[0];
    program.step(&each_page(&[0xf2, 0x0f, 0x01, 0xff]), [FREE, 0, 1]).gives(0u64);
    program.msr_request(FEATURES);
    // mov cl, [rax]
    program.step(&each_page(&[0x8a, 0x08]), [FREE, 0, 0]);
    guest
}

#[test]
fn the_rmp_stops_a_read_of_a_swapped_page_and_a_seed_fixes_which() {
    let mut guest = reading().ends_with("the page is assigned at another address");
    guest.programs[0].steps.last_mut().unwrap().never_completes();
    let [first, again, other] = [1, 1, 2].map(|seed| check(&guest, Fault::SwappedPages, 1, seed));
    let swap = first.trace.lines().find(|line| line.contains("swaps")).unwrap();
    let mut pages = swap.split(' ').filter(|word| word.starts_with("0x"));
    assert!(pages.any(|page| first.ending.contains(&format!("tried to read page {page}:"))), "{swap}");
    assert!(first.trace == again.trace && first.ending != other.ending);
}

#[test]
fn a_replaced_page_is_no_longer_validated() {
    let mut guest = reading();
    guest.programs[0].steps.last_mut().unwrap().raises(29, VC_PAGE_NOT_VALIDATED);
    let run = check(&halting(guest), Fault::ReplacedPages, 1, 1);
    let page = run.outcomes[0].last().unwrap().rax;
    assert!(run.trace.contains(&format!("replaces {page:#x}\n")), "{page:#x}");
}
