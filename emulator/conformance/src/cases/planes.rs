//! VMPLs: their masks, their VMSAs, and the switches between them.

use crate::guest::Guest;
use crate::layout::{FREE, vmsa_of};
use crate::program::Flag;
use snp_abi::PageSize::Size4K;
use snp_abi::Vmpl::{Vmpl0, Vmpl1, Vmpl2};
use snp_abi::ghcb::{MsrCode, msr_run_vmpl};
use snp_abi::rmp::RmpStatus;
use snp_abi::vmsa::{EXIT_VMGEXIT, Vmsa};
use snp_abi::{Permissions, Vmpl};
use std::mem::offset_of;

const RESUMED: u64 = MsrCode::RUN_VMPL_RESPONSE.with(0);

fn field(vmpl: Vmpl, offset: usize) -> u64 {
    vmsa_of(vmpl) + offset as u64
}

pub fn vmpl_permissions() -> Guest {
    let mut guest = Guest::new();
    guest.attach(Vmpl1);
    let [svsm, l1, ..] = &mut guest.programs;
    svsm.pvalidate(FREE, Size4K, true);
    svsm.store(FREE, 7);
    svsm.rmpadjust(FREE, Vmpl1, Permissions::WRITE, false).gives(RmpStatus::FAIL_INPUT.0);
    svsm.rmpadjust(FREE, Vmpl1, Permissions::READ, false).gives(0u64);
    svsm.msr_request(msr_run_vmpl(Vmpl1)).never_completes();
    l1.load(FREE).gives(7u64);
    l1.pvalidate(FREE, Size4K, false).raises(13, 0);
    l1.rmpadjust(FREE, Vmpl1, Permissions::all(), false).gives(RmpStatus::FAIL_PERMISSION.0);
    l1.rmpadjust(FREE, Vmpl2, Permissions::all(), false).gives(RmpStatus::FAIL_PERMISSION.0);
    l1.rmpadjust(FREE, Vmpl2, Permissions::READ, false).gives(0u64);
    guest.finishes_at(Vmpl1)
}

pub fn vmpl_switch() -> Guest {
    const TO_XMM0: [u8; 5] = [0x66, 0x48, 0x0f, 0x6e, 0xc0];
    const FROM_XMM0: [u8; 5] = [0x66, 0x48, 0x0f, 0x7e, 0xc0];
    let mut guest = Guest::new();
    guest.attach(Vmpl1);
    let [svsm, l1, ..] = &mut guest.programs;
    svsm.step(&TO_XMM0, [1, 0, 0]);
    svsm.msr_request(msr_run_vmpl(Vmpl1)).answers(RESUMED);
    l1.step(&FROM_XMM0, [0; 3]).gives(0u64);
    l1.step(&TO_XMM0, [2, 0, 0]);
    l1.msr_request(msr_run_vmpl(Vmpl0)).answers(RESUMED);
    svsm.step(&FROM_XMM0, [0; 3]).gives(1u64);
    svsm.load(field(Vmpl1, offset_of!(Vmsa, guest_exit_code))).gives(EXIT_VMGEXIT);
    svsm.load(field(Vmpl1, offset_of!(Vmsa, fpreg_xmm))).gives(2u64);
    svsm.store(field(Vmpl1, offset_of!(Vmsa, fpreg_xmm)), 3);
    svsm.msr_request(msr_run_vmpl(Vmpl1)).never_completes();
    l1.step(&FROM_XMM0, [0; 3]).gives(3u64);
    guest.finishes_at(Vmpl1)
}

pub fn busy_vmsa() -> Guest {
    let mut guest = Guest::new();
    guest.attach(Vmpl1);
    let [svsm, l1, ..] = &mut guest.programs;
    svsm.rmpadjust(vmsa_of(Vmpl1), Vmpl1, Permissions::READ, true).gives(0u64);
    svsm.msr_request(msr_run_vmpl(Vmpl1)).never_completes();
    l1.rmpadjust(vmsa_of(Vmpl1), Vmpl2, Permissions::READ, false).gives(RmpStatus::FAIL_INUSE.0);
    guest.finishes_at(Vmpl1)
}

pub fn disabled_vmsa() -> Guest {
    let mut guest = Guest::new();
    guest.attach(Vmpl1);
    guest.programs[0].store(field(Vmpl1, offset_of!(Vmsa, efer)), 0xd00);
    guest.programs[0].report();
    guest.programs[0].msr_request(msr_run_vmpl(Vmpl1)).never_completes();
    guest.ends_with("cannot be entered: its EFER.SVME is clear")
}

/// KVM finds the page mapped and private, so it enters the guest again. No patch of the series changes that.
pub fn forbidden_access() -> Guest {
    const TRYING: Flag = Flag(0);
    const GRANTING: Flag = Flag(1);
    const GRANTED: Flag = Flag(2);
    let mut guest = Guest::with_planes(&[Vmpl1, Vmpl2]);
    let mut other = guest.add_vcpu();
    let [svsm, l1, l2, _] = &mut guest.programs;
    svsm.pvalidate(FREE, Size4K, true);
    svsm.store(FREE, 7);
    svsm.run(Vmpl1).never_completes();
    l1.run(Vmpl2).never_completes();
    l2.raise(TRYING);
    l2.load(FREE).gives(7u64);
    l2.finds(GRANTING, true);

    other.await_flag(TRYING);
    // For longer than the watchdog allows the device plane.
    (0..6).for_each(|_| other.linger());
    other.raise(GRANTING);
    other.rmpadjust(FREE, Vmpl2, Permissions::READ, false).gives(0u64);
    other.raise(GRANTED);
    other.rest();
    l2.await_flag(GRANTED);
    l2.finish();
    guest.finishes_with([other])
}
