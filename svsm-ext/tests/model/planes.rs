//! What the SVSM has the host put on a plane, and that it runs none that is empty.

use crate::dedicated::{STUB, dedicated, query};
use crate::{running, svsm};
use snp_abi::nested::STUB_APIC_ID;
use snp_abi::svsm::{CoreCall, SvsmStatus};
use snp_abi::vmsa::{EXIT_VMGEXIT, Vmsa};
use snp_abi::{PageSize, Vmpl};
use std::cell::Cell;
use svsm_ext::Next;
use svsm_model::{Event, Guest, Operation, Options, Refusal, Registers, Vm, address};

#[test]
fn eject_takes_only_a_stub_of_l1s() {
    let vm = Vm::default();
    let l1 = vm.cpu(0);
    l1.create_stub(STUB).unwrap();
    // A guest that L1 runs may give its vCPU any APIC id.
    let guest = running(l1, 0);
    let [imitation, area] = [Guest::UNLAUNCHED, Guest::CALLING_AREA].map(|index| guest.page(index));
    guest.pvalidate(l1, imitation, PageSize::Size4K, true).unwrap();
    guest.run(l1, |cpu| cpu.write(address(imitation), &Vmsa { vmpl: 2, ..Vmsa::at_reset() })).unwrap();
    let arguments = [address(imitation).0, address(area).0, STUB_APIC_ID.into()];
    guest.call(l1, Registers::core(CoreCall::CREATE_VCPU, arguments)).unwrap();

    for page in [guest.page(Guest::VMSA), imitation, l1.vmsa, vm.cpu(1).vmsa, STUB + 1, vm.svsm_page(), 0] {
        assert_eq!(l1.eject(1, page, 2), svsm(SvsmStatus::INVALID_PARAMETER), "page {page}");
    }
    assert_eq!(vm.hardware().planes.get(1, Vmpl::Vmpl2), None);
    l1.eject(1, STUB, 2).unwrap();
    assert_eq!(vm.hardware().planes.get(1, Vmpl::Vmpl2), Some(STUB));
    l1.delete_vcpu(STUB).unwrap();
    assert_eq!(l1.eject(1, STUB, 2), svsm(SvsmStatus::INVALID_PARAMETER));
}

#[test]
fn eject_spares_plane_0_and_the_caller() {
    let vm = Vm::default();
    let l1 = vm.cpu(0);
    l1.create_stub(STUB).unwrap();
    for (apic_id, plane) in [(0, 0), (1, 0), (0, 1), (1, 4), (1, 1 << 32 | 2), (2, 1), (1 << 32 | 1, 1)] {
        assert_eq!(l1.eject(apic_id, STUB, plane), svsm(SvsmStatus::INVALID_PARAMETER));
    }
    for (apic_id, plane) in [(0, Vmpl::Vmpl2), (1, Vmpl::Vmpl1), (1, Vmpl::Vmpl3)] {
        l1.eject(apic_id.into(), STUB, plane as u64).unwrap();
        assert_eq!(vm.hardware().planes.get(apic_id, plane), Some(STUB));
    }
    vm.hardware().planes.refuses = true;
    assert_eq!(l1.eject(1, STUB, 2), svsm(SvsmStatus::PROTOCOL_ERROR));
}

#[test]
fn a_stubs_calls_are_never_served() {
    let vm = Vm::boot(Options { cpus: 3, ..Options::default() });
    vm.cpu(0).create_stub(STUB).unwrap();
    let guest = dedicated(&vm, 0, &[2]);
    vm.cpu(2).enter_svsm();
    vm.cpu(0).eject(2, STUB, 2).unwrap();
    for apic_id in 0..3 {
        // Not even through the calling area of the vCPU whose place it takes.
        let area = if apic_id == 2 { guest.page(Guest::CALLING_AREA) } else { vm.cpu(apic_id).calling_area };
        for calling_area in [STUB + 1, area] {
            let mut stub = vm.cpu(apic_id);
            stub.vmsa = STUB;
            stub.calling_area = calling_area;
            assert_eq!(stub.call(query()), Err(Refusal::Unanswered));
        }
    }
    assert!(vm.cpu(0).call(query()).is_ok());
}

#[test]
fn l1s_first_vcpu_of_a_cpu_is_attached_once_before_its_plane_runs() {
    let vm = Vm::default();
    let cpu = vm.cpu(1);
    let plane = || vm.hardware().planes.get(1, Vmpl::Vmpl1);
    vm.hardware().planes.refuses = true;
    assert_eq!((cpu.enter_svsm(), plane()), (Next::Idle, None));
    vm.hardware().planes.refuses = false;
    assert_eq!((cpu.enter_svsm(), plane()), (Next::RunL1, Some(cpu.vmsa)));

    vm.cpu(0).create_stub(STUB).and(vm.cpu(0).eject(1, STUB, 1)).unwrap();
    assert_eq!((cpu.enter_svsm(), plane()), (Next::RunL1, Some(STUB)));
}

#[test]
fn a_vcpu_that_calls_is_not_attached_again() {
    let vm = Vm::default();
    vm.hardware().planes.refuses = true;
    assert!(vm.cpu(1).call(query()).is_ok());
    assert_eq!(vm.cpu(1).enter_svsm(), Next::RunL1);
}

#[test]
fn a_vcpu_that_has_never_run_is_attached_whatever_its_pages_held() {
    let vm = Vm::default();
    let vmsa = Vmsa { vmpl: 1, guest_exit_code: EXIT_VMGEXIT, ..Vmsa::at_reset() };
    vm.cpu(0).write(address(Vm::FREE + 1), &1u8);
    vm.cpu(0).create_vcpu(Vm::FREE, Vm::FREE + 1, 1, &vmsa).unwrap();
    assert_eq!(vm.cpu(1).enter_svsm(), Next::RunL1);
    assert_eq!(vm.hardware().planes.get(1, Vmpl::Vmpl1), Some(Vm::FREE));
}

#[test]
fn a_bound_cpu_attaches_its_guest_once_before_that_plane_runs() {
    let vm = Vm::default();
    vm.cpu(0).create_stub(STUB).unwrap();
    let guest = dedicated(&vm, 0, &[1]);
    let run = || (vm.cpu(1).run_bound(|_| ()).is_some(), vm.hardware().planes.get(1, Vmpl::Vmpl2));
    vm.hardware().planes.refuses = true;
    assert_eq!(run(), (false, None));
    vm.hardware().planes.refuses = false;
    assert_eq!(run(), (true, Some(guest.page(Guest::VMSA))));
    vm.cpu(0).eject(1, STUB, 2).unwrap();
    assert_eq!(run(), (false, Some(STUB)));
}

#[test]
fn a_guest_cannot_be_replaced_while_it_is_being_attached() {
    let vm = Vm::default();
    let l1 = vm.cpu(0);
    let guest = dedicated(&vm, 0, &[1]);
    // Its heir in the same context page could have another VMPL, and would pass for attached.
    let during = Cell::new(None);
    let race = |event: Event<'_>| {
        if matches!(event, Event::Before(Operation::CreateAp, page) if page == guest.page(Guest::VMSA)) {
            during.set(Some(guest.decommission(l1)));
        }
    };
    vm.cpu(1).with(&race).enter_svsm();
    assert_eq!(during.get(), Some(svsm(SvsmStatus::BUSY)));
    assert_eq!(guest.destroy(l1), Ok(()));
}
