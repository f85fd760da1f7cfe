//! Pages that move between L1 and `keyed` guests, and what the SVSM endorses.

use crate::commands::status;
use crate::{firmware, running, svsm};
use snp_abi::digest::PageType;
use snp_abi::firmware::{
    Command, DebugCommand, FinishFlags, GuestRequest, GuestState, LaunchFinish, LaunchStart, LaunchUpdate,
    Status,
};
use snp_abi::keyed::{GuestKind, Statement};
use snp_abi::nested::NestedCall;
use snp_abi::nested_snp::RmpEntry;
use snp_abi::report::GuestPolicy;
use snp_abi::svsm::SvsmStatus;
use snp_abi::{Gpa, PAGE_SIZE, Page, PageSize};
use std::cell::Cell;
use std::ops::Range;
use svsm_model::{Event, Guest, L1, Operation, Options, Party, Refusal, Registers, Vm, address, secret_word};

const CONTEXT: u64 = 120;
const POLICY: GuestPolicy = GuestPolicy(0x30000);

/// Two 2 MiB pages. The last 4 KiB become the real AMD-SP's.
const WINDOW: Range<u64> = 512..1536;

fn machine() -> Vm {
    Vm::boot(Options { nested_snp: true, ..Options::default() })
}

fn start(l1: L1<'_>, context: u64, policy: GuestPolicy) -> Result<(), Refusal> {
    l1.command(
        Command::LAUNCH_START,
        &LaunchStart { context: address(context), policy, ..Default::default() },
    )
}

fn finish(l1: L1<'_>, context: u64) -> Result<(), Refusal> {
    l1.command(Command::LAUNCH_FINISH, &LaunchFinish { context: address(context), ..Default::default() })
}

fn launch(l1: L1<'_>, context: u64, window: Range<u64>) {
    l1.create(context, GuestKind::KEYED).unwrap();
    l1.give(context, window).unwrap();
    start(l1, context, POLICY).unwrap();
    finish(l1, context).unwrap();
}

fn decommission(l1: L1<'_>) -> Result<(), Refusal> {
    l1.command(Command::DECOMMISSION, &address(CONTEXT))
}

/// A running guest with secrets in a 2 MiB page, a 4 KiB page, and one that its launch never took.
fn busy_guest(vm: &Vm) {
    vm.cpu(0).validate(WINDOW).unwrap();
    launch(vm.cpu(0), CONTEXT, WINDOW);
    let mut hardware = vm.hardware();
    assert!(hardware.assign_to_keyed(0, 512, RmpEntry::guest(1, Gpa(0), PageSize::Size2M)));
    assert!(hardware.assign_to_keyed(0, 1030, RmpEntry::guest(1, Gpa(0x20_0000), PageSize::Size4K)));
    assert!(hardware.assign_to_keyed(0, 1100, RmpEntry::pre_guest(1, Gpa(0x20_1000), PageSize::Size4K)));
}

fn assert_zeroed(l1: L1<'_>, pages: Range<u64>) {
    pages.for_each(|page| assert!(l1.read::<Page>(address(page)) == Some([0; PAGE_SIZE]), "page {page}"));
}

#[test]
fn pages_leave_invalid_and_return_valid_and_zeroed() {
    let vm = machine();
    let l1 = vm.cpu(0);
    busy_guest(&vm);
    assert!(WINDOW.into_iter().all(|page| l1.read::<u64>(secret_word(page)).is_none()));
    assert_eq!(l1.take(WINDOW), svsm(SvsmStatus::INVALID_ADDRESS));

    decommission(l1).unwrap();
    assert!(vm.hardware().outside.assigned.is_empty() && vm.hardware().outside.contexts.is_empty());
    assert_eq!(l1.read::<u64>(secret_word(512)), None);
    l1.take(WINDOW).unwrap();
    l1.take(CONTEXT..CONTEXT + 1).unwrap();
    assert_zeroed(l1, WINDOW);
    assert_zeroed(l1, CONTEXT..CONTEXT + 1);
    assert_eq!(vm.hardware().entry(1030).unwrap().size, PageSize::Size2M);
}

#[test]
fn pages_given_invalid_return_invalid_and_are_zeroed_when_validated() {
    let vm = machine();
    let l1 = vm.cpu(0);
    launch(l1, CONTEXT, 200..204);
    assert!(vm.hardware().assign_to_keyed(0, 200, RmpEntry::guest(1, Gpa(0), PageSize::Size4K)));
    decommission(l1).unwrap();
    l1.take(200..204).unwrap();
    assert_eq!(l1.read::<u64>(secret_word(200)), None);
    l1.validate(200..204).unwrap();
    assert_zeroed(l1, 200..204);
}

