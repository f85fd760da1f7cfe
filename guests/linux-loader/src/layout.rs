//! Where the parts of a Linux image lie, counted from its first page.

use nested_guest_abi::dedicated::DEDICATION_OFFSET;
use snp_abi::{HUGE_PAGE_SIZE, PAGE_SIZE, Page};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Linux validates memory in units of this size, so each is launched whole or not at all. An image's first unit is
/// not RAM to Linux: it holds the [`Table`]s. The kernel starts the second.
pub const UNIT: u64 = HUGE_PAGE_SIZE as u64;

/// The virtual address at which the loader sees that first unit.
pub const LINK_ORIGIN: u64 = 0xffff_ffff_8000_0000;

/// An offset in [`Table::CommandLine`]. Linux takes no longer a line.
pub const SECOND_LINE: usize = 2048;

/// The pages of the first unit, by their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    /// The SVSM's map of a `vmpl` guest's window, or IGVM's map of a `keyed` guest's RAM.
    MemoryMap,
    /// What the VMM must know of the image.
    Board,
    /// The SVSM or the AMD-SP writes it.
    Secrets,
    /// The VMM writes it.
    Cpuid,
    /// The boot vCPU's.
    CallingArea,
    /// Holds the [`Settings`].
    Settings,
    /// A `vmpl` guest's first VMSA.
    Vmsa,
    /// Linux's zero page.
    BootParams,
    /// It ends with a NUL. So does the one for dedicated vCPUs, at [`SECOND_LINE`].
    CommandLine,
    /// Names the secrets and CPUID pages to Linux.
    SnpBlob,
    /// The system table and its memory map.
    Efi,
    /// The RSDP and all other tables.
    Acpi,
    /// Starts with the number of vCPUs, in 32 bits.
    Vcpus,
    /// The first page tables: the root, and the one table below it.
    Paging,
    /// The four page directories that map the first 4 GiB to themselves, as far as the image fills them.
    Identity = 15,
    /// The page directory for [`LINK_ORIGIN`].
    Linked = 19,
    /// The units that Linux has yet to validate.
    Unaccepted,
    /// L1 writes it, if the image can run on dedicated vCPUs. Otherwise it is measured zeros.
    Dedication = (DEDICATION_OFFSET / PAGE_SIZE as u64) as isize,
    /// The loader's stack, which ends where the loader starts.
    Stack,
    /// Its executable. `loader.ld` has this number too.
    Loader = 40,
}

impl Table {
    /// In bytes.
    pub const fn offset(self) -> u64 {
        self as u64 * PAGE_SIZE as u64
    }
}

/// The builder's choices. The page is measured, so the loader trusts it. Places are offsets in bytes.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Settings {
    /// 1 in a `keyed` guest's image, and else 0.
    pub keyed: u64,
    /// The kernel's `startup_64`.
    pub entry: u64,
    /// Where the initramfs starts.
    pub initrd: u64,
    /// In bytes.
    pub initrd_size: u64,
    /// The end of the last launched unit.
    pub launched: u64,
    /// RAM must reach this far without a gap. With less, Linux would go on with a part of its initramfs.
    pub needed: u64,
    /// For each unit, 1 if it stands for zeros and was launched unmeasured, for the loader to clear.
    pub blank: [u8; 2048],
}

/// A page of zeros with each of `fields` at its offset.
pub(crate) fn lay_out(fields: &[(usize, &[u8])]) -> Page {
    let mut page = [0; PAGE_SIZE];
    for (offset, bytes) in fields {
        page[*offset..][..bytes.len()].copy_from_slice(bytes);
    }
    page
}
