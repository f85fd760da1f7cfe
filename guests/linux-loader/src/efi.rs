//! A UEFI system table with no services behind it. It serves two ends: it tells Linux which memory it has
//! yet to validate, and it keeps Linux from searching L1's memory below 1 MiB for BIOS tables.

use crate::layout::{Table, UNIT, lay_out};
use crate::machine::Machine;
use alloc::vec::Vec;
use core::ops::Range;
use nested_guest_abi::board::HIGH_RAM;
use snp_abi::Page;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Offsets in the page, after the system table.
const VENDOR: usize = 0x80;
const CONFIGURATION: usize = 0x100;
const MEMORY_MAP: usize = 0x140;

const SYSTEM_TABLE_SIZE: u64 = 120;
const REVISION_2_9: u64 = 2 << 16 | 90;
const DESCRIPTOR_SIZE: u32 = 40;
const CONVENTIONAL_MEMORY: u64 = 7;
const WRITE_BACK: u64 = 8;

/// d5d1de3c-105c-44f9-9ea9-bcef98120031, in UEFI's byte order.
const UNACCEPTED_GUID: &[u8; 16] = b"\x3c\xde\xd1\xd5\x5c\x10\xf9\x44\x9e\xa9\xbc\xef\x98\x12\x00\x31";

/// `struct efi_info` of the zero page.
pub(crate) fn boot_info(machine: &Machine) -> [u32; 6] {
    let page = machine.table(Table::Efi).0 as u32;
    let map_size = DESCRIPTOR_SIZE * machine.ram.len() as u32;
    [u32::from_le_bytes(*b"EL64"), page, DESCRIPTOR_SIZE, 1, page + MEMORY_MAP as u32, map_size]
}

pub(crate) fn page(machine: &Machine) -> Page {
    let address = |offset: usize| machine.table(Table::Efi).0 + offset as u64;
    let descriptor =
        |ram: &Range<u64>| [CONVENTIONAL_MEMORY, ram.start, 0, (ram.end - ram.start) >> 12, WRITE_BACK];
    let map: Vec<_> = machine.ram.iter().map(descriptor).collect();
    let vendor: Vec<_> = "nested-svsm".encode_utf16().collect();
    lay_out(&[
        (0, b"IBI SYST"),
        (8, [SYSTEM_TABLE_SIZE << 32 | REVISION_2_9, 0, address(VENDOR)].as_bytes()),
        (104, [1, address(CONFIGURATION)].as_bytes()),
        (VENDOR, vendor.as_bytes()),
        (CONFIGURATION, UNACCEPTED_GUID),
        (CONFIGURATION + 16, machine.table(Table::Unaccepted).as_bytes()),
        (MEMORY_MAP, map.as_bytes()),
    ])
}

/// Linux's `struct efi_unaccepted_memory`, version 1: a bit for each unit that it must validate before use.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct UnacceptedTable {
    version: u32,
    unit: u32,
    pub(crate) start: u64,
    pub(crate) bitmap_size: u64,
    pub(crate) bitmap: [u64; (HIGH_RAM.end / UNIT / 64) as usize + 1],
}

const _: () =
    assert!(Table::Unaccepted.offset() + size_of::<UnacceptedTable>() as u64 <= Table::Stack.offset());

/// Fills a `table` of zeros. It lists no launched unit, since validating an address twice would let the host swap
/// its pages.
pub fn write_unaccepted(machine: &Machine, table: &mut UnacceptedTable) {
    table.version = 1;
    table.unit = UNIT as u32;
    table.start = machine.launched;
    let index = |address: u64| (address.saturating_sub(machine.launched) / UNIT) as usize;
    for ram in &machine.ram {
        for unit in index(ram.start)..index(ram.end) {
            table.bitmap[unit / 64] |= 1 << (unit % 64);
        }
        // Linux looks one unit past the end of what it validates.
        table.bitmap_size = (index(ram.end) as u64 / 64 + 1) * 8;
    }
}
