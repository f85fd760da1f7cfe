//! CPUs that L1 binds to a guest: whom they serve, the vCPUs that the guest makes for them, and how it all ends.

use crate::{one_vmpl, running, svsm};
use snp_abi::PageSize::Size4K;
use snp_abi::Vmpl;
use snp_abi::nested::{MAGIC, NestedCall, STUB_APIC_ID};
use snp_abi::svsm::{CoreCall, SvsmStatus};
use snp_abi::vmsa::Vmsa;
use std::cell::Cell;
use svsm_ext::Next;
use svsm_model::{Event, Guest, L1, Operation, Options, Party, Refusal, Registers, Vm, address};

pub const STUB: u64 = Vm::FREE;

/// The VMSA of a guest's second vCPU. Its calling area is the next page.
const SECOND: u64 = Guest::UNLAUNCHED;

fn four_cpus(guest_vmpls: &'static [Vmpl]) -> Vm {
    Vm::boot(Options { cpus: 4, guest_vmpls, ..Options::default() })
}

pub fn query() -> Registers {
    Registers::nested(NestedCall::QUERY, [0; 3])
}

/// A guest on these CPUs, with the pages for a second vCPU ready.
pub fn dedicated(vm: &Vm, number: u64, apic_ids: &[u32]) -> Guest {
    let l1 = vm.cpu(0);
    let guest = running(l1, number);
    for index in [SECOND, SECOND + 1] {
        guest.pvalidate(l1, guest.page(index), Size4K, true).unwrap();
    }
    let vmsa = |vmpl| Vmsa { vmpl: vmpl as u8, ..Vmsa::at_reset() };
    assert_eq!(guest.run(l1, |cpu| cpu.write(address(guest.page(SECOND)), &vmsa(cpu.vmpl))), Ok(true));
    guest.dedicate(l1, apic_ids).unwrap();
    guest
}

/// Has the vCPU on a bound CPU make a call.
pub fn call(cpu: L1<'_>, area: u64, registers: Registers) -> Result<Registers, Refusal> {
    cpu.run_bound(|cpu| cpu.call(area, registers));
    cpu.run_bound(|cpu| cpu.result(area)).flatten().ok_or(Refusal::Unanswered)?.result()
}

fn creation(guest: &Guest, apic_id: u32) -> Registers {
    let [vmsa, area] = [SECOND, SECOND + 1].map(|index| address(guest.page(index)).0);
    Registers::core(CoreCall::CREATE_VCPU, [vmsa, area, apic_id.into()])
}

fn create(cpu: L1<'_>, guest: &Guest, apic_id: u32) -> Result<(), Refusal> {
    call(cpu, guest.page(Guest::CALLING_AREA), creation(guest, apic_id)).map(drop)
}

fn runs_on(cpu: L1<'_>) -> Option<Party> {
    cpu.run_bound(|cpu| cpu.party)
}

fn serves_l1(cpu: L1<'_>) -> bool {
    cpu.call(query()).is_ok()
}

#[test]
fn a_bound_cpu_serves_its_guest_and_never_l1() {
    let vm = four_cpus(&[Vmpl::Vmpl2]);
    let guest = dedicated(&vm, 0, &[1, 2]);
    // With a vCPU of the guest's, and without.
    for cpu in [vm.cpu(1), vm.cpu(2)] {
        assert_eq!(cpu.call(query()), Err(Refusal::Unanswered));
        assert_eq!(cpu.enter_svsm(), Next::Idle);
    }
    assert_eq!(call(vm.cpu(1), guest.page(Guest::CALLING_AREA), query()).map(|after| after.rcx), Ok(MAGIC));
    let is_pending = |cpu: L1<'_>| cpu.read(address(cpu.calling_area)) == Some(1u8);
    assert!(is_pending(vm.cpu(1)) && is_pending(vm.cpu(2)));

    guest.unbind(vm.cpu(0)).unwrap();
    for cpu in [vm.cpu(1), vm.cpu(2)] {
        assert_eq!((runs_on(cpu), is_pending(cpu)), (None, false));
    }
}

