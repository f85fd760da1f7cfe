//! The ACPI tables of the board: hardware-reduced, so with no PIC, PIT, RTC or power-management block. On
//! dedicated vCPUs they name no port and no register at all, since those would be L1's.

use crate::layout::{Table, UNIT, lay_out};
use crate::machine::Machine;
use acpi_tables::Aml;
use acpi_tables::aml::{
    self, Device, EISAName, IO, Interrupt, Memory32Fixed, Name, Package, ResourceTemplate,
};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use alloc::vec::Vec;
use alloc::{format, vec};
use nested_guest_abi::board::{
    DEVICE_BASE, IO_APIC, LOCAL_APIC, RESET_PORT, SERIAL_IRQ, SERIAL_PORTS, SLEEP_PORT, SLEEP_TYPE_OFF,
    VIRTIO_FIRST_IRQ, VIRTIO_SLOT_SIZE, VIRTIO_SLOTS,
};
use nested_guest_abi::dedicated::Dedication;
use snp_abi::{Gpa, PAGE_SIZE, Page};

const OEM: [u8; 6] = *b"NSVSM ";
const OEM_TABLE: [u8; 8] = *b"NESTED  ";

/// Offsets in the page, after the RSDP.
const XSDT_AT: usize = 0x40;
const FADT_AT: usize = 0x100;
const MADT_AT: usize = 0x240;
const DSDT_AT: usize = 0x400;

const NO_VGA: u16 = 1 << 2;
const NO_CMOS_RTC: u16 = 1 << 5;

pub(crate) fn page(machine: &Machine) -> Page {
    let address = |offset: usize| machine.table(Table::Acpi).0 + offset as u64;
    let (fadt, madt, dsdt) = match &machine.dedication {
        None => (fadt(address(DSDT_AT)), madt(machine.cpus), dsdt()),
        Some(dedication) => (
            bytes(&bare_fadt(address(DSDT_AT)).finalize()),
            dedicated_madt(&dedication.apic_ids[..dedication.cpus as usize]),
            dedicated_dsdt(dedication, machine.table(Table::Secrets)),
        ),
    };
    let mut xsdt = XSDT::new(OEM, OEM_TABLE, 1);
    xsdt.add_entry(address(FADT_AT));
    xsdt.add_entry(address(MADT_AT));
    lay_out(&[
        (0, &bytes(&Rsdp::new(OEM, address(XSDT_AT)))),
        (XSDT_AT, &bytes(&xsdt)),
        (FADT_AT, &fadt),
        (MADT_AT, &madt),
        (DSDT_AT, dsdt.as_slice()),
    ])
}

/// The board's DSDT, FADT and MADT, for a firmware that places and links them itself.
pub fn board_tables(cpus: u8) -> [Vec<u8>; 3] {
    [dsdt().as_slice().to_vec(), fadt(0), madt(cpus)]
}

fn bytes(object: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    object.to_aml_bytes(&mut bytes);
    bytes
}

/// It names no port.
fn bare_fadt(dsdt: u64) -> FADTBuilder {
    let flags = [Flags::HwReducedAcpi, Flags::PwrButton, Flags::SlpButton];
    let mut fadt = flags.into_iter().fold(FADTBuilder::new(OEM, OEM_TABLE, 1), FADTBuilder::flag);
    fadt.iapc_boot_arch = (NO_VGA | NO_CMOS_RTC).into();
    fadt.dsdt_64(dsdt)
}

fn fadt(dsdt: u64) -> Vec<u8> {
    let port = |number: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, number.into());
    let mut fadt = bare_fadt(dsdt).flag(Flags::ResetRegSup);
    fadt.sleep_control_reg = port(SLEEP_PORT);
    fadt.sleep_status_reg = port(SLEEP_PORT);
    fadt.reset_reg = port(RESET_PORT);
    fadt.reset_value = 1;
    bytes(&fadt.finalize())
}

