//! The ACPI tables of the board: hardware-reduced, so with no PIC, PIT, RTC or power-management block.

use crate::layout::lay_out;
use acpi_tables::Aml;
use acpi_tables::aml::{Device, EISAName, IO, Interrupt, Memory32Fixed, Name, Package, ResourceTemplate};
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
use snp_abi::{Gpa, Page};

const OEM: [u8; 6] = *b"NSVSM ";
const OEM_TABLE: [u8; 8] = *b"NESTED  ";

/// Offsets in the page, after the RSDP.
const XSDT_AT: usize = 0x40;
const FADT_AT: usize = 0x100;
const MADT_AT: usize = 0x240;
const DSDT_AT: usize = 0x400;

const NO_VGA: u16 = 1 << 2;
const NO_CMOS_RTC: u16 = 1 << 5;

pub(crate) fn page(start: Gpa, cpus: u8) -> Page {
    let address = |offset: usize| start.0 + offset as u64;
    let mut xsdt = XSDT::new(OEM, OEM_TABLE, 1);
    xsdt.add_entry(address(FADT_AT));
    xsdt.add_entry(address(MADT_AT));
    lay_out(&[
        (0, &bytes(&Rsdp::new(OEM, address(XSDT_AT)))),
        (XSDT_AT, &bytes(&xsdt)),
        (FADT_AT, &fadt(address(DSDT_AT))),
        (MADT_AT, &madt(cpus)),
        (DSDT_AT, dsdt().as_slice()),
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

fn fadt(dsdt: u64) -> Vec<u8> {
    let port = |number: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, number.into());
    let flags = [Flags::HwReducedAcpi, Flags::ResetRegSup, Flags::PwrButton, Flags::SlpButton];
    let mut fadt = flags.into_iter().fold(FADTBuilder::new(OEM, OEM_TABLE, 1), FADTBuilder::flag);
    fadt.iapc_boot_arch = (NO_VGA | NO_CMOS_RTC).into();
    fadt.sleep_control_reg = port(SLEEP_PORT);
    fadt.sleep_status_reg = port(SLEEP_PORT);
    fadt.reset_reg = port(RESET_PORT);
    fadt.reset_value = 1;
    bytes(&fadt.dsdt_64(dsdt).finalize())
}

/// The MADT alone.
pub fn madt(cpus: u8) -> Vec<u8> {
    let mut madt = MADT::new(OEM, OEM_TABLE, 1, LocalInterruptController::Address(LOCAL_APIC as u32));
    (0..cpus).for_each(|cpu| madt.add_structure(ProcessorLocalApic::new(cpu, cpu, EnabledStatus::Enabled)));
    madt.add_structure(IoApic::new(0, IO_APIC as u32, 0));
    bytes(&madt)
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
