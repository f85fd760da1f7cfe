//! What Linux's boot protocol hands the kernel: the zero page, and the blob that names the SNP pages.

use crate::efi;
use crate::layout::{SECOND_LINE, Table, UNIT, lay_out};
use crate::machine::Machine;
use alloc::vec::Vec;
use core::ops::Range;
use snp_abi::{PAGE_SIZE, Page};
use zerocopy::IntoBytes;

const E820_RAM: u32 = 1;
/// Unlike reserved memory, Linux maps this as private.
const E820_ACPI: u32 = 3;

/// On a PC, Linux would read the BIOS data area, which is L1's. This one has no other effect on x86-64.
const SUBARCH_CE4100: u32 = 4;

const PROTOCOL_VERSION: u16 = 0x020f;
const UNREGISTERED_LOADER: u8 = 0xff;

pub(crate) fn page(machine: &Machine) -> Page {
    let entry = |range: &Range<u64>, kind: u32| {
        [[range.start, range.end - range.start].as_bytes(), kind.as_bytes()].concat()
    };
    let own = [entry(&machine.low, E820_RAM), entry(&(machine.base..machine.base + UNIT), E820_ACPI)];
    let e820: Vec<_> = own.into_iter().chain(machine.ram.iter().map(|ram| entry(ram, E820_RAM))).collect();
    let address = |table| machine.table(table).0 as u32;
    let command_line = address(Table::CommandLine) + machine.dedication.map_or(0, |_| SECOND_LINE as u32);
    let initrd = [machine.initrd.start, machine.initrd.end - machine.initrd.start].map(|value| value as u32);
    lay_out(&[
        (0x070, machine.table(Table::Acpi).as_bytes()),
        (0x13c, address(Table::SnpBlob).as_bytes()),
        (0x1c0, efi::boot_info(machine).as_bytes()),
        (0x1e8, &[e820.len() as u8]),
        (0x1fe, &[0x55, 0xaa]),
        (0x202, b"HdrS"),
        (0x206, PROTOCOL_VERSION.as_bytes()),
        (0x210, &[UNREGISTERED_LOADER]),
        (0x218, initrd.as_bytes()),
        (0x228, command_line.as_bytes()),
        (0x23c, SUBARCH_CE4100.as_bytes()),
        (0x2d0, &e820.concat()),
    ])
}

/// `struct cc_blob_sev_info`, version 1.
pub(crate) fn snp_blob(machine: &Machine) -> Page {
    let page = |table| [machine.table(table).0, PAGE_SIZE as u64];
    lay_out(&[(0, b"AMDE\x01"), (8, [page(Table::Secrets), page(Table::Cpuid)].as_bytes())])
}