/// The MADT alone.
pub fn madt(cpus: u8) -> Vec<u8> {
    madt_of(0..cpus, IO_APIC as u32)
}

fn madt_of(apic_ids: impl Iterator<Item = u8>, io_apic: u32) -> Vec<u8> {
    let mut madt = MADT::new(OEM, OEM_TABLE, 1, LocalInterruptController::Address(LOCAL_APIC as u32));
    apic_ids.for_each(|id| madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled)));
    madt.add_structure(IoApic::new(0, io_apic, 0));
    bytes(&madt)
}

/// Linux keeps to one CPU if the first that is listed is its boot CPU and lacks the BSP bit, which only id 0 has. If id 0
/// comes first, it just leaves that one out. It also keeps to one if no I/O APIC is listed, but passes over one at
/// address 0, and so touches neither L1's nor L1's PIC.
fn dedicated_madt(apic_ids: &[u8]) -> Vec<u8> {
    madt_of([0].into_iter().chain(apic_ids.iter().copied()), 0)
}

/// One device, for our module. Its number is L1's VMPL, and it has the arena's pieces and then the secrets page.
fn dedicated_dsdt(dedication: &Dedication, secrets: Gpa) -> Sdt {
    let memory = |start: u64, size: u64| {
        aml::AddressSpace::new_memory(
            aml::AddressSpaceCacheable::Cacheable,
            true,
            start,
            start + size - 1,
            None,
        )
    };
    let pieces = dedication.arena.iter().map(|&piece| memory(piece, UNIT));
    let ranges: Vec<_> = pieces.chain([memory(secrets.0, PAGE_SIZE as u64)]).collect();
    let kind = Name::new("_HID".into(), &"NSVM0001");
    let resources = ResourceTemplate::new(ranges.iter().map(|range| range as &dyn Aml).collect());
    let mut dsdt = Sdt::new(*b"DSDT", 36, 2, OEM, OEM_TABLE, 1);
    dsdt.append_slice(&bytes(&Device::new(
        "\\_SB_.ARNA".into(),
        vec![&kind, &Name::new("_UID".into(), &dedication.l1_vmpl), &Name::new("_CRS".into(), &resources)],
    )));
    dsdt
}

fn dsdt() -> Sdt {
    let mut dsdt = Sdt::new(*b"DSDT", 36, 2, OEM, OEM_TABLE, 1);
    dsdt.append_slice(&bytes(&Name::new("_S5_".into(), &Package::new(vec![&SLEEP_TYPE_OFF]))));
    let ports = IO::new(SERIAL_PORTS.start, SERIAL_PORTS.start, 1, SERIAL_PORTS.len() as u8);
    dsdt.append_slice(&device("COM1", &EISAName::new("PNP0501"), 0, &ports, SERIAL_IRQ));
    for slot in 0..VIRTIO_SLOTS {
        let base = DEVICE_BASE + u64::from(slot) * VIRTIO_SLOT_SIZE;
        let registers = Memory32Fixed::new(true, base as u32, VIRTIO_SLOT_SIZE as u32);
        let irq = VIRTIO_FIRST_IRQ + slot;
        dsdt.append_slice(&device(&format!("VIO{slot}"), &"LNRO0005", slot, &registers, irq));
    }
    dsdt
}

/// A device with an edge-triggered interrupt of its own.
fn device(name: &str, kind: &dyn Aml, instance: u8, registers: &dyn Aml, irq: u8) -> Vec<u8> {
    let interrupt = Interrupt::new(true, true, false, false, irq.into());
    let kind = Name::new("_HID".into(), kind);
    let instance = Name::new("_UID".into(), &instance);
    let resources = Name::new("_CRS".into(), &ResourceTemplate::new(vec![registers, &interrupt]));
    bytes(&Device::new(format!("\\_SB_.{name}").as_str().into(), vec![&kind, &instance, &resources]))
}
