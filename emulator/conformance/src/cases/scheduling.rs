//! Which plane of a vCPU runs. VMPL1 always runs before a higher one, which makes it the device plane.

use crate::guest::Guest;
use crate::layout::vmsa_of;
use crate::program::{Flag, Program, STI_HLT};
use crate::requests::{HALTED, RESET_HOLD};
use snp_abi::Vmpl::{self, Vmpl0, Vmpl1, Vmpl2, Vmpl3};
use snp_abi::ghcb::{ExitCode, Field, Malformed, MsrCode, REPLY_MALFORMED};
use snp_abi::vmsa::EXIT_VMGEXIT;

const SPINNING: Flag = Flag(0);
const PREEMPTED: Flag = Flag(1);
const RESUMED: Flag = Flag(2);
const WAKING: Flag = Flag(3);
const SENT: Flag = Flag(4);
const CLEARED: Flag = Flag(5);

/// Plane 0 has just preempted plane 2, which raises `RESUMED` if it runs again. The program is the second vCPU's.
fn with_preempted_plane() -> (Guest, Program) {
    let mut guest = Guest::with_planes(&[Vmpl1, Vmpl2, Vmpl3]);
    let mut other = guest.add_vcpu();
    let [svsm, l1, l2, _] = &mut guest.programs;
    svsm.listen();
    svsm.run(Vmpl1);
    l1.run(Vmpl2);
    l2.raise(SPINNING);
    other.await_flag(SPINNING);
    other.enter_x2apic_mode();
    other.send(0, 0x30);
    other.raise(SENT);
    svsm.has_heard(0x30);
    svsm.await_flag(SENT);
    svsm.raise(PREEMPTED);
    l2.await_flag(PREEMPTED);
    l2.raise(RESUMED);
    (guest, other)
}

/// Patches 35/60, "kvm: Add VCPU plane-scheduling state and helpers", and 52/60, "kvm: x86: Switch to plane0 if it
/// has events".
pub fn preempted_plane() -> Guest {
    let (mut guest, mut other) = with_preempted_plane();
    other.rest();
    let [svsm, l1, l2, l3] = &mut guest.programs;
    l1.steps.last_mut().unwrap().never_completes();
    svsm.run(Vmpl3).never_completes();
    // Asking for itself only stops a plane.
    l2.run(Vmpl2).never_completes();
    l3.finds(RESUMED, true);
    l3.finish();
    guest.finishes_with([other])
}

/// Patch 47/60, "kvm: x86: Select a plane to run": only Run VMPL and plane 0's events lead to another choice.
fn a_plane_that_waits_keeps_the_vcpu(holds: bool) -> Guest {
    let (mut guest, mut other) = with_preempted_plane();
    let [svsm, l1, l2, _] = &mut guest.programs;
    svsm.clear_exit(vmsa_of(Vmpl1));
    svsm.raise(CLEARED);
    svsm.run(Vmpl1).never_completes();
    if holds {
        l1.msr_request(RESET_HOLD).answers(MsrCode::AP_RESET_HOLD_RESPONSE.with(0));
    } else {
        l1.halt();
    }
    other.await_flag(CLEARED);
    other.await_exit(vmsa_of(Vmpl1), if holds { EXIT_VMGEXIT } else { HALTED });
    other.linger();
    other.create(0, Vmpl3, vmsa_of(Vmpl3));
    other.raise(WAKING);
    other.rest();
    l1.finds(RESUMED, false);
    l1.await_flag(WAKING);
    l1.run(Vmpl3).never_completes();
    l2.finish();
    guest.finishes_with([other])
}

pub fn halt_keeps_vcpu() -> Guest {
    a_plane_that_waits_keeps_the_vcpu(false)
}

pub fn hold_keeps_vcpu() -> Guest {
    a_plane_that_waits_keeps_the_vcpu(true)
}

/// Patch 35/60, "kvm: Add VCPU plane-scheduling state and helpers".
pub fn default_plane() -> Guest {
    let mut guest = Guest::with_planes(&[Vmpl1]);
    let [svsm, l1, ..] = &mut guest.programs;
    svsm.run(Vmpl1).answers(MsrCode::RUN_VMPL_RESPONSE.with(0));
    l1.raise(RESUMED);
    l1.run(Vmpl1).never_completes();
    svsm.finds(RESUMED, true);
    guest.finishes_at(Vmpl0)
}

/// Patch 58/60, "kvm: svm: Invoke a specified VMPL level VMSA for the vCPU".
pub fn missing_plane() -> Guest {
    let mut guest = Guest::new();
    let svsm = &mut guest.programs[0];
    svsm.request(ExitCode::RUN_VMPL, [2, 0], &[]);
    svsm.reply(Field::ExitInfo1).gives(REPLY_MALFORMED);
    svsm.reply(Field::ExitInfo2).gives(Malformed::INVALID_INPUT.0);
    svsm.msr_request(MsrCode::RUN_VMPL_REQUEST.with(4 << 20))
        .answers(MsrCode::RUN_VMPL_RESPONSE.with(1 << 20));
    svsm.report();
    svsm.run(Vmpl2).never_completes();
    guest.ends_with("asked to run VMPL2, for which this vCPU has no plane")
}

/// Patch 47/60, "kvm: x86: Select a plane to run": the loop that looks at the timer runs for one plane. No patch
/// adds the #HV timer.
pub fn plane_timers() -> Guest {
    let mut guest = Guest::with_planes(&[Vmpl1]);
    let [svsm, l1, ..] = &mut guest.programs;
    svsm.listen();
    svsm.request(ExitCode::HV_TIMER, [1, 0], &[]);
    svsm.reply(Field::ExitInfo2).gives(Malformed::INVALID_EVENT.0);
    svsm.start_timer(0x30, 100);
    svsm.run(Vmpl1);
    l1.enable_apic();
    l1.start_timer(0x31, 150);
    l1.spin_for(0x31);
    l1.raise(RESUMED);
    l1.run(Vmpl0).never_completes();
    svsm.finds(RESUMED, true);
    svsm.has_heard(0x30);
    guest.finishes_at(Vmpl0)
}

/// Patch 52/60, "kvm: x86: Switch to plane0 if it has events", which looks only on the way into the guest.
fn plane_0_waits_for_the_end_of_a_halt(halter: Vmpl) -> Guest {
    let mut guest = Guest::with_planes(&[Vmpl1, Vmpl2]);
    let mut other = guest.add_vcpu();
    guest.programs[0].listen();
    guest.programs[0].run(Vmpl1);
    if halter == Vmpl2 {
        guest.programs[1].run(Vmpl2).never_completes();
    }
    // Once it is woken, plane 0 goes first.
    guest.programs[halter.index()].step(&STI_HLT, [0; 3]).never_completes();

    other.await_exit(vmsa_of(halter), HALTED);
    other.enter_x2apic_mode();
    other.send(0, 0x30);
    other.linger();
    other.raise(WAKING);
    other.create(0, Vmpl3, vmsa_of(Vmpl3));
    other.raise(SENT);
    other.rest();

    let svsm = &mut guest.programs[0];
    svsm.finds(WAKING, true);
    svsm.has_heard(0x30);
    svsm.await_flag(SENT);
    svsm.finish();
    guest.finishes_with([other])
}

pub fn plane_1_sleeps_on() -> Guest {
    plane_0_waits_for_the_end_of_a_halt(Vmpl1)
}

pub fn plane_2_sleeps_on() -> Guest {
    plane_0_waits_for_the_end_of_a_halt(Vmpl2)
}
