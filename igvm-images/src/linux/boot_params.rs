//! What Linux's boot protocol hands the kernel: the zero page, and the blob that names the SNP pages.

use super::{Layout, Table, efi, lay_out};
use snp_abi::{PAGE_SIZE, Page};
use std::ops::Range;
use zerocopy::IntoBytes;

const E820_RAM: u32 = 1;
/// Unlike reserved memory, Linux maps this as private.
const E820_ACPI: u32 = 3;

/// On a PC, Linux would read the BIOS data area, which is L1's. This one has no other effect on x86-64.
const SUBARCH_CE4100: u32 = 4;

const PROTOCOL_VERSION: u16 = 0x020f;
const UNREGISTERED_LOADER: u8 = 0xff;

pub(super) fn page(layout: &Layout) -> Page {
    let entry = |range: &Range<u64>, kind: u32| {
        [[range.start, range.end - range.start].as_bytes(), kind.as_bytes()].concat()
    };
    let e820 = [
        entry(&layout.low, E820_RAM),
        entry(&(layout.main.start..layout.ram().start), E820_ACPI),
        entry(&layout.ram(), E820_RAM),
    ];
    let address = |table| layout.table(table).0 as u32;
    let initrd = [layout.initrd.start, layout.initrd.end - layout.initrd.start].map(|value| value as u32);
    lay_out(&[
        (0x070, layout.table(Table::Acpi).as_bytes()),
        (0x13c, address(Table::SnpBlob).as_bytes()),
        (0x1c0, efi::boot_info(layout).as_bytes()),
        (0x1e8, &[e820.len() as u8]),
        (0x1fe, &[0x55, 0xaa]),
        (0x202, b"HdrS"),
        (0x206, PROTOCOL_VERSION.as_bytes()),
        (0x210, &[UNREGISTERED_LOADER]),
        (0x218, initrd.as_bytes()),
        (0x228, address(Table::CommandLine).as_bytes()),
        (0x23c, SUBARCH_CE4100.as_bytes()),
        (0x2d0, &e820.concat()),
    ])
}

/// `struct cc_blob_sev_info`, version 1.
pub(super) fn snp_blob(layout: &Layout) -> [u64; 5] {
    let header = u64::from_le_bytes(*b"AMDE\x01\0\0\0");
    [header, layout.table(Table::Secrets).0, PAGE_SIZE as u64, layout.table(Table::Cpuid).0, PAGE_SIZE as u64]
}
