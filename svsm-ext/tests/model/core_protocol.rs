//! The calling convention and the core protocol, as OVMF and Linux use them.

use crate::{running, svsm};
use PageSize::{Size2M, Size4K};
use snp_abi::nested;
use snp_abi::svsm::{CoreCall, PvalidateEntry, PvalidateHeader, SvsmStatus};
use snp_abi::vmsa::{SevFeatures, Vmsa};
use snp_abi::{Gpa, PageSize};
use std::cell::RefCell;
use svsm_ext::Next;
use svsm_model::{
    COPY_PROTOCOL, Event, L1, Operation, Options, Refusal, Registers, Vm, address, data_word, frame,
};
use zerocopy::IntoBytes;

pub fn l1_vmsa() -> Vmsa {
    Vmsa { vmpl: 1, ..Vmsa::at_reset() }
}

/// Makes one PVALIDATE call, and returns its status and the index that it left.
fn pvalidate_list(l1: L1<'_>, next: u16, entries: &[PvalidateEntry]) -> (SvsmStatus, u16) {
    let header = PvalidateHeader { count: entries.len() as u16, next, reserved: 0xdead };
    // Both callers keep the list in the calling area.
    let list = Gpa(address(l1.calling_area).0 + 8);
    l1.write(list, [header.as_bytes(), entries.as_bytes()].concat().as_slice());
    let status = l1.call_once(Registers::core(CoreCall::PVALIDATE, [list.0, 0, 0])).unwrap().status();
    (status, l1.read::<PvalidateHeader>(list).unwrap().next)
}

fn entry(page: u64, size: PageSize, validate: bool) -> PvalidateEntry {
    PvalidateEntry::new(frame(page), size, validate)
}

#[test]
fn a_2_mib_page_stays_whole_and_costs_three_operations() {
    let vm = Vm::default();
    let seen = RefCell::new(Vec::new());
    let record = |event: Event<'_>| match event {
        Event::Before(operation, page) if page == 512 || operation == Operation::Flush => {
            seen.borrow_mut().push(operation)
        }
        _ => {}
    };
    vm.cpu(0).with(&record).pvalidate(512, Size2M, true).unwrap();
    assert_eq!(seen.take(), [Operation::Pvalidate, Operation::Zero, Operation::Rmpadjust]);
    assert_eq!(vm.hardware().entry(1023).unwrap().size, Size2M);
    assert_eq!(vm.cpu(0).read(data_word(1023)), Some(0u64));
}

#[test]
fn a_size_mismatch_stops_at_its_entry_and_small_pages_then_work() {
    let vm = Vm::default();
    vm.hardware().smash(1024);
    let list = [entry(512, Size2M, true), entry(1024, Size2M, true), entry(200, Size4K, true)];
    assert_eq!(pvalidate_list(vm.cpu(0), 0, &list), (SvsmStatus::FAIL_SIZEMISMATCH, 1));
    assert_eq!(pvalidate_list(vm.cpu(0), 2, &list), (SvsmStatus::SUCCESS, 3));
    for half in [1024..1280, 1280..1536] {
        vm.cpu(0).validate(half).unwrap();
    }
    // The records have merged again, though the RMP entries have not.
    assert_eq!(vm.cpu(0).pvalidate(1024, Size2M, false), Ok(()));
    assert_eq!(vm.cpu(0).read::<u64>(data_word(1535)), None);
}

#[test]
fn a_2_mib_request_over_pages_in_different_states_is_a_size_mismatch() {
    let vm = Vm::default();
    vm.cpu(0).pvalidate(600, Size4K, true).unwrap();
    for validate in [true, false] {
        assert_eq!(vm.cpu(0).pvalidate(512, Size2M, validate), svsm(SvsmStatus::FAIL_SIZEMISMATCH));
    }
}

#[test]
fn an_unchanged_page_is_an_error_unless_the_caller_ignores_it() {
    let vm = Vm::default();
    let l1 = vm.cpu(0);
    l1.write(data_word(50), &7u64);
    for unchanged in [entry(50, Size4K, true), entry(200, Size4K, false)] {
        assert_eq!(pvalidate_list(l1, 0, &[unchanged]), (SvsmStatus::FAIL_UNCHANGED, 0));
        assert_eq!(
            pvalidate_list(l1, 0, &[unchanged | PvalidateEntry::IGNORE_UNCHANGED]),
            (SvsmStatus::SUCCESS, 1)
        );
    }
    assert_eq!(l1.read(data_word(50)), Some(7u64));
}

