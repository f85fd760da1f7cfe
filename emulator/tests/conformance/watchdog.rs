//! The runs that the emulator ends, where KVM would hang.

use crate::run::check;
use conformance::Guest;
use conformance::layout::FREE;
use snp_abi::PageSize::Size4K;
use snp_abi::Permissions;
use snp_abi::Vmpl::{Vmpl1, Vmpl2};

#[test]
fn a_halt_that_nothing_can_end_ends_the_vm() {
    let mut guest = Guest::new();
    guest.programs[0].halt().never_completes();
    check(&guest.ends_with("every vCPU has halted"));
}

#[test]
fn a_write_to_a_page_that_may_only_be_read_ends_the_run() {
    let mut guest = Guest::with_planes(&[Vmpl1]);
    let [svsm, l1, ..] = &mut guest.programs;
    svsm.pvalidate(FREE, Size4K, true);
    svsm.rmpadjust(FREE, Vmpl1, Permissions::READ, false).gives(0u64);
    svsm.run(Vmpl1).never_completes();
    l1.load(FREE);
    l1.store(FREE, 8).never_completes();
    check(&guest.ends_with("RMP violation: VMPL1 tried to write page 0x400000"));
}

#[test]
fn a_forbidden_access_that_no_vcpu_is_left_to_allow_ends_the_run() {
    let mut guest = Guest::with_planes(&[Vmpl1, Vmpl2]);
    let [svsm, l1, l2, _] = &mut guest.programs;
    svsm.pvalidate(FREE, Size4K, true);
    svsm.run(Vmpl1).never_completes();
    l1.run(Vmpl2).never_completes();
    l2.load(FREE).never_completes();
    check(&guest.ends_with("RMP violation: VMPL2 tried to read page 0x400000"));
}
