//! AP Creation. All of it is from patch 57/60, "kvm: sev: Allow for VMPL level specification in AP create".

use crate::guest::Guest;
use crate::layout::vmsa_of;
use crate::program::{Flag, Program, RDMSR};
use crate::requests::{
    APIC_BASE, APIC_PAGE, HALTED, IN_SERVICE, INIT, LVT_TIMER, RESET_HOLD, SIPI, SPURIOUS, TASK_PRIORITY,
    TO_SELF, X2APIC,
};
use snp_abi::Vmpl::{self, Vmpl0, Vmpl1, Vmpl2, Vmpl3};
use snp_abi::ghcb::{ApRequest, ExitCode, Field, MSR_GHCB, Malformed, MsrCode};
use snp_abi::vmsa::{EXIT_VMGEXIT, SevFeatures};

const ASKED: Flag = Flag(0);
const STARTED: Flag = Flag(1);

#[track_caller]
fn is_refused(program: &mut Program) {
    program.reply(Field::ExitInfo2).gives(Malformed::INVALID_INPUT.0);
}

pub fn creation_rights() -> Guest {
    let mut guest = Guest { vcpus: 2, ..Guest::with_planes(&[Vmpl1, Vmpl2]) };
    let mut successor = guest.add(Vmpl1);
    let [svsm, l1, l2, _] = &mut guest.programs;
    svsm.ap_creation(ApRequest::CREATE, 0, Vmpl0, vmsa_of(Vmpl0));
    is_refused(svsm);
    svsm.run(Vmpl1).never_completes();
    l1.ap_creation(ApRequest::CREATE, 1, Vmpl0, vmsa_of(Vmpl0));
    is_refused(l1);
    let other_features = [(Field::Rax, (SevFeatures::SNP_ACTIVE | SevFeatures::DEBUG_SWAP).0)];
    l1.request(
        ExitCode::AP_CREATION,
        [ApRequest::CREATE.exit_info(1, Vmpl2), vmsa_of(Vmpl2)],
        &other_features,
    );
    is_refused(l1);
    l1.run(Vmpl2).never_completes();
    l2.create(0, Vmpl1, successor.vmsa);
    l2.run(Vmpl1).never_completes();
    successor.finish();
    guest.finishes_with([successor])
}

fn a_vmsa_of_vmpl1_replaces(plane: Vmpl) -> Guest {
    let mut guest = Guest::with_planes(&[Vmpl1, Vmpl2, Vmpl3]);
    let mut successor = guest.add(Vmpl1);
    guest.programs[0].run(Vmpl1).never_completes();
    if plane != Vmpl1 {
        guest.programs[1].run(plane).never_completes();
    }
    let first = &mut guest.programs[plane.index()];
    first.enable_apic();
    first.write_msr(LVT_TIMER, 0x31);
    first.send(0, TO_SELF | 0x30);
    first.spin_for(0x30);
    first.write_msr(TASK_PRIORITY, 0x20);
    first.ap_creation(ApRequest::CREATE, 0, plane, successor.vmsa).never_completes();

    let ghcb = first.last_ghcb();
    successor.step(&RDMSR, [0, MSR_GHCB.into(), 0]).answers(ghcb);
    // The page is still registered, or this would end the VM.
    successor.msr_request(ghcb);
    for (msr, value) in [(SPURIOUS, 0xffu64), (LVT_TIMER, 1 << 16), (TASK_PRIORITY, 0), (IN_SERVICE, 0)] {
        successor.read_msr(msr).gives(value);
    }
    if plane != Vmpl1 {
        successor.read_msr(APIC_BASE).gives(APIC_PAGE | X2APIC);
    }
    successor.finish();
    guest.finishes_with([successor])
}

pub fn replace_plane_1() -> Guest {
    a_vmsa_of_vmpl1_replaces(Vmpl1)
}

pub fn replace_plane_2() -> Guest {
    a_vmsa_of_vmpl1_replaces(Vmpl2)
}

pub fn replace_plane_3() -> Guest {
    a_vmsa_of_vmpl1_replaces(Vmpl3)
}

pub fn create_wakes() -> Guest {
    let mut guest = Guest::new();
    guest.enable(Vmpl1);
    let mut other = guest.add_vcpu();
    let [svsm, l1, ..] = &mut guest.programs;
    other.halt();
    svsm.await_exit(other.vmsa, HALTED);
    svsm.create(1, Vmpl1, vmsa_of(Vmpl1));
    svsm.raise(ASKED);
    svsm.rest();
    other.await_flag(ASKED);
    other.linger();
    other.finds(STARTED, false);
    other.run(Vmpl1).never_completes();
    l1.raise(STARTED);
    l1.finish();
    guest.finishes_with([other])
}

pub fn create_awaits_sipi() -> Guest {
    let mut guest = Guest { vcpus: 2, ..Guest::new() };
    let mut other = guest.add(Vmpl0);
    let svsm = &mut guest.programs[0];
    svsm.enter_x2apic_mode();
    svsm.ap_creation(ApRequest::CREATE_ON_INIT, 1, Vmpl0, other.vmsa);
    svsm.linger();
    svsm.raise(ASKED);
    svsm.send(1, INIT);
    svsm.send(1, SIPI);
    other.finds(ASKED, true);
    other.msr_request(RESET_HOLD).answers(MsrCode::AP_RESET_HOLD_RESPONSE.with(1));
    svsm.await_exit(other.vmsa, EXIT_VMGEXIT);
    svsm.send(1, INIT);
    svsm.send(1, SIPI);
    svsm.raise(STARTED);
    svsm.rest();
    other.await_flag(STARTED);
    other.finish();
    guest.finishes_with([other])
}

pub fn create_awaits_run() -> Guest {
    let mut guest = Guest::new();
    guest.enable(Vmpl1);
    let [svsm, l1, ..] = &mut guest.programs;
    svsm.ap_creation(ApRequest::CREATE_ON_INIT, 0, Vmpl1, vmsa_of(Vmpl1));
    svsm.raise(ASKED);
    svsm.run(Vmpl1).never_completes();
    l1.finds(ASKED, true);
    guest.finishes_at(Vmpl1)
}

pub fn destroyed_plane() -> Guest {
    const INTERRUPTED: u64 = 0x60;
    let mut guest = Guest::new();
    let mut other = guest.add_vcpu();
    other.raise(STARTED);
    other.spin().never_completes();
    let svsm = &mut guest.programs[0];
    svsm.await_flag(STARTED);
    svsm.ap_creation(ApRequest::DESTROY, 1, Vmpl0, 0);
    svsm.await_exit(other.vmsa, INTERRUPTED);
    svsm.linger();
    svsm.report();
    svsm.ap_creation(ApRequest::CREATE, 1, Vmpl1, vmsa_of(Vmpl1));
    // The VM may end before that request returns.
    svsm.steps.pop();
    svsm.rest();
    guest.further.push(other);
    guest.ends_with("the plane of VMPL0 was woken, and has no VMSA (vCPU 1")
}

/// With QEMU's patch 6/10, "accel/kvm: Handle KVM_PLANE_EVENT_CREATE_CPU event".
pub fn missing_vcpu() -> Guest {
    let mut guest = Guest::new();
    guest.programs[0].report();
    guest.programs[0].ap_creation(ApRequest::CREATE, 3, Vmpl1, vmsa_of(Vmpl1)).never_completes();
    guest.ends_with("AP Creation on APIC id 3, which no vCPU has")
}
