//! Where things lie in a guest's memory.

use snp_abi::Vmpl;
use std::ops::Range;

/// Page tables, descriptor tables, stacks, code and results.
pub const IMAGE: Range<u64> = 0x10_0000..0x14_0000;
pub(crate) const PML4: u64 = IMAGE.start;
pub(crate) const PDPT: u64 = PML4 + 0x1000;
pub(crate) const GDT: u64 = PML4 + 0x2000;
pub(crate) const IDT: u64 = GDT + 0x100;
pub(crate) const HANDLERS: u64 = PML4 + 0x3000;
pub(crate) const STACKS: u64 = PML4 + 0x5000;
/// The routine that writes a report, and its list of where each program has its results.
pub(crate) const REPORTER: u64 = PML4 + 0x8000;
pub(crate) const RESULT_LIST: u64 = REPORTER + 0x800;
/// A page for each further program, where every VMPL can read it.
pub(crate) const FURTHER_RESULTS: Range<u64> = PML4 + 0x9000..FLAGS;
pub(crate) const FLAGS: u64 = PML4 + 0xf000;
pub(crate) const GHCBS: u64 = 0x80_0000;

/// For a host that wants the first VMSA in the guest's memory.
pub(crate) const VMSA_IN_MEMORY: u64 = 0x30_1000;

/// For a guest that has a secrets page.
pub const SECRETS: u64 = 0x30_2000;

/// A 2 MiB page that the launch leaves alone.
pub const FREE: u64 = 0x40_0000;

/// Where the memory of a guest's own guest starts.
pub const INNER: u64 = 0x100_0000;

/// The virtual address of a page without the C-bit. With it, a page is mapped to itself.
pub const fn shared(address: u64) -> u64 {
    1 << 30 | address
}

/// The VMSA of the program that `vmpl` has in the image.
pub const fn vmsa_of(vmpl: Vmpl) -> u64 {
    IMAGE.end + 0x1000 * vmpl as u64
}