#[test]
fn the_svsm_never_touches_a_lent_page_for_l1() {
    let vm = machine();
    busy_guest(&vm);
    let untouched = |event: Event<'_>| {
        if let Event::Before(operation, page) = event {
            assert!(!WINDOW.contains(&page), "{operation:?} on page {page}");
        }
    };
    let l1 = vm.cpu(0).with(&untouched);
    let refused = svsm(SvsmStatus::INVALID_ADDRESS);
    assert_eq!(l1.pvalidate(512, PageSize::Size2M, true), refused);
    assert_eq!(l1.pvalidate(1030, PageSize::Size4K, true), refused);
    assert_eq!(l1.deposit(1030, PageSize::Size4K), refused);
    for (context, kind) in [(121, GuestKind::VMPL), (122, GuestKind::KEYED)] {
        assert_eq!(l1.create(1030, kind), firmware(Status::INVALID_PAGE_STATE));
        l1.create(context, kind).unwrap();
        assert_eq!(l1.give(context, 1030..1031), refused);
    }
    let read = DebugCommand { context: address(CONTEXT), source: address(512), destination: address(100) };
    assert_eq!(l1.command(Command::DBG_DECRYPT, &read), firmware(Status::UNSUPPORTED));
}

#[test]
fn only_l1s_own_pages_can_be_lent() {
    let vm = machine();
    let l1 = vm.cpu(0);
    let other = running(l1, 0);
    l1.create(CONTEXT, GuestKind::KEYED).unwrap();
    for page in [other.base, other.context, CONTEXT, vm.svsm_page(), vm.cpu(1).vmsa] {
        assert_eq!(l1.give(CONTEXT, page..page + 1), svsm(SvsmStatus::INVALID_ADDRESS), "page {page}");
    }
    other.work(l1).unwrap();
}

#[test]
fn a_page_that_the_host_hides_as_it_leaves_is_never_validated_again() {
    let vm = machine();
    let l1 = vm.cpu(0);
    l1.write(secret_word(100), &Party::L1.secret());
    l1.create(CONTEXT, GuestKind::KEYED).unwrap();
    let hide = |event: Event<'_>| {
        if let Event::Before(Operation::Pvalidate, 100) = event {
            vm.hardware().hide(100);
        }
    };
    assert_eq!(l1.with(&hide).give(CONTEXT, 100..101), svsm(SvsmStatus::INVALID_ADDRESS));
    decommission(l1).unwrap();
    assert_eq!(l1.take(100..101), svsm(SvsmStatus::INVALID_ADDRESS));
    assert_eq!(l1.pvalidate(100, PageSize::Size4K, true), svsm(SvsmStatus::INVALID_ADDRESS));
}

#[test]
fn a_page_that_the_host_replaces_while_it_is_away_returns_zeroed() {
    let vm = machine();
    let l1 = vm.cpu(0);
    launch(l1, CONTEXT, 100..104);
    decommission(l1).unwrap();
    vm.hardware().hide(100);
    l1.take(100..104).unwrap();
    assert_zeroed(l1, 100..104);
    vm.hardware().replay(100);
    assert_eq!(l1.read::<u64>(secret_word(100)), None);
}

#[test]
fn a_teardown_waits_for_running_vcpus_and_for_the_amd_sp() {
    let vm = machine();
    let l1 = vm.cpu(0);
    busy_guest(&vm);
    vm.hardware().outside.running.insert(1030);
    vm.set_amd_sp_answers(false);
    assert_eq!(decommission(l1), firmware(Status::HWERROR_PLATFORM));
    vm.set_amd_sp_answers(true);
    assert_eq!(decommission(l1), svsm(SvsmStatus::BUSY));
    assert_eq!(l1.take(1030..1031), svsm(SvsmStatus::INVALID_ADDRESS));
    assert_eq!(l1.endorse(CONTEXT), svsm(SvsmStatus::INVALID_REQUEST));
    vm.hardware().outside.running.clear();
    decommission(l1).unwrap();
    l1.take(WINDOW).unwrap();
    assert_zeroed(l1, WINDOW);
}

