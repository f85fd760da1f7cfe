//! Page records in memory that L1 lends.

use crate::{running, svsm};
use PageSize::{Size2M, Size4K};
use snp_abi::svsm::{CoreCall, SvsmStatus};
use snp_abi::{Gpa, PAGE_SIZE, PageSize, Permissions, Vmpl};
use std::cell::Cell;
use svsm_model::{Event, Guest, Operation, Options, Registers, Vm, address};

fn without_heap() -> Vm {
    Vm::boot(Options { record_heap: Some(0), ..Options::default() })
}

#[test]
fn a_call_that_needs_room_asks_for_a_page_and_then_succeeds() {
    let vm = without_heap();
    let l1 = vm.cpu(0);
    let available = || l1.read::<u8>(Gpa(address(l1.calling_area).0 + 1)).unwrap();
    assert_eq!(l1.pvalidate(512, Size2M, true), Ok(()));
    assert_eq!(l1.pvalidate(600, Size4K, false), svsm(SvsmStatus::NEEDS_ONE_PAGE));
    l1.deposit(50, Size4K).unwrap();
    assert_eq!((l1.read::<u8>(address(50)), available()), (None, 1));
    assert_eq!((l1.pvalidate(600, Size4K, false), available()), (Ok(()), 0));
    assert_eq!(l1.withdraw(), Ok(vec![]));

    l1.pvalidate(600, Size4K, true).unwrap();
    assert_eq!((available(), l1.withdraw(), available()), (1, Ok(vec![50]), 0));
    assert_eq!(l1.read(address(50)), Some([0u8; PAGE_SIZE]));
}

#[test]
fn a_deposited_page_can_hold_its_own_record() {
    let vm = without_heap();
    let l1 = vm.cpu(0);
    l1.pvalidate(512, Size2M, true).unwrap();
    l1.deposit(600, Size4K).unwrap();
    assert_eq!(l1.pvalidate(601, Size4K, false), Ok(()));
    assert_eq!(l1.pvalidate(600, Size4K, false), svsm(SvsmStatus::INVALID_ADDRESS));
}

#[test]
fn the_svsm_takes_no_more_than_it_can_list_and_returns_it_all() {
    let vm = Vm::default();
    let l1 = vm.cpu(0);
    l1.validate(512..1536).unwrap();
    l1.deposit(512, Size2M).and(l1.deposit(1024, Size2M)).unwrap();
    assert_eq!(l1.deposit(50, Size4K), svsm(SvsmStatus::INVALID_REQUEST));
    let mut returned: Vec<_> = (0..3).flat_map(|_| l1.withdraw().unwrap()).collect();
    returned.sort_unstable();
    assert_eq!(returned, (512..1536).collect::<Vec<_>>());
}

#[test]
fn hiding_deposited_records_closes_their_pages_and_no_others() {
    let vm = without_heap();
    let l1 = vm.cpu(0);
    let guest = running(l1, 0);
    l1.deposit(33, Size4K).and(l1.pvalidate(600, Size4K, true)).unwrap();
    vm.hardware().hide(33);
    vm.hardware().hide(600);
    assert_eq!(l1.pvalidate(600, Size4K, true), svsm(SvsmStatus::INVALID_ADDRESS));
    assert_eq!(guest.work(l1), Ok(()));
}

#[test]
fn rule_7_a_page_whose_record_is_hidden_during_parking_never_returns_to_l1() {
    let vm = without_heap();
    let l1 = vm.cpu(0);
    let leaf = Vm::FREE;
    let guest = Guest::relocatable(0, 512);
    let page = guest.page(Guest::DATA);
    l1.validate(512..1024).and(l1.deposit(leaf, Size4K)).and(guest.launch(l1)).unwrap();
    // Only the guest's own VMPL would be retired.
    assert_eq!(guest.run(l1, |cpu| cpu.share(page, Vmpl::Vmpl3, Permissions::all())), Ok(true));

    // The host hides the records just while the SVSM looks up that page to park it, which takes two reads.
    let reads = Cell::new(None);
    let blink = |event: Event<'_>| match (event, reads.get()) {
        (Event::Before(Operation::Rmpadjust, at), None) if at == page - 1 => {
            vm.hardware().hide(leaf);
            reads.set(Some(0));
        }
        (Event::Before(Operation::Read, at), Some(count)) if at == leaf => {
            reads.set(Some(count + 1));
            if count == 2 {
                vm.hardware().replay(leaf);
            }
        }
        _ => {}
    };
    guest.decommission(l1.with(&blink)).unwrap();
    assert!(reads.get().is_some());
    let taken = l1.take(page..page + 1);
    assert!(!l1.write(address(page), &0u8) || vm.hardware().read::<u8>(Vmpl::Vmpl3, address(page)).is_none());
    assert_eq!(taken, svsm(SvsmStatus::INVALID_ADDRESS));
}

#[test]
fn a_teardown_that_needs_room_asks_for_it_and_loses_no_page() {
    let vm = without_heap();
    let l1 = vm.cpu(0);
    // Together they fill 2 MiB, which then need no records of their own.
    let first = Guest { more: 512..768, ..Guest::new(0) };
    let second = Guest { more: 768..1024, ..Guest::new(1) };
    l1.deposit(Vm::FREE, Size4K).unwrap();
    for guest in [&first, &second] {
        guest.create(l1).and(guest.give(l1)).unwrap();
    }
    assert_eq!(l1.withdraw(), Ok(vec![Vm::FREE]));
    assert_eq!(first.decommission(l1), svsm(SvsmStatus::NEEDS_ONE_PAGE));
    l1.deposit(Vm::FREE, Size4K).unwrap();
    assert_eq!(first.destroy(l1), Ok(()));
}

#[test]
fn a_list_for_withdrawn_pages_must_have_room_for_one() {
    let vm = Vm::default();
    let l1 = vm.cpu(0);
    let withdraw = |room| l1.call(Registers::core(CoreCall::WITHDRAW_MEM, [address(34).0 - room, 0, 0]));
    assert_eq!(withdraw(8), svsm(SvsmStatus::INVALID_PARAMETER));
    assert!(withdraw(16).is_ok());
}