#[test]
fn a_bound_cpu_leaves_the_call_of_a_guest_that_the_host_runs_there_instead() {
    let vm = Vm::default();
    let other = running(vm.cpu(0), 1);
    other.vcpu_call(vm.cpu(0), NestedCall::ACQUIRE_VCPU, Guest::VMSA).unwrap();
    dedicated(&vm, 0, &[1]);
    let plane = vm.cpu(1).run_bound(|cpu| cpu.vmpl).unwrap();
    vm.hardware().planes.put(1, plane, other.page(Guest::VMSA));
    assert_eq!(runs_on(vm.cpu(1)), Some(Party::Guest(0)));
    assert_eq!(call(vm.cpu(1), other.page(Guest::CALLING_AREA), query()), Err(Refusal::Unanswered));
}

#[test]
fn bind_takes_only_another_free_cpu_and_an_acquired_vcpu_of_a_running_guest() {
    let vm = four_cpus(&[Vmpl::Vmpl2, Vmpl::Vmpl3]);
    let l1 = vm.cpu(0);
    let first = dedicated(&vm, 0, &[1]);
    let guest = Guest::new(1);
    guest.prepare(l1).unwrap();
    assert_eq!(guest.bind(l1, 2, None), svsm(SvsmStatus::INVALID_REQUEST));
    guest.finish(l1).unwrap();
    for apic_id in [0, 4, STUB_APIC_ID.into(), 1 << 32 | 2] {
        assert_eq!(guest.bind(l1, apic_id, None), svsm(SvsmStatus::INVALID_PARAMETER));
    }
    assert_eq!(guest.bind(l1, 1, None), svsm(SvsmStatus::FAIL_INUSE));
    assert_eq!(guest.bind(l1, 2, Some(Guest::VMSA)), svsm(SvsmStatus::INVALID_REQUEST));
    assert_eq!(first.bind(l1, 2, Some(Guest::VMSA)), svsm(SvsmStatus::INVALID_REQUEST));
    let with_anothers_vcpu = Guest { base: first.base, ..guest };
    assert_eq!(with_anothers_vcpu.bind(l1, 2, Some(Guest::VMSA)), svsm(SvsmStatus::INVALID_PARAMETER));
    assert!(serves_l1(vm.cpu(2)));
}

#[test]
fn a_dedicated_guest_creates_vcpus_only_for_its_own_cpus() {
    let vm = four_cpus(&[Vmpl::Vmpl2, Vmpl::Vmpl3]);
    let guest = dedicated(&vm, 0, &[1, 2]);
    dedicated(&vm, 1, &[3]);
    for apic_id in [0, 3, 4, STUB_APIC_ID] {
        assert_eq!(create(vm.cpu(1), &guest, apic_id), svsm(SvsmStatus::INVALID_PARAMETER));
    }

    // It still runs, and L1 can still have it served.
    let area = guest.page(Guest::CALLING_AREA);
    guest.unbind(vm.cpu(0)).unwrap();
    for apic_id in [1, 2] {
        let cpu = guest.enter(&vm, Guest::VMSA).unwrap();
        cpu.call(area, creation(&guest, apic_id));
        guest.vcpu_call(vm.cpu(0), NestedCall::SERVE_VCPU, Guest::VMSA).unwrap();
        assert_eq!(cpu.result(area).map(Registers::status), Some(SvsmStatus::INVALID_PARAMETER));
    }
    assert!(!vm.hardware().entry(guest.page(SECOND)).unwrap().vmsa);
}

