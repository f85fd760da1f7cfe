//! Many guests on two VMPLs.

use crate::commands::guest_count;
use crate::{one_vmpl, running, svsm};
use snp_abi::nested::NestedCall;
use snp_abi::svsm::SvsmStatus;
use snp_abi::{PageSize, Permissions, Vmpl};
use std::collections::HashSet;
use svsm_model::{Channel, Event, Guest, Operation, Options, Refusal, Vm, data_word};

#[test]
fn sixty_four_guests_keep_their_own_memory_and_measurements_with_no_heap() {
    let vm = Vm::boot(Options { record_heap: Some(0), ..Options::default() });
    let l1 = vm.cpu(0);
    l1.deposit(34, PageSize::Size4K).and(l1.validate(Vm::VALID..640)).unwrap();
    let guests: Vec<_> = (0..64).map(|number| running(l1, number)).collect();
    let mut measurements = HashSet::new();
    for guest in &guests {
        assert_eq!(
            guest.run(l1, |cpu| cpu.read(data_word(guest.page(Guest::DATA)))),
            Ok(Some(guest.code + 1))
        );
        let report = Channel::open(guest, l1).unwrap().report(l1, [0; 64]).unwrap();
        assert!(report.measurement == guest.true_measurement(&vm) && l1.vouches_for(&report).unwrap());
        measurements.insert(report.measurement);
    }
    assert_eq!((measurements.len(), guest_count(l1)), (64, 64));
}

#[test]
fn a_thousand_launches_leak_nothing() {
    // One deposited page is all the room there is for records, and it must come free each time.
    let vm = Vm::boot(Options { huge_pages: 1, record_heap: Some(0), ..Options::default() });
    let l1 = vm.cpu(0);
    let guest = Guest { context: 600, base: 601, ..Guest::new(0) };
    l1.validate(512..1024).unwrap();
    for _ in 0..1000 {
        l1.deposit(34, PageSize::Size4K)
            .and(guest.launch(l1))
            .and(guest.work(l1))
            .and(guest.destroy(l1))
            .unwrap();
        assert_eq!(l1.withdraw(), Ok(vec![34]));
    }
    assert_eq!(guest_count(l1), 0);
}

#[test]
fn running_out_of_room_fails_one_launch_and_leaves_the_others_running() {
    let vm = Vm::boot(Options { record_heap: Some(0), ..Options::default() });
    let l1 = vm.cpu(0);
    let late = Guest { more: 600..608, ..Guest::new(1) };
    let guest = running(l1, 0);
    assert_eq!(late.launch(l1), svsm(SvsmStatus::NEEDS_ONE_PAGE));
    assert_eq!(guest.work(l1), Ok(()));
    l1.deposit(34, PageSize::Size4K).and(l1.give(late.context, late.more.clone())).unwrap();
    assert_eq!(late.start(l1).and(late.update_all(l1)).and(late.finish(l1)).and(late.work(l1)), Ok(()));
}

#[test]
fn a_parked_guest_is_closed_to_every_vmpl() {
    let vm = one_vmpl();
    let l1 = vm.cpu(0);
    let first = running(vm.cpu(0), 0);
    let page = first.page(Guest::DATA);
    assert_eq!(first.run(l1, |cpu| cpu.share(page, Vmpl::Vmpl3, Permissions::READ)), Ok(true));
    assert_eq!(running(l1, 1).run(l1, |cpu| cpu.read::<u64>(data_word(page))), Ok(None));
    assert_eq!(vm.hardware().entry(page).unwrap().permissions[1..], [Permissions::empty(); 3]);
    assert_eq!(first.run(l1, |cpu| cpu.read(data_word(page))), Ok(Some(first.code + 1)));
}

#[test]
fn a_waiting_guest_gets_the_next_turn() {
    let vm = one_vmpl();
    let second = running(vm.cpu(0), 1);
    let first = running(vm.cpu(0), 0);
    assert_eq!(first.run(vm.cpu(0), |_| second.work(vm.cpu(1))), Ok(svsm(SvsmStatus::BUSY)));
    assert_eq!(first.work(vm.cpu(0)), svsm(SvsmStatus::BUSY));
    assert_eq!((second.work(vm.cpu(1)), first.work(vm.cpu(0))), (Ok(()), Ok(())));
}

#[test]
fn a_turn_that_is_never_taken_lapses() {
    let vm = one_vmpl();
    let second = running(vm.cpu(0), 1);
    let first = running(vm.cpu(0), 0);
    assert_eq!(first.run(vm.cpu(0), |_| second.work(vm.cpu(1))), Ok(svsm(SvsmStatus::BUSY)));
    assert_eq!((0..2000).position(|_| first.work(vm.cpu(0)).is_ok()), Some(1024));
}

#[test]
fn four_threads_launch_run_and_end_guests_at_once() {
    let vm = &Vm::boot(Options { cpus: 4, huge_pages: 0, ..Options::default() });
    let patiently = |call: &dyn Fn() -> Result<(), Refusal>| loop {
        match call() {
            Err(Refusal::Svsm(SvsmStatus::BUSY)) => std::thread::yield_now(),
            result => return result.unwrap(),
        }
    };
    std::thread::scope(|scope| {
        for cpu in 0..4 {
            scope.spawn(move || {
                let l1 = vm.cpu(cpu);
                let guest = Guest::new(cpu.into());
                for _ in 0..10 {
                    guest.launch(l1).unwrap();
                    (0..5).for_each(|_| patiently(&|| guest.work(l1)));
                    for call in [NestedCall::ACQUIRE_VCPU, NestedCall::SERVE_VCPU, NestedCall::RELEASE_VCPU] {
                        patiently(&|| guest.vcpu_call(l1, call, Guest::VMSA));
                    }
                    patiently(&|| guest.destroy(l1));
                }
            });
        }
    });
    assert_eq!(guest_count(vm.cpu(0)), 0);
}

#[test]
fn a_turn_ends_with_its_own_guest_and_with_no_other() {
    let vm = one_vmpl();
    let l1 = vm.cpu(0);
    let [bystander, waiting, resident] = [2, 1, 0].map(|number| running(l1, number));
    assert_eq!(resident.run(l1, |_| waiting.work(vm.cpu(1))), Ok(svsm(SvsmStatus::BUSY)));
    bystander.destroy(l1).unwrap();
    assert_eq!(resident.work(l1), svsm(SvsmStatus::BUSY));
    waiting.destroy(l1).unwrap();
    assert_eq!(resident.work(l1), Ok(()));
}

#[test]
fn rule_7_a_vmpl_is_retired_when_its_residents_context_cannot_be_stored() {
    let vm = one_vmpl();
    let l1 = vm.cpu(0);
    let [other, resident] = [1, 0].map(|number| running(l1, number));
    let hide = |event: Event<'_>| {
        if matches!(event, Event::Before(Operation::Write, page) if page == resident.context) {
            vm.hardware().hide(resident.context);
        }
    };
    assert_eq!(resident.work(l1.with(&hide)), svsm(SvsmStatus::INVALID_ADDRESS));
    assert_eq!(other.work(l1), svsm(SvsmStatus::PROTOCOL_ERROR));
}
