//! Validation, page sizes and conversions.

use crate::guest::Guest;
use crate::layout::{FREE, shared};
use crate::program::header;
use snp_abi::PageSize::{Size2M, Size4K};
use snp_abi::ghcb::{ExitCode, PageOperation, PageStateEntry};
use snp_abi::rmp::RmpStatus;
use snp_abi::{Gpa, Permissions, Vmpl};
use zerocopy::IntoBytes;

const SECRET: u64 = 0x5ec2_e75e_c2e7;
const GARBAGE: u64 = 0xcccc_cccc_cccc_cccc;

pub fn validation() -> Guest {
    let mut guest = Guest::new();
    let program = &mut guest.programs[0];
    program.load(FREE).raises(29, 0x404);
    program.rmpadjust(FREE, Vmpl::Vmpl1, Permissions::READ, false).raises(29, 0x404);
    program.pvalidate(FREE, Size4K, true).gives(0u64).carry(false);
    program.pvalidate(FREE, Size4K, true).gives(0u64).carry(true);
    program.store(FREE, SECRET);
    program.load(FREE).gives(SECRET);
    program.pvalidate(FREE, Size4K, false).gives(0u64).carry(false);
    program.store(FREE, 0).raises(29, 0x404);
    program.pvalidate(shared(FREE), Size4K, true).raises(14, 9);
    program.step(&[0x0f, 0x0b], [0; 3]).raises(6, 0);
    guest.finishes_at(Vmpl::Vmpl0)
}

pub fn conversion() -> Guest {
    let mut guest = Guest::new();
    let program = &mut guest.programs[0];
    let last = FREE + 0xff8;
    program.store(shared(last), SECRET);
    program.load(shared(last)).gives(SECRET);
    program.convert(FREE, PageOperation::PRIVATE);
    program.pvalidate(FREE, Size4K, true);
    program.load(last).gives(GARBAGE).in_place_of(SECRET);
    program.store(last, SECRET);
    program.convert(FREE, PageOperation::SHARED);
    program.load(shared(last)).gives(GARBAGE).in_place_of(SECRET);
    program.convert(FREE, PageOperation::PRIVATE);
    program.load(last).raises(29, 0x404);
    guest.finishes_at(Vmpl::Vmpl0)
}

pub fn large_pages() -> Guest {
    let mut guest = Guest::new();
    let program = &mut guest.programs[0];
    let entry = PageStateEntry::new(Gpa(FREE).frame(), Size2M, PageOperation::PRIVATE);
    program.raw_request(&header(ExitCode::PAGE_STATE_CHANGE, [0; 2]), [0, entry.bits].as_bytes());
    program.pvalidate(FREE + 0x1000, Size2M, true).gives(RmpStatus::FAIL_INPUT.0);
    program.pvalidate(FREE, Size2M, true).gives(0u64).carry(false);
    program.store(FREE + 0x1f_f000, SECRET);
    program.pvalidate(FREE + 0x1000, Size4K, false).gives(0u64).carry(false);
    program.load(FREE + 0x1000).raises(29, 0x404);
    program.load(FREE + 0x1f_f000).gives(SECRET);
    program.pvalidate(FREE, Size2M, false).gives(RmpStatus::FAIL_SIZEMISMATCH.0);
    guest.finishes_at(Vmpl::Vmpl0)
}

/// KVM passes such a fault to QEMU, which takes it as a request. No patch of the series changes that.
pub fn implicit_conversion() -> Guest {
    let mut guest = Guest::new();
    let program = &mut guest.programs[0];
    program.pvalidate(FREE, Size4K, true).gives(0u64);
    program.store(shared(FREE), 7);
    program.load(shared(FREE)).gives(7u64);
    program.load(FREE).raises(29, 0x404);
    guest.finishes_at(Vmpl::Vmpl0)
}