#[test]
fn a_vcpu_that_a_dedicated_guest_creates_is_runnable_and_pins_the_vmpl() {
    let vm = four_cpus(&[Vmpl::Vmpl2]);
    let l1 = vm.cpu(0);
    let other = running(l1, 1);
    let guest = dedicated(&vm, 0, &[1, 2]);
    assert_eq!(runs_on(vm.cpu(2)), None);
    create(vm.cpu(1), &guest, 2).unwrap();
    assert!(guest.enter(&vm, SECOND).is_some());
    assert_eq!(call(vm.cpu(2), guest.page(SECOND + 1), query()).map(|after| after.rcx), Ok(MAGIC));

    guest.vcpu_call(l1, NestedCall::RELEASE_VCPU, Guest::VMSA).unwrap();
    assert_eq!(other.work(l1), svsm(SvsmStatus::BUSY));
    guest.vcpu_call(l1, NestedCall::RELEASE_VCPU, SECOND).unwrap();
    assert_eq!(other.work(l1), Ok(()));
    assert_eq!([1, 2].map(|apic_id| runs_on(vm.cpu(apic_id))), [None; 2]);
}

#[test]
fn a_vcpu_that_exists_is_reported_as_created_although_it_could_not_be_started() {
    let vm = four_cpus(&[Vmpl::Vmpl2]);
    let guest = dedicated(&vm, 0, &[1, 2]);
    let vmsa = guest.page(SECOND);
    let hide = |event: Event<'_>| {
        if matches!(event, Event::Before(Operation::SetSvme, page) if page == vmsa) {
            vm.hardware().hide(vmsa);
        }
    };
    assert_eq!(create(vm.cpu(1).with(&hide), &guest, 2), Ok(()));
    vm.hardware().replay(vmsa);
    assert!(guest.enter(&vm, SECOND).is_none());
    guest.vcpu_call(vm.cpu(0), NestedCall::ACQUIRE_VCPU, SECOND).unwrap();
    assert!(guest.enter(&vm, SECOND).is_some());
}

#[test]
fn two_dedicated_guests_run_at_once_and_end_apart() {
    let vm = four_cpus(&[Vmpl::Vmpl2, Vmpl::Vmpl3]);
    let first = dedicated(&vm, 0, &[1]);
    let second = dedicated(&vm, 1, &[2, 3]);
    let peek = |guest: &Guest| address(guest.page(Guest::DATA));
    let seen = vm.cpu(1).run_bound(|one| {
        create(vm.cpu(2), &second, 3).unwrap();
        let two = vm.cpu(3).run_bound(|two| (two.party, two.read::<u8>(peek(&first))));
        (one.party, one.read::<u8>(peek(&second)), two)
    });
    assert_eq!(seen, Some((Party::Guest(0), None, Some((Party::Guest(1), None)))));
    first.unbind(vm.cpu(0)).and(first.destroy(vm.cpu(0))).unwrap();
    let second = Some(Party::Guest(1));
    assert_eq!([1, 2, 3].map(|apic_id| runs_on(vm.cpu(apic_id))), [None, second, second]);
}

#[test]
fn rule_8_a_guest_cannot_bind_unbind_or_eject() {
    let vm = four_cpus(&[Vmpl::Vmpl2]);
    vm.cpu(0).create_stub(STUB).unwrap();
    let guest = dedicated(&vm, 0, &[1]);
    let context = address(guest.context).0;
    for registers in [
        Registers::nested(NestedCall::EJECT, [2, address(STUB).0, 1]),
        Registers::nested(NestedCall::BIND_CPU, [context, 0, 2]),
        Registers::nested(NestedCall::UNBIND_CPUS, [context, 0, 0]),
    ] {
        let result = call(vm.cpu(1), guest.page(Guest::CALLING_AREA), registers);
        assert_eq!(result, svsm(SvsmStatus::UNSUPPORTED_CALL));
        assert_eq!(vm.cpu(0).call(registers).map(drop), Ok(()));
    }
}

#[test]
fn unbinding_and_ejecting_give_a_running_guests_cpu_back_to_l1() {
    let vm = Vm::default();
    let l1 = vm.cpu(0);
    l1.create_stub(STUB).unwrap();
    let guest = dedicated(&vm, 0, &[1]);
    let turns = Cell::new(0);
    let recall = |event: Event<'_>| {
        if let Event::Run(cpu) = event {
            turns.set(turns.get() + 1);
            // This works even while the host hides the context.
            vm.hardware().hide(guest.context);
            guest.unbind(l1).and(l1.eject(1, STUB, cpu.vmpl as u64)).unwrap();
        }
    };
    assert_eq!((vm.cpu(1).with(&recall).enter_svsm(), turns.get()), (Next::RunL1, 1));
    vm.hardware().replay(guest.context);
    assert_eq!(guest.destroy(l1), Ok(()));
}