#[test]
fn only_a_finished_keyed_launch_is_endorsed() {
    let vm = machine();
    let l1 = vm.cpu(0);
    assert_eq!(l1.endorse(running(l1, 0).context), svsm(SvsmStatus::INVALID_PARAMETER));
    assert_eq!(l1.endorse(CONTEXT), svsm(SvsmStatus::INVALID_PARAMETER));
    l1.create(CONTEXT, GuestKind::KEYED).unwrap();
    assert_eq!(start(l1, CONTEXT, POLICY), firmware(Status::INVALID_CONFIG));
    l1.give(CONTEXT, 100..104).unwrap();
    assert_eq!(start(l1, CONTEXT, GuestPolicy(0)), firmware(Status::INVALID_PARAM));
    start(l1, CONTEXT, POLICY).unwrap();
    assert_eq!(l1.give(CONTEXT, 104..105), svsm(SvsmStatus::INVALID_REQUEST));
    assert_eq!(l1.endorse(CONTEXT), svsm(SvsmStatus::INVALID_REQUEST));

    let update = |page| {
        let update = LaunchUpdate::new(address(CONTEXT), address(page), PageSize::Size4K, PageType::NORMAL);
        l1.command(Command::LAUNCH_UPDATE, &update)
    };
    assert_eq!((update(100), update(104)), (Ok(()), firmware(Status::INVALID_PAGE_OWNER)));
    finish(l1, CONTEXT).unwrap();
    launch(l1, 121, 104..108);
    for (context, asid) in [(CONTEXT, 1), (121, 2)] {
        let Statement { tag, policy, report_id, .. } = l1.endorse(context).unwrap().statement;
        assert_eq!((tag, policy, report_id), (Statement::TAG, POLICY, [asid; 32]));
    }
}

#[test]
fn guest_requests_pass_through_unopened() {
    let vm = machine();
    let l1 = vm.cpu(0);
    launch(l1, CONTEXT, 100..104);
    let [request, response] = [0, 1].map(|index| address(l1.scratch(index)));
    l1.write(request, &[0x0fu8; PAGE_SIZE]);
    l1.command(Command::GUEST_REQUEST, &GuestRequest { context: address(CONTEXT), request, response })
        .unwrap();
    assert_eq!(l1.read(response), Some([0xf0u8; PAGE_SIZE]));
}

#[test]
fn the_kind_must_be_one_that_the_host_offers() {
    assert_eq!(Vm::default().cpu(0).create(CONTEXT, GuestKind::KEYED), firmware(Status::UNSUPPORTED));
    assert_eq!(machine().cpu(0).create(CONTEXT, GuestKind(2)), firmware(Status::INVALID_PARAM));
}

#[test]
fn the_calls_for_vmpl_guests_refuse_a_keyed_context() {
    let vm = machine();
    let l1 = vm.cpu(0);
    l1.create(CONTEXT, GuestKind::KEYED).unwrap();
    l1.give(CONTEXT, 100..104).unwrap();
    let refuses = |call, r8| {
        let result = l1.call(Registers::nested(call, [address(CONTEXT).0, address(100).0, r8]));
        assert_eq!(result, svsm(SvsmStatus::INVALID_PARAMETER), "{call}");
    };
    start(l1, CONTEXT, POLICY | GuestPolicy::DEBUG).unwrap();
    refuses(NestedCall::LAUNCH_MEMORY, 1);
    finish(l1, CONTEXT).unwrap();
    for call in [NestedCall::RUN_VCPU, NestedCall::BEGIN_RUN, NestedCall::END_RUN] {
        refuses(call, address(l1.scratch(0)).0);
    }
    for call in [
        NestedCall::ACQUIRE_VCPU,
        NestedCall::SERVE_VCPU,
        NestedCall::RELEASE_VCPU,
        NestedCall::SHARE_MEMORY,
        NestedCall::UNSHARE_MEMORY,
        NestedCall::SET_ACCESS,
        NestedCall::TRAP_VCPU,
    ] {
        refuses(call, 1);
    }
}

