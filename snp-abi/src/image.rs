//! The contract between this project's SVSM kernel and the builder of its image. See docs/internals/kernel.md.

use crate::program::Program;
use crate::{Gpa, PAGE_SIZE};
use core::ops::Range;

/// The start of the SVSM's memory, far above the RAM that OVMF validates for itself.
pub const SVSM_BASE: Gpa = Gpa(512 << 30);

/// The virtual address at which the kernel sees [`SVSM_BASE`].
pub const SVSM_VIRTUAL_BASE: u64 = 0xffff_ffff_8000_0000;

const fn svsm_page(number: u64) -> Gpa {
    Gpa(SVSM_BASE.0 + number * PAGE_SIZE as u64)
}

/// Holds the [`BootParameters`].
pub const PARAMETERS_PAGE: Gpa = svsm_page(0);
/// The AMD-SP writes it at launch. It holds VMPCK0.
pub const SECRETS_PAGE: Gpa = svsm_page(1);
/// Unmeasured. The loader writes the number of vCPUs to its first 32 bits.
pub const VCPU_COUNT_PAGE: Gpa = svsm_page(2);
/// Unmeasured. The loader writes an IGVM memory map to it.
pub const MEMORY_MAP_PAGE: Gpa = svsm_page(3);
/// The first VMSA, in an image that has it in memory. The kernel never touches or validates this page.
pub const VMSA_PAGE: Gpa = svsm_page(4);
/// Where the kernel's executable starts.
pub const KERNEL_START: Gpa = svsm_page(5);

/// What the 32-bit entry needs below 4 GiB: the CPUID page, then the stub. A 4 MiB firmware follows it.
pub const STUB: Range<Gpa> = Gpa(0xffbf_b000)..Gpa(0xffc0_0000);
/// The stub finds the C-bit in it.
pub const CPUID_PAGE: Gpa = STUB.start;
/// The entry point, in 32-bit protected mode.
pub const STUB_CODE: Gpa = Gpa(CPUID_PAGE.0 + PAGE_SIZE as u64);

/// The room in [`BootParameters::firmware`].
pub const MAX_FIRMWARE_RANGES: usize = 32;

wire_struct! {
    /// Whole pages, up to but not including `end`.
    FirmwareRange[16] {
        start: Gpa,
        end: Gpa,
    }
}

wire_struct! {
    /// The builder's choices. The page is measured, so the kernel trusts it.
    BootParameters[0x2b0] {
        tag: [u8; 8],
        version: u32,
        l1_vmpl: u8,
        /// From 0 for none to 5 for traces, as the `log` crate counts.
        log_level: u8,
        firmware_count: u16,
        /// The size of the SVSM's memory in bytes, a multiple of 2 MiB.
        memory_size @ 0x10: u64,
        /// The pages in which L1's firmware expects its secrets, CPUID table and calling area.
        l1_secrets: Gpa,
        l1_cpuid: Gpa,
        l1_calling_area: Gpa,
        /// The launched pages that are L1's, those three among them.
        firmware @ 0x30: [FirmwareRange; MAX_FIRMWARE_RANGES],
        /// By their [`Role`](crate::program::Role). They lie after the kernel. An image has both or neither.
        programs @ 0x230: [Program; 2],
        /// The digest of the author key, or without one of the ID key, whose updates may open the programs' state.
        /// Zeros for none.
        state_signer @ 0x280: [u8; 48],
    }
}

impl BootParameters {
    /// Tells an image of the SVSM from any other.
    pub const TAG: [u8; 8] = *b"NSVSMBP\0";
    /// The kernel starts under no other.
    pub const VERSION: u32 = 1;
}
