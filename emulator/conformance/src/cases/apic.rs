//! The APIC of a plane that has no devices. By patch 42/60, "kvm: x86: Make local APIC code aware of planes", it is
//! KVM's ordinary one.

use crate::guest::Guest;
use crate::layout::{FREE, shared};
use crate::program::{Flag, Program};
use crate::requests::{
    APIC_BASE, APIC_PAGE, BOOT_CPU, END_OF_INTERRUPT, IN_SERVICE, LVT_TIMER, NMI, REQUESTED, SPURIOUS,
    TASK_PRIORITY, TO_SELF, X2APIC, XAPIC,
};
use snp_abi::Vmpl::{Vmpl0, Vmpl1, Vmpl2};
use snp_abi::ghcb::ExitCode;

const PERIODIC: u64 = 1 << 17;
const PARAVIRTUAL_EOI: u64 = 0x4b56_4d04;
/// Lets in any interrupt that waits: sti; nop; cli.
const WINDOW: [u8; 3] = [0xfb, 0x90, 0xfa];

/// A guest with a program on plane 2.
#[track_caller]
fn on_plane_2(write: impl FnOnce(&mut Program)) -> Guest {
    let mut guest = Guest::with_planes(&[Vmpl1, Vmpl2]);
    let [svsm, l1, l2, _] = &mut guest.programs;
    svsm.run(Vmpl1).never_completes();
    // None of this is plane 2's.
    l1.enable_apic();
    l1.write_msr(TASK_PRIORITY, 0xf0);
    l1.run(Vmpl2).never_completes();
    write(l2);
    guest.finishes_at(Vmpl2)
}

pub fn apic_modes() -> Guest {
    on_plane_2(|plane| {
        plane.read_msr(APIC_BASE).gives(APIC_PAGE | XAPIC | BOOT_CPU);
        plane.read_msr(SPURIOUS);
        plane.is_told_to_raise_gp();
        plane.read_xapic(0xf0).gives(0xffu64);
        plane.enter_x2apic_mode();
        plane.read_msr(SPURIOUS).gives(0xffu64);
        plane.read_xapic(0xf0).gives(u32::MAX);
        plane.write_msr(APIC_BASE, APIC_PAGE | XAPIC);
        plane.is_told_to_raise_gp();
        plane.write_msr(APIC_BASE, APIC_PAGE);
        plane.write_msr(APIC_BASE, APIC_PAGE | X2APIC);
        plane.is_told_to_raise_gp();
        plane.read_msr(APIC_BASE).gives(APIC_PAGE);
    })
}

pub fn logical_ids() -> Guest {
    on_plane_2(|plane| {
        plane.write_xapic(0xf0, 0x1ff);
        plane.write_xapic(0xd0, 4 << 24);
        for (destination, vector) in [(3, 0x31), (6, 0x30)] {
            plane.write_xapic(0x310, destination << 24);
            plane.write_xapic(0x300, 1 << 11 | vector);
        }
        plane.read_xapic(0x210).gives(1u64 << 0x10);
        plane.spin_for(0x30);
    })
}

pub fn apic_priorities() -> Guest {
    const TO_CR8: [u8; 4] = [0x44, 0x0f, 0x22, 0xc0];
    on_plane_2(|plane| {
        plane.enter_x2apic_mode();
        plane.send(0, 0x3f);
        plane.write_msr(LVT_TIMER, 0x30);
        plane.read_msr(LVT_TIMER).gives(1u64 << 16 | 0x30);
        plane.write_msr(SPURIOUS, 0x1ff);
        plane.send(0, 0x30);
        plane.send(0, TO_SELF | 0x31);
        plane.read_msr(REQUESTED).gives(3u64 << 0x10);
        // QEMU would abort on this, now that an interrupt waits.
        plane.step(&TO_CR8, [0; 3]);
        plane.spin_for(0x31);
        plane.step(&WINDOW, [0; 3]);
        plane.write_msr(TASK_PRIORITY, 0x30);
        plane.write_msr(END_OF_INTERRUPT, 0);
        plane.step(&WINDOW, [0; 3]);
        plane.write_msr(TASK_PRIORITY, 0);
        // In the shadow of STI the HLT comes first, and so cannot miss the interrupt.
        plane.halt_for(0x30);
    })
}

pub fn apic_timer() -> Guest {
    on_plane_2(|plane| {
        plane.enable_apic();
        plane.start_timer(0x30, 20);
        plane.halt_for(0x30);
        plane.write_msr(END_OF_INTERRUPT, 0);
        plane.start_timer(PERIODIC | 0x31, 20);
        plane.spin_for(0x31);
        plane.write_msr(END_OF_INTERRUPT, 0);
        plane.halt_for(0x31);
    })
}

pub fn second_nmi() -> Guest {
    on_plane_2(|plane| {
        plane.enter_x2apic_mode();
        plane.send(0, NMI).raises(2, 0);
        plane.send(0, NMI);
        plane.request(ExitCode::NMI_COMPLETE, [0; 2], &[]).raises(2, 0);
    })
}

pub fn paravirtual_eoi() -> Guest {
    on_plane_2(|plane| {
        plane.enable_apic();
        plane.write_msr(PARAVIRTUAL_EOI, FREE | 1);
        plane.send(0, 0x30);
        plane.send(0, 0x31);
        plane.spin_for(0x31);
        plane.load(shared(FREE)).gives(0u64);
        plane.write_msr(END_OF_INTERRUPT, 0);
        plane.spin_for(0x30);
        plane.load(shared(FREE)).gives(1u64);
        plane.read_msr(IN_SERVICE).gives(1u64 << 0x10);
        plane.store(shared(FREE), 0);
        plane.read_msr(IN_SERVICE).gives(0u64);
    })
}

pub fn plane_ipi() -> Guest {
    const READY: Flag = Flag(0);
    const SENT: Flag = Flag(1);
    const HAS_DEVICES: Flag = Flag(2);
    let mut guest = Guest::with_planes(&[Vmpl1, Vmpl2]);
    let mut second = guest.add(Vmpl2);
    let mut other = guest.add_vcpu();
    let [svsm, l1, l2, _] = &mut guest.programs;
    svsm.run(Vmpl1).never_completes();
    l1.raise(HAS_DEVICES);
    l1.run(Vmpl2).never_completes();
    l2.await_flag(READY);
    l2.enter_x2apic_mode();
    l2.send(1, 0x30);
    l2.raise(SENT);
    l2.rest();

    other.await_flag(HAS_DEVICES);
    other.listen();
    other.create(1, Vmpl2, second.vmsa);
    other.run(Vmpl2);
    second.read_msr(APIC_BASE).gives(APIC_PAGE | XAPIC);
    second.read_xapic(0x20).gives(1u64 << 24);
    second.enable_apic();
    second.raise(READY);
    second.halt_for(0x30);
    second.run(Vmpl0).never_completes();
    other.has_heard(0);
    other.await_flag(SENT);
    other.finish();
    guest.finishes_with([other, second])
}