#[test]
fn after_a_refused_start_a_keyed_guest_takes_neither_memory_nor_pages() {
    let vm = machine();
    let l1 = vm.cpu(0);
    l1.create(CONTEXT, GuestKind::KEYED).unwrap();
    l1.give(CONTEXT, 100..104).unwrap();
    assert_eq!(start(l1, CONTEXT, GuestPolicy(0)), firmware(Status::INVALID_PARAM));
    assert_eq!(l1.give(CONTEXT, 104..105), svsm(SvsmStatus::INVALID_REQUEST));
    let update = LaunchUpdate::new(address(CONTEXT), address(100), PageSize::Size4K, PageType::NORMAL);
    assert_eq!(l1.command(Command::LAUNCH_UPDATE, &update), firmware(Status::INVALID_GUEST_STATE));
    assert_eq!(finish(l1, CONTEXT), firmware(Status::INVALID_GUEST_STATE));
    start(l1, CONTEXT, POLICY).unwrap();
    assert_eq!(start(l1, CONTEXT, POLICY), firmware(Status::INVALID_GUEST_STATE));
}

#[test]
fn the_amd_sp_gets_copies_of_an_id_block_and_never_l1s_addresses() {
    for flags in [FinishFlags::empty(), FinishFlags::ID_BLOCK] {
        let vm = machine();
        let l1 = vm.cpu(0);
        l1.create(CONTEXT, GuestKind::KEYED).and(l1.give(CONTEXT, 100..104)).unwrap();
        start(l1, CONTEXT, POLICY).unwrap();
        let [context, id_block, id_auth] = [CONTEXT, Vm::FREE, Vm::FREE + 1].map(address);
        let finish = LaunchFinish { context, id_block, id_auth, flags, ..Default::default() };
        assert_eq!(l1.command(Command::LAUNCH_FINISH, &finish), Ok(()));
    }
}

#[test]
fn the_status_is_the_real_amd_sps_once_that_knows_the_guest() {
    let vm = machine();
    let l1 = vm.cpu(0);
    let guest = Guest { context: CONTEXT, ..Guest::new(0) };
    let found = || status(l1, &guest).map(|status| (status.state, status.asid));
    l1.create(CONTEXT, GuestKind::KEYED).and(l1.give(CONTEXT, 100..104)).unwrap();
    assert_eq!(found(), Ok((GuestState::INIT, 0)));
    start(l1, CONTEXT, POLICY).and(finish(l1, CONTEXT)).unwrap();
    assert_eq!(found(), Ok((GuestState::RUNNING, 1)));
}

fn requests_to_host(l1: L1<'_>, call: impl FnOnce(L1<'_>) -> Result<(), Refusal>) -> u32 {
    let requests = Cell::new(0);
    let count = |event: Event<'_>| {
        requests.set(requests.get() + u32::from(matches!(event, Event::Before(Operation::AskHost, _))));
    };
    call(L1::with(l1, &count)).unwrap();
    requests.get()
}

#[test]
fn the_host_is_asked_only_for_a_page_that_l1_gave_invalid_and_that_its_guest_cannot_ask_for() {
    for (nested_snp, page, requests) in [(true, 200, 1), (true, 100, 0), (false, 200, 0)] {
        let vm = Vm::boot(Options { nested_snp, ..Options::default() });
        let guest = Guest { more: page..page + 1, ..Guest::new(0) };
        guest.launch(vm.cpu(0)).unwrap();
        assert_eq!(
            requests_to_host(vm.cpu(0), |l1| guest.pvalidate(l1, page, PageSize::Size4K, true)),
            requests
        );
    }
}

#[test]
fn a_teardown_takes_2_mib_from_the_guest_in_one_request() {
    let requests = |window: Range<u64>| {
        let vm = machine();
        launch(vm.cpu(0), CONTEXT, window);
        requests_to_host(vm.cpu(0), decommission)
    };
    assert_eq!(requests(512..1025), requests(1024..1025) + 1);
}

#[test]
fn a_teardown_lets_go_of_the_lock_when_many_pages_each_take_requests() {
    let vm = machine();
    let l1 = vm.cpu(0);
    launch(l1, CONTEXT, WINDOW);
    for page in 512..600 {
        assert!(vm.hardware().assign_to_keyed(0, page, RmpEntry::pre_guest(1, Gpa(0), PageSize::Size4K)));
    }
    l1.write(address(l1.buffer()), &address(CONTEXT));
    let call =
        Registers::nested(NestedCall::COMMAND, [Command::DECOMMISSION.0.into(), address(l1.buffer()).0, 0]);
    assert_eq!(l1.call_once(call).map(Registers::status), Ok(SvsmStatus::INCOMPLETE));
    assert_eq!(decommission(l1).and(l1.take(WINDOW)), Ok(()));
}
