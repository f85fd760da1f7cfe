//! Hides what L0 keeps for itself, where QEMU lists it for firmware.
//!
//! The socket of the [stand-in](crate::hw::topology) is in fw_cfg's count, the MADT that fw_cfg hands out, and the CPU
//! hotplug registers. The [HPET](crate::clock) has an item of fw_cfg and an ACPI table. Its device in the DSDT calls
//! itself absent, since its registers read as zeros.

use super::Vcpu;
use crate::hw::cpu::{read_port, write_port};
use crate::hw::launcher::boot_info;
use crate::hw::topology::{FW_CFG_DATA, FW_CFG_NB_CPUS, FW_CFG_SELECTOR, first_hidden_slot, next, select};
use alloc::vec;
use alloc::vec::Vec;
use hypervisor::ghcb::SharedMemory;
use snp_abi::Gpa;
use spin::Mutex;
use zerocopy::FromBytes;
use zerocopy::big_endian::{U32, U64};

const FW_CFG_DMA_HIGH: u16 = 0x514;
const FW_CFG_DMA_LOW: u16 = 0x518;
const FW_CFG_DIRECTORY: u16 = 0x19;
const FW_CFG_HPET: u16 = 0x8004;
const ACPI_TABLES: &[u8] = b"etc/acpi/tables\0";

/// Bits of a DMA request's control word. With `SELECT`, its upper half is the item.
const READ: u32 = 2;
const SELECT: u32 = 8;

/// QEMU answers zeros for a CPU that it has no slot for, which ends a search through them.
const CPU_SELECTOR: u16 = 0xcd8;

const MADT_ENTRIES: u32 = 44;
/// Types of entries in the MADT. Systems skip one that is left to the vendor.
const LOCAL_APIC: u8 = 0;
const VENDORS_OWN: u8 = 0x80;
/// The same for a whole table.
const VENDORS_TABLE: [u8; 4] = *b"OEM0";

/// The count and the first entry, as QEMU leaves them with `hpet=off`.
const NO_HPETS: [u8; 16] = 0xff_u128.to_le_bytes();

#[derive(FromBytes, zerocopy::IntoBytes)]
#[repr(C)]
struct Dma {
    control: U32,
    length: U32,
    address: U64,
}

/// Where the guest is in fw_cfg's selected item.
struct Reader {
    offset: u32,
    /// Offsets in the item, and the bytes that the guest gets there.
    changes: Vec<(u32, u8)>,
    dma_high: u32,
}

static READER: Mutex<Reader> = Mutex::new(Reader { offset: 0, changes: Vec::new(), dma_high: 0 });

fn skip(bytes: u32) {
    (0..bytes).for_each(|_| _ = next::<1>());
}

fn acpi_item() -> Option<u16> {
    select(FW_CFG_DIRECTORY);
    let files = (0..u32::from_be_bytes(next())).map(|_| next::<64>());
    files
        .filter(|file| file[8..].starts_with(ACPI_TABLES))
        .map(|file| u16::from_be_bytes([file[4], file[5]]))
        .next()
}

/// From the start of the selected ACPI tables. Firmware sums each table after it has read it.
fn acpi_changes() -> Vec<(u32, u8)> {
    let mut changes = Vec::new();
    let mut start = 0;
    loop {
        let signature = next::<4>();
        let length = u32::from_le_bytes(next());
        match (&signature, length) {
            (_, ..8) => return changes,
            (b"APIC", _) => changes.extend(madt_changes(start, start + length)),
            // It follows the MADT.
            (b"HPET", _) => return changes.into_iter().chain((start..).zip(VENDORS_TABLE)).collect(),
            _ => skip(length - 8),
        }
        start += length;
    }
}

/// Reads on to the table's end. QEMU writes a slot's number as its ACPI id.
fn madt_changes(start: u32, end: u32) -> Vec<(u32, u8)> {
    let first_hidden = first_hidden_slot();
    skip(MADT_ENTRIES - 8);
    let mut changes = Vec::new();
    let mut entry = start + MADT_ENTRIES;
    while entry < end {
        let [kind, length, slot] = next();
        if kind == LOCAL_APIC && first_hidden.is_some_and(|first| u32::from(slot) >= first) {
            changes.push((entry, VENDORS_OWN));
        }
        skip(u32::from(length) - 3);
        entry += u32::from(length);
    }
    changes
}

impl Reader {
    /// Not before the guest does: QEMU builds its ACPI tables when they are first selected.
    fn select(&mut self, item: u16) {
        self.offset = 0;
        self.changes = match item {
            FW_CFG_NB_CPUS => vec![(0, boot_info().cpus as u8)],
            FW_CFG_HPET => (0..).zip(NO_HPETS).collect(),
            _ if Some(item) == *ACPI_ITEM.call_once(acpi_item) => {
                select(item);
                acpi_changes()
            }
            _ => Vec::new(),
        };
        select(item);
    }

    /// Advances by `length` bytes, and returns the changes among them, by their distance from the first.
    fn advance(&mut self, length: u32) -> impl Iterator<Item = (u32, u8)> {
        let start = self.offset;
        self.offset = start.saturating_add(length);
        let inside =
            self.changes.iter().filter(move |(at, _)| (start..start.saturating_add(length)).contains(at));
        inside.map(move |(at, byte)| (at - start, *byte))
    }
}

static ACPI_ITEM: spin::Once<Option<u16>> = spin::Once::new();

impl Vcpu {
    /// Makes the access if it is to one of those places. Reads if `written` is `None`.
    pub(super) fn access_listings(&self, port: u16, size: usize, written: Option<u32>) -> Option<u32> {
        if !matches!(port, FW_CFG_SELECTOR | FW_CFG_DATA | FW_CFG_DMA_HIGH | FW_CFG_DMA_LOW | CPU_SELECTOR) {
            return None;
        }
        let mut reader = READER.lock();
        match (port, size, written) {
            (CPU_SELECTOR, 4, Some(slot)) if slot >= first_hidden_slot()? => write_port(port, size, u32::MAX),
            (FW_CFG_SELECTOR, 2, Some(item)) => reader.select(item as u16),
            (FW_CFG_DATA, 1, None) => {
                let byte = read_port(port, size);
                return Some(reader.advance(1).next().map_or(byte, |(_, changed)| changed.into()));
            }
            (FW_CFG_DMA_HIGH, 4, Some(half)) => {
                reader.dma_high = half.swap_bytes();
                return None;
            }
            (FW_CFG_DMA_LOW, 4, Some(half)) => {
                let address =
                    u64::from(core::mem::take(&mut reader.dma_high)) << 32 | u64::from(half.swap_bytes());
                let request: Dma = self.read_shared(Gpa(address))?;
                if request.control.get() & SELECT != 0 {
                    reader.select((request.control.get() >> 16) as u16);
                }
                write_port(port, size, half);
                for (at, byte) in
                    reader.advance(request.length.get()).filter(|_| request.control.get() & READ != 0)
                {
                    self.write_shared(Gpa(request.address.get().wrapping_add(at.into())), &[byte]);
                }
            }
            _ => return None,
        }
        Some(0)
    }
}