#[test]
fn a_caller_that_ignores_the_state_has_the_host_asked_for_an_invalid_2_mib_page() {
    let vm = Vm::default();
    let l1 = vm.cpu(0);
    vm.hardware().smash(1024);
    let unsure = entry(1024, Size2M, true) | PvalidateEntry::IGNORE_UNCHANGED;
    assert_eq!(pvalidate_list(l1, 0, &[unsure]), (SvsmStatus::SUCCESS, 1));
    assert_eq!(vm.hardware().entry(1535).unwrap().size, Size2M);
    assert_eq!(l1.read(data_word(1535)), Some(0u64));
    // A second request would cost the page its contents.
    l1.write(data_word(1535), &7u64);
    assert_eq!(pvalidate_list(l1, 0, &[unsure]), (SvsmStatus::SUCCESS, 1));
    assert_eq!(l1.read(data_word(1535)), Some(7u64));
}

#[test]
fn stale_reserved_bits_of_an_older_linux_are_ignored() {
    let vm = Vm::default();
    let stale = entry(200, Size4K, true) | PvalidateEntry(0xff0);
    assert_eq!(pvalidate_list(vm.cpu(0), 0, &[stale]), (SvsmStatus::SUCCESS, 1));
    assert_eq!(vm.cpu(0).read(address(200)), Some(0u64));
}

#[test]
fn a_malformed_list_is_refused() {
    let vm = Vm::default();
    let l1 = vm.cpu(0);
    let good = entry(200, Size4K, true);
    for (next, list) in [(0, vec![]), (1, vec![good]), (0, vec![entry(513, Size2M, true)])] {
        assert_eq!(pvalidate_list(l1, next, &list).0, SvsmStatus::INVALID_PARAMETER);
    }
    for bits in [2, 3] {
        assert_eq!(pvalidate_list(l1, 0, &[good | PvalidateEntry(bits)]).0, SvsmStatus::INVALID_PARAMETER);
    }
    // One entry too many for the page, then a misaligned list.
    for offset in [0xff8, 0xff4] {
        let list = Gpa(address(50).0 + offset);
        l1.write(list, &1u64);
        let result = l1.call(Registers::core(CoreCall::PVALIDATE, [list.0, 0, 0]));
        assert_eq!(result, svsm(SvsmStatus::INVALID_PARAMETER));
    }
}

#[test]
fn a_long_list_is_done_in_bounded_steps() {
    let vm = Vm::boot(Options { huge_pages: 20, ..Options::default() });
    let list: Vec<_> = (1..=20).map(|chunk| entry(512 * chunk, Size2M, true)).collect();
    assert_eq!(pvalidate_list(vm.cpu(0), 0, &list), (SvsmStatus::INCOMPLETE, 16));
    assert_eq!(pvalidate_list(vm.cpu(0), 16, &list), (SvsmStatus::SUCCESS, 20));
}

#[test]
fn the_calling_area_moves() {
    let vm = Vm::default();
    let remap = |l1: L1<'_>, to: Gpa| l1.call(Registers::core(CoreCall::REMAP_CA, [to.0, 0, 0])).map(drop);
    assert_eq!(remap(vm.cpu(0), Gpa(address(50).0 + 8)), svsm(SvsmStatus::INVALID_PARAMETER));
    assert_eq!(remap(vm.cpu(0), address(200)), svsm(SvsmStatus::INVALID_ADDRESS));
    vm.cpu(0).write(address(50), &1u8);
    assert_eq!(remap(vm.cpu(0), address(50)), Ok(()));
    assert_eq!(vm.cpu(0).read(address(50)), Some(0u8));

    assert_eq!(vm.cpu(0).pvalidate(200, Size4K, true), Err(Refusal::Unanswered));
    let mut moved = vm.cpu(0);
    moved.calling_area = 50;
    assert_eq!(moved.pvalidate(200, Size4K, true), Ok(()));
}

#[test]
fn queries_describe_what_is_offered() {
    let vm = Vm::default();
    let call = |call, rcx| vm.cpu(0).call(Registers::core(call, [rcx, 0, 0])).map(|registers| registers.rcx);
    for protocol in [0, 1, u64::from(nested::PROTOCOL)] {
        assert_eq!(call(CoreCall::QUERY_PROTOCOL, protocol << 32 | 1), Ok(1 << 32 | 1));
        assert_eq!(call(CoreCall::QUERY_PROTOCOL, protocol << 32 | 2), Ok(0));
    }
    assert_eq!(call(CoreCall::QUERY_PROTOCOL, 2 << 32 | 1), Ok(0));
    assert_eq!(call(CoreCall::CONFIGURE_VTOM, 1), Ok(0));
    assert_eq!(call(CoreCall::CONFIGURE_VTOM, 2), svsm(SvsmStatus::INVALID_REQUEST));
    assert_eq!(call(CoreCall(8), 0), svsm(SvsmStatus::UNSUPPORTED_CALL));
    assert_eq!(vm.cpu(0).call(Registers::new(2, 0, [0; 3])), svsm(SvsmStatus::UNSUPPORTED_PROTOCOL));
    let query = vm.cpu(0).call(Registers::nested(nested::NestedCall::QUERY, [0; 3])).unwrap();
    assert_eq!((query.rcx, query.rdx), (nested::MAGIC, 1));
}