#[test]
fn decommission_unbinds_every_cpu_and_stops_every_vcpu() {
    let vm = four_cpus(&[Vmpl::Vmpl2]);
    let guest = dedicated(&vm, 0, &[1, 2, 3]);
    create(vm.cpu(1), &guest, 2).unwrap();
    vm.hardware().run_everything();
    guest.decommission(vm.cpu(0)).unwrap();
    assert!([Guest::VMSA, SECOND].iter().all(|&index| guest.enter(&vm, index).is_none()));
    assert!((1..4).all(|apic_id| serves_l1(vm.cpu(apic_id))));
    assert_eq!(guest.take(vm.cpu(0)), Ok(()));
}

#[test]
fn decommission_waits_for_a_vcpu_that_is_being_created_and_stops_it_too() {
    let vm = four_cpus(&[Vmpl::Vmpl2]);
    let guest = dedicated(&vm, 0, &[1, 2]);
    let during = Cell::new(None);
    let race = |event: Event<'_>| {
        if matches!(event, Event::Before(Operation::SetSvme, page) if page == guest.page(SECOND)) {
            during.set(Some(guest.decommission(vm.cpu(0))));
        }
    };
    vm.cpu(1).with(&race).run_bound(|cpu| cpu.call(guest.page(Guest::CALLING_AREA), creation(&guest, 2)));
    assert_eq!(during.get(), Some(svsm(SvsmStatus::BUSY)));
    guest.decommission(vm.cpu(0)).unwrap();
    assert!(guest.enter(&vm, SECOND).is_none());
}

#[test]
fn a_reused_context_page_inherits_no_binding() {
    let vm = four_cpus(&[Vmpl::Vmpl2]);
    dedicated(&vm, 0, &[1, 2]).destroy(vm.cpu(0)).unwrap();
    let heir = dedicated(&vm, 0, &[3]);
    for apic_id in [1, 2] {
        assert_eq!(create(vm.cpu(3), &heir, apic_id), svsm(SvsmStatus::INVALID_PARAMETER));
        assert!(serves_l1(vm.cpu(apic_id)));
    }
}

#[test]
fn rule_10_a_bound_cpu_halts_when_its_vcpu_can_never_run_again() {
    let vm = one_vmpl();
    let guest = dedicated(&vm, 0, &[1]);
    let area = guest.page(Guest::CALLING_AREA);
    // The call cannot be completed, so the vCPU stays claimed.
    let hide = |event: Event<'_>| {
        if matches!(event, Event::Before(Operation::Write, page) if page == area) {
            vm.hardware().hide(area);
        }
    };
    vm.cpu(1).with(&hide).run_bound(|cpu| cpu.call(area, query()));
    vm.hardware().replay(area);
    assert_eq!((vm.cpu(1).enter_svsm(), runs_on(vm.cpu(1))), (Next::Idle, None));
    assert_eq!(guest.destroy(vm.cpu(0)), Ok(()));
}

#[test]
fn a_vcpu_that_has_deleted_itself_gets_no_further_turn() {
    let vm = four_cpus(&[Vmpl::Vmpl2]);
    let guest = dedicated(&vm, 0, &[1]);
    let turns = Cell::new(0);
    let count = |event: Event<'_>| {
        turns.set(turns.get() + u32::from(matches!(event, Event::Before(Operation::RunGuest, _))));
    };
    let delete = Registers::core(CoreCall::DELETE_VCPU, [address(guest.page(Guest::VMSA)).0, 0, 0]);
    vm.cpu(1).with(&count).run_bound(|cpu| cpu.call(guest.page(Guest::CALLING_AREA), delete)).unwrap();
    assert_eq!(turns.get(), 1);
}
