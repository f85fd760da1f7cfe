//! Nested SNP: L1 launches and runs a guest that has its own ASID.

use crate::host::REFUSED_POLICIES;
use crate::nested_run::{BLOCK, RUN, field, run_until, status};
use crate::run::check;
use conformance::Guest;
use conformance::layout::{IMAGE, INNER, shared};
use snp_abi::PageSize::{Size2M, Size4K};
use snp_abi::Vmpl::{Vmpl0, Vmpl1};
use snp_abi::digest::{LaunchDigest, PageType};
use snp_abi::firmware::{
    Activate, Command, HostReportRequest, LaunchFinish, LaunchStart, LaunchUpdate, Status,
};
use snp_abi::ghcb::{MsrCode, msr_run_vmpl};
use snp_abi::message::ReportResponse;
use snp_abi::nested_run::{Range, RunBlock, RunStatus, VERSION, exit};
use snp_abi::nested_snp::{self, Call, CallBlock, RmpEntry};
use snp_abi::report::GuestPolicy;
use snp_abi::rmp::RmpStatus;
use snp_abi::vmsa::LAUNCH_VMSA_GPA;
use snp_abi::{Gpa, HUGE_PAGE_SIZE, PAGE_SIZE};
use std::mem::offset_of;
use zerocopy::{Immutable, IntoBytes};

const ASID: u32 = 5;
const CONTEXT: Gpa = Gpa(0x70_0000);
const VMSA: Gpa = Gpa(0x70_1000);
const REPORT: Gpa = Gpa(0x70_2000);
const SCRATCH: u64 = 0x71_0000;
/// The guest's second 2 MiB, which it has to validate.
const HEAP: Gpa = Gpa(0x20_0000);
const HEAP_IN_L1: Gpa = Gpa(INNER + HEAP.0);

struct Hypervisor(Guest);

impl Hypervisor {
    fn share(&mut self, bytes: &[u8]) -> Gpa {
        let address = SCRATCH + (self.0.shared.len() * PAGE_SIZE) as u64;
        self.0.shared.push((address, [bytes, &[0; PAGE_SIZE]].concat()));
        Gpa(address)
    }

    fn command(&mut self, command: Command, buffer: impl IntoBytes + Immutable) -> Call {
        Call::command(command, self.share(buffer.as_bytes()))
    }

    /// All calls but the last must succeed, and that must give `status`.
    #[track_caller]
    fn call(&mut self, calls: &[Call], status: u32) {
        let mut block =
            CallBlock { version: nested_snp::VERSION, count: calls.len() as u32, ..Default::default() };
        block.calls[..calls.len()].copy_from_slice(calls);
        let address = self.share(block.as_bytes());
        let last = calls.len() - 1;
        let l1 = &mut self.0.programs[1];
        l1.msr_request(nested_snp::request(address.frame())).answers(MsrCode::NESTED_SNP_RESPONSE.with(0));
        l1.load(shared(address.0 + offset_of!(CallBlock, done) as u64))
            .gives((last + usize::from(status == 0)) as u64);
        l1.load(shared(address.0 + (offset_of!(CallBlock, calls) + last * size_of::<Call>()) as u64))
            .gives(u64::from(status) << 32 | u64::from(calls[last].operation));
    }

    /// L1 runs, on a host with the `nested` profile.
    fn new() -> Self {
        let mut hypervisor = Self(Guest::new());
        hypervisor.0.nested = true;
        hypervisor.0.attach(Vmpl1);
        hypervisor.0.programs[0].msr_request(msr_run_vmpl(Vmpl1)).never_completes();
        hypervisor
    }

    /// L1 has launched `inner`, whose first 2 MiB is one page, and has checked the digest.
    fn launch(inner: Guest) -> Self {
        let mut hypervisor = Self::new();
        let mut block =
            RunBlock { version: VERSION, asid: ASID, vmsa: VMSA, range_count: 1, ..Default::default() };
        block.ranges[0] = Range { guest: Gpa(0), l1: Gpa(INNER), pages: 1024 };
        let mut memory = inner.memory();
        let vmsa = inner.vmsa(Vmpl0);
        memory.resize(HUGE_PAGE_SIZE, 0);
        hypervisor.0.shared.extend([(BLOCK, block.as_bytes().to_vec()), (VMSA.0, vmsa.as_bytes().to_vec())]);
        hypervisor.0.inner = Some(Box::new(inner));

        let start =
            LaunchStart { context: CONTEXT, policy: igvm_images::DEFAULT_POLICY, ..Default::default() };
        let create = hypervisor.command(Command::GCTX_CREATE, CONTEXT);
        hypervisor.call(&[create], Status::INVALID_PAGE_STATE.0);
        let calls = [
            Call::rmpupdate(CONTEXT.frame(), RmpEntry::firmware()),
            create,
            hypervisor.command(Command::LAUNCH_START, start),
            hypervisor.command(Command::ACTIVATE, Activate { context: CONTEXT, asid: ASID, reserved: 0 }),
            Call::rmpupdate(Gpa(INNER).frame(), RmpEntry::pre_guest(ASID, Gpa(0), Size2M)),
            hypervisor.command(
                Command::LAUNCH_UPDATE,
                LaunchUpdate::new(CONTEXT, Gpa(INNER), Size2M, PageType::NORMAL),
            ),
            Call::rmpupdate(VMSA.frame(), RmpEntry::pre_guest(ASID, LAUNCH_VMSA_GPA, Size4K)),
            hypervisor
                .command(Command::LAUNCH_UPDATE, LaunchUpdate::new(CONTEXT, VMSA, Size4K, PageType::VMSA)),
        ];
        hypervisor.call(&calls, 0);
        hypervisor.0.programs[1].msr_request(RUN).answers(status(RunStatus::BAD_BLOCK));
        let request = HostReportRequest { length: 0x18, key_select: 0, context: CONTEXT, response: REPORT };
        let calls = [
            hypervisor
                .command(Command::LAUNCH_FINISH, LaunchFinish { context: CONTEXT, ..Default::default() }),
            hypervisor.command(Command::HV_REPORT_REQ, request),
        ];
        hypervisor.call(&calls, 0);

        let mut digest = LaunchDigest::default();
        for (page, frame) in memory.as_chunks().0.iter().zip(Gpa(0).frame().span(512)) {
            digest.extend(PageType::NORMAL, frame.start(), page);
        }
        digest.extend(PageType::VMSA, LAUNCH_VMSA_GPA, vmsa.as_bytes().try_into().unwrap());
        let measurement = shared(REPORT.0 + offset_of!(ReportResponse, report.measurement) as u64);
        hypervisor.0.programs[1]
            .load(measurement)
            .gives(u64::from_le_bytes(*digest.0.first_chunk().unwrap()));
        hypervisor
    }
}