#[test]
fn a_protocol_of_the_linking_svsm_serves_only_l1_and_reaches_only_its_memory() {
    let vm = Vm::default();
    let l1 = vm.cpu(0);
    let guest = running(vm.cpu(0), 0);
    let query =
        |version| Registers::core(CoreCall::QUERY_PROTOCOL, [u64::from(COPY_PROTOCOL) << 32 | version, 0, 0]);
    assert_eq!([1, 3].map(|version| l1.call(query(version)).unwrap().rcx), [0, 4 << 32 | 2]);

    let copy = |from, to| Registers::new(COPY_PROTOCOL, 9, [data_word(from).0, data_word(to).0, 0]);
    l1.write(data_word(33), &7u64);
    assert_eq!((l1.call(copy(33, 34)).unwrap().r8, l1.read(data_word(34))), (9, Some(7u64)));
    for call in [copy(guest.base, 34), copy(33, guest.base)] {
        assert_eq!(l1.call(call), svsm(SvsmStatus::INVALID_ADDRESS));
    }
    assert_eq!(guest.call(l1, copy(33, 34)), svsm(SvsmStatus::UNSUPPORTED_PROTOCOL));
}

#[test]
fn linux_replaces_the_firmwares_vcpu() {
    let vm = Vm::default();
    let firmware = vm.cpu(1);
    let mut linux = vm.cpu(1);
    linux.vmsa = 50;
    linux.calling_area = 51;
    vm.cpu(0).create_vcpu(50, 51, 1, &l1_vmsa()).unwrap();
    assert_eq!(vm.cpu(0).read::<Vmsa>(address(50)).map(|vmsa| (vmsa.vmpl, vmsa.idtr.limit)), Some((1, 0)));
    assert!(!vm.cpu(0).write(address(50), &0u8));
    assert_eq!(linux.pvalidate(200, Size4K, true), Ok(()));

    vm.hardware().run_everything();
    vm.cpu(0).delete_vcpu(firmware.vmsa).unwrap();
    assert!(
        vm.cpu(0).write(address(firmware.vmsa), &0u8) && !vm.hardware().entry(firmware.vmsa).unwrap().vmsa
    );
    assert_eq!(linux.pvalidate(201, Size4K, true), Ok(()));

    assert_eq!(linux.delete_vcpu(50), Err(Refusal::Unanswered));
    assert_eq!(linux.enter_svsm(), Next::Idle);
    assert!(vm.cpu(0).write(address(50), &0u8));
}

#[test]
fn a_bad_vcpu_is_refused_and_its_page_comes_back() {
    let vm = Vm::default();
    let l1 = vm.cpu(0);
    let features = SevFeatures::SNP_ACTIVE | SevFeatures::VTOM;
    for vmsa in [Vmsa { efer: 0, ..l1_vmsa() }, Vmsa { sev_features: features, ..l1_vmsa() }] {
        assert_eq!(l1.create_vcpu(50, 51, 1, &vmsa), svsm(SvsmStatus::INVALID_PARAMETER));
        assert_eq!(l1.read(address(50)), Some(vmsa));
    }
    assert_eq!(l1.create_vcpu(50, 51, 9, &l1_vmsa()), svsm(SvsmStatus::INVALID_PARAMETER));
    for (vmsa, calling_area) in [(50, 50), (0, 51), (200, 51), (50, 200), (vm.cpu(1).vmsa, 51)] {
        assert_eq!(l1.create_vcpu(vmsa, calling_area, 1, &l1_vmsa()), svsm(SvsmStatus::INVALID_ADDRESS));
    }
    for page in [50, 0, l1.vmsa] {
        assert_eq!(l1.delete_vcpu(page), svsm(SvsmStatus::INVALID_PARAMETER));
    }
    assert_eq!(l1.pvalidate(vm.cpu(1).vmsa, Size4K, false), svsm(SvsmStatus::INVALID_ADDRESS));
}

#[test]
fn the_vcpu_table_fills_and_empties() {
    let vm = Vm::default();
    let create = |page| vm.cpu(0).create_vcpu(page, 40, 1, &l1_vmsa());
    (50..64).try_for_each(create).unwrap();
    assert_eq!(create(64), svsm(SvsmStatus::INVALID_REQUEST));
    vm.cpu(0).delete_vcpu(50).unwrap();
    assert_eq!(create(64), Ok(()));
}
