//! What L1 can do with a stub: a tiny VMSA of VMPL1, put on some plane for one job. It rests on patches 57/60, "kvm:
//! sev: Allow for VMPL level specification in AP create", and 42/60, "kvm: x86: Make local APIC code aware of planes".

use crate::guest::Guest;
use crate::layout::{FREE, vmsa_of};
use crate::program::{Flag, Program, STI_HLT};
use crate::requests::{END_OF_INTERRUPT, HALTED, RESET_HOLD};
use snp_abi::PageSize::Size4K;
use snp_abi::Vmpl::{Vmpl0, Vmpl1, Vmpl2, Vmpl3};
use snp_abi::vmsa::EXIT_VMGEXIT;

const HAS_DEVICES: Flag = Flag(0);
const BUSY: Flag = Flag(1);
const ASKED: Flag = Flag(2);
const DONE: Flag = Flag(3);

/// L1 has run on the first vCPU, and VMPL0 has both vCPUs again. The program is the second's.
fn with_two_vcpus(mut guest: Guest) -> (Guest, Program) {
    let mut other = guest.add_vcpu();
    let [svsm, l1, ..] = &mut guest.programs;
    svsm.run(Vmpl1);
    l1.enable_apic();
    l1.raise(HAS_DEVICES);
    l1.run(Vmpl0);
    other.await_flag(HAS_DEVICES);
    (guest, other)
}

fn a_stub_takes_a_vcpu_from_a_guest(stuck: &[u8]) -> Guest {
    let (mut guest, mut other) = with_two_vcpus(Guest::with_planes(&[Vmpl1]));
    guest.enable(Vmpl3);
    let mut stub = guest.add(Vmpl1);
    let [svsm, l1, _, l3] = &mut guest.programs;
    l1.steps.last_mut().unwrap().never_completes();
    svsm.pvalidate(FREE, Size4K, true);
    svsm.create(1, Vmpl3, vmsa_of(Vmpl3));
    svsm.raise(ASKED);
    other.await_flag(ASKED);
    other.run(Vmpl3);
    l3.raise(BUSY);
    l3.step(stuck, [FREE, 0, 0]).never_completes();

    svsm.await_flag(BUSY);
    svsm.linger();
    svsm.create(1, Vmpl3, stub.vmsa);
    stub.run(Vmpl0).never_completes();
    // The guest's VMSA is no longer busy.
    other.clear_exit(vmsa_of(Vmpl3));
    other.raise(DONE);
    other.rest();
    svsm.await_flag(DONE);
    svsm.finish();
    guest.finishes_with([other, stub])
}

pub fn stub_ends_spin() -> Guest {
    a_stub_takes_a_vcpu_from_a_guest(&[0xeb, 0xfe])
}

pub fn stub_ends_halt() -> Guest {
    a_stub_takes_a_vcpu_from_a_guest(&STI_HLT)
}

pub fn stub_ends_fault() -> Guest {
    // mov rax, [rax]
    a_stub_takes_a_vcpu_from_a_guest(&[0x48, 0x8b, 0x00])
}

pub fn stub_lends_vcpu() -> Guest {
    let mut guest = Guest::with_planes(&[Vmpl1]);
    guest.enable(Vmpl2);
    let [mut offline, mut stub, mut online] = [Vmpl1; 3].map(|vmpl| guest.add(vmpl));
    let (mut guest, mut other) = with_two_vcpus(guest);
    let [svsm, l1, l2, _] = &mut guest.programs;
    other.create(1, Vmpl1, offline.vmsa);
    other.create(1, Vmpl2, vmsa_of(Vmpl2));
    other.run(Vmpl1);
    offline.msr_request(RESET_HOLD).never_completes();

    svsm.await_exit(offline.vmsa, EXIT_VMGEXIT);
    svsm.create(1, Vmpl1, stub.vmsa);
    svsm.run(Vmpl1);
    stub.enter_x2apic_mode();
    stub.run(Vmpl2);
    l2.raise(BUSY);
    l2.run(Vmpl0).never_completes();
    other.run(Vmpl1).never_completes();
    stub.send(0, 0x30);
    stub.halt().never_completes();
    l1.halt_for(0x30);
    l1.finds(BUSY, true);
    l1.run(Vmpl0);

    svsm.await_exit(stub.vmsa, HALTED);
    svsm.run(Vmpl1).never_completes();
    l1.create(1, Vmpl1, online.vmsa);
    l1.raise(DONE);
    l1.rest();
    online.await_flag(DONE);
    online.finish();
    guest.finishes_with([other, offline, stub, online])
}

pub fn stub_interrupts() -> Guest {
    let mut guest = Guest::with_planes(&[Vmpl1]);
    guest.enable(Vmpl2);
    let mut stub = guest.add(Vmpl1);
    let (mut guest, mut other) = with_two_vcpus(guest);
    let [svsm, l1, l2, _] = &mut guest.programs;
    other.create(1, Vmpl2, vmsa_of(Vmpl2));
    other.run(Vmpl2).never_completes();
    l2.enable_apic();
    l2.raise(BUSY);
    svsm.create(0, Vmpl2, stub.vmsa);
    svsm.run(Vmpl1).never_completes();

    l1.await_flag(BUSY);
    l1.run(Vmpl2);
    stub.enter_x2apic_mode();
    stub.send(1, 0x30);
    stub.run(Vmpl1);
    l2.halt_for(0x30);
    l2.write_msr(END_OF_INTERRUPT, 0);
    l2.raise(ASKED);

    // A stub goes on where it stopped.
    l1.await_flag(ASKED);
    l1.run(Vmpl2);
    stub.send(1, 0x31);
    stub.run(Vmpl1).never_completes();
    l2.spin_for(0x31);
    l2.raise(DONE);
    l2.rest();
    l1.await_flag(DONE);
    l1.finish();
    guest.finishes_with([other, stub])
}