#[test]
fn a_keyed_guest_is_vmpl0_in_memory_that_l1_assigns() {
    let mut inner = Guest::new();
    inner.programs[0].pvalidate(HEAP.0, Size4K, true).gives(0u64).carry(false);
    inner.programs[0].store(HEAP.0, 7);
    inner.programs[0].load(HEAP.0 + 0x1000).raises(29, 0x404);
    inner.programs[0].halt();
    inner.programs[0].load(HEAP.0).never_completes();
    let mut hypervisor = Hypervisor::launch(inner);

    run_until(&mut hypervisor.0.programs[1], exit::FAULT);
    hypervisor.0.programs[1].load(field!(info2)).gives(HEAP.0);
    hypervisor.call(&[Call::rmpupdate(HEAP_IN_L1.frame(), RmpEntry::guest(ASID, HEAP, Size2M))], 0);
    run_until(&mut hypervisor.0.programs[1], exit::FAULT);
    hypervisor.0.programs[1].load(field!(info1)).gives(1u64 << 35 | 1 << 34 | 1 << 31);
    hypervisor.call(&[Call::psmash(HEAP_IN_L1.frame())], 0);
    run_until(&mut hypervisor.0.programs[1], exit::HLT);

    hypervisor.call(&[Call::rmpupdate(HEAP_IN_L1.frame(), RmpEntry::hypervisor(Size4K))], 0);
    let l1 = &mut hypervisor.0.programs[1];
    l1.load(shared(HEAP_IN_L1.0)).gives(0xcccc_cccc_cccc_ccccu64);
    run_until(l1, exit::FAULT);
    // The guest has Restricted Injection.
    l1.store(field!(interrupt), 0x30);
    run_until(l1, exit::INVALID);
    l1.load(INNER).never_completes();
    check(&hypervisor.0.ends_with(
        "VMPL1 tried to read page 0x1000000: the page is assigned at another address, or to another",
    ));
}

/// AMD's published firmware answers POLICY_FAILURE to each, a clear bit 17 included.
#[test]
fn a_keyed_guest_gets_no_policy_that_the_host_refuses() {
    let mut hypervisor = Hypervisor::new();
    let create = hypervisor.command(Command::GCTX_CREATE, CONTEXT);
    hypervisor.call(&[Call::rmpupdate(CONTEXT.frame(), RmpEntry::firmware()), create], 0);
    let refused = REFUSED_POLICIES.map(|(policy, _)| (policy, Status::POLICY_FAILURE));
    for (policy, status) in refused.into_iter().chain([(0x1b_0137, Status::SUCCESS)]) {
        let start = LaunchStart { context: CONTEXT, policy: GuestPolicy(policy), ..Default::default() };
        let start = hypervisor.command(Command::LAUNCH_START, start);
        hypervisor.call(&[start], status.0);
    }
    check(&hypervisor.0.finishes_at(Vmpl1));
}

#[test]
fn the_rmp_and_the_amd_sp_refuse_misuse() {
    let mut hypervisor = Hypervisor::launch(Guest::new());
    let permission = RmpStatus::FAIL_PERMISSION.0;
    let input = RmpStatus::FAIL_INPUT.0;
    let own_page = Gpa(IMAGE.start).frame();
    let give_back = RmpEntry::hypervisor(Size4K);
    hypervisor.call(&[Call::rmpupdate(own_page, RmpEntry::guest(ASID, HEAP, Size4K))], permission);
    hypervisor.call(&[Call::rmpupdate(HEAP_IN_L1.frame(), RmpEntry::guest(ASID + 1, HEAP, Size4K))], input);
    hypervisor.call(&[Call::rmpupdate(CONTEXT.frame(), give_back)], permission);
    let reclaim = hypervisor.command(Command::PAGE_RECLAIM, CONTEXT);
    hypervisor.call(&[reclaim], Status::INVALID_PAGE_STATE.0);
    let late = hypervisor
        .command(Command::LAUNCH_UPDATE, LaunchUpdate::new(CONTEXT, HEAP_IN_L1, Size4K, PageType::ZERO));
    hypervisor.call(&[late], Status::INVALID_GUEST_STATE.0);
    // Under L1's own ASID, the VMSA is another guest's page.
    hypervisor.0.programs[1].store(field!(version), VERSION.into());
    hypervisor.0.programs[1].store(field!(range_count), 0);
    run_until(&mut hypervisor.0.programs[1], exit::INVALID);
    let decommission = hypervisor.command(Command::DECOMMISSION, CONTEXT);
    hypervisor.call(&[decommission, reclaim, Call::rmpupdate(CONTEXT.frame(), give_back)], 0);
    check(&hypervisor.0.finishes_at(Vmpl1));
}
