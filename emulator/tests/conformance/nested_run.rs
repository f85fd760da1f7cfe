//! Nested run, line by line of docs/reference/host-contract.md.

use crate::run::check;
use conformance::layout::{FREE, IMAGE, shared, vmsa_of};
use conformance::{Guest, Program};
use snp_abi::PageSize::Size4K;
use snp_abi::Vmpl::{Vmpl0, Vmpl1, Vmpl2};
use snp_abi::ghcb::{ExitCode, Field, MsrCode, msr_run_vmpl};
use snp_abi::nested_run::{Range, RunBlock, RunStatus, VERSION, exit, request};
use snp_abi::{Gpa, Permissions};
use std::mem::offset_of;
use zerocopy::IntoBytes;

pub const BLOCK: u64 = 0x60_0000;
pub const RUN: u64 = request(Gpa(BLOCK).frame());

macro_rules! field {
    ($name:ident) => {
        shared(BLOCK + offset_of!(RunBlock, $name) as u64)
    };
}

pub(crate) use field;

pub fn status(status: RunStatus) -> u64 {
    MsrCode::NESTED_RUN_RESPONSE.with(u64::from(status.0) << 20)
}

#[track_caller]
pub fn run_until(l1: &mut Program, code: ExitCode) {
    l1.msr_request(RUN).answers(status(RunStatus::RAN));
    l1.load(field!(exit)).gives(code.0);
}

/// L1 is about to run, and its guest's one range is the image. The guest has permissions for `FREE` too.
fn guest() -> Guest {
    let mut guest = Guest::new();
    guest.nested = true;
    let mut block =
        RunBlock { version: VERSION, vmsa: Gpa(vmsa_of(Vmpl2)), range_count: 1, ..RunBlock::default() };
    let start = Gpa(IMAGE.start);
    block.ranges[0] = Range { guest: start, l1: start, pages: (IMAGE.end - IMAGE.start) >> 12 };
    guest.shared.push((BLOCK, block.as_bytes().to_vec()));
    guest.attach(Vmpl1);
    guest.enable(Vmpl2);
    let svsm = &mut guest.programs[0];
    svsm.msr_request(RUN).answers(status(RunStatus::WRONG_CALLER));
    svsm.pvalidate(FREE, Size4K, true);
    svsm.rmpadjust(FREE, Vmpl2, Permissions::all(), false);
    svsm.msr_request(msr_run_vmpl(Vmpl1)).never_completes();
    guest
}

#[test]
fn exits_go_to_l1_and_events_to_the_guest() {
    let mut guest = guest();
    let [_, l1, l2, _] = &mut guest.programs;
    l1.msr_request(MsrCode::FEATURES_REQUEST.with(0)).answers(3 << 60 | 0x37081);
    l2.msr_request(MsrCode::TERMINATE.with(0)).answers(0x1234);
    run_until(l1, exit::VMGEXIT);
    l1.load(field!(ghcb_msr)).gives(MsrCode::TERMINATE.with(0));
    l1.store(field!(ghcb_msr), 0x1234);

    l1.store(field!(interrupt), 0x30);
    l2.halt();
    run_until(l1, exit::HLT);
    l1.load(field!(interrupt)).gives(0x30u64);
    l2.step(&[0xfb, 0x90, 0x90], [0; 3]).raises(0x30, 0);
    l2.halt().raises(6, 0);
    run_until(l1, exit::HLT);
    // Delivered, and IF is set.
    l1.load(field!(interrupt)).gives(1u64 << 32);
    l1.store(field!(event), 0x8000_0306);

    l2.load(shared(BLOCK)).raises(29, ExitCode::NESTED_PAGE_FAULT.0);
    l2.store(FREE, 0).never_completes();
    run_until(l1, exit::FAULT);
    l1.load(field!(info1)).gives(1u64 << 34 | 2);
    l1.load(field!(info2)).gives(FREE);
    check(&guest.finishes_at(Vmpl1));
}

#[test]
fn an_interrupt_for_l1_ends_the_run() {
    let mut guest = guest();
    let [_, l1, l2, _] = &mut guest.programs;
    // The x2APIC, enabled, with its timer at 100 ms.
    for (msr, value) in
        [(0x1b, 0xfee0_0d00), (0x80f, 0x1ff), (0x83e, 0xb), (0x832, 0x31), (0x838, 100_000_000)]
    {
        l1.request(ExitCode::MSR, [1, 0], &[(Field::Rcx, msr), (Field::Rax, value), (Field::Rdx, 0)]);
    }
    l2.spin().never_completes();
    run_until(l1, exit::INTERRUPT);
    l1.step(&[0xfb, 0x90, 0x90], [0; 3]).raises(0x31, 0);
    check(&guest.finishes_at(Vmpl1));
}

#[test]
fn a_bad_request_harms_nobody() {
    let mut guest = guest();
    let l1 = &mut guest.programs[1];
    for vmsa in [vmsa_of(Vmpl0), vmsa_of(Vmpl1), vmsa_of(Vmpl2) + 8, 0x3000_0000] {
        l1.store(field!(vmsa), vmsa);
        l1.store(field!(exit), 0);
        run_until(l1, exit::INVALID);
    }
    l1.store(field!(ranges) + 16, 1 << 20);
    l1.msr_request(RUN).answers(status(RunStatus::BAD_RANGES));
    l1.store(field!(version), 2);
    l1.msr_request(RUN).answers(status(RunStatus::BAD_BLOCK));
    l1.msr_request(request(Gpa(FREE).frame())).answers(status(RunStatus::BAD_BLOCK));
    check(&guest.finishes_at(Vmpl1));
}

#[test]
fn the_standard_profile_does_not_know_the_request() {
    let mut guest = Guest::new();
    guest.programs[0].msr_request(RUN).answers(RUN);
    check(&guest.finishes_at(Vmpl0));
}
