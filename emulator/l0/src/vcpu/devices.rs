//! Port and MMIO accesses that the guest asks for. L0 makes them on QEMU's devices, but for its own.

use super::Vcpu;
use crate::clock::HPET;
use crate::cpuid::cpuid;
use crate::hw::cpu::{self, APIC_BASE, APIC_ICR};
use crate::hw::{launcher::boot_info, mmio};
use core::convert::Infallible;
use core::ops::Range;
use emulator::abi::{EXIT_PORT, PHYSICAL_BITS, ROM_BASE, TRACE_PORT};
use hypervisor::apic::Message;
use hypervisor::ghcb::Devices;
use snp_abi::Gpa;

/// Through these, the guest would find L0's DIMM and add it to its memory.
const MEMORY_HOTPLUG_PORTS: Range<u16> = 0xa00..0xa18;

impl Devices for Vcpu {
    type Stop = Infallible;

    fn cpuid(&self, leaf: u32, subleaf: u32) -> [u32; 4] {
        cpuid(leaf, subleaf)
    }

    fn access_port(&mut self, port: u16, size: usize, written: Option<u32>) -> Result<u32, Infallible> {
        if MEMORY_HOTPLUG_PORTS.contains(&port) || (TRACE_PORT..=EXIT_PORT).contains(&port) {
            return Ok(0);
        }
        match (self.access_listings(port, size, written), written) {
            (Some(value), _) => return Ok(value),
            (None, None) => return Ok(cpu::read_port(port, size)),
            (None, Some(value)) => mmio::write_port(port, size, value),
        }
        Ok(0)
    }

    fn access_mmio(&mut self, address: u64, size: usize, written: Option<u64>) -> Result<u64, Infallible> {
        let dimm = boot_info().dimm;
        let hidden = [HPET, ROM_BASE..1 << 32, dimm.start..dimm.end()];
        let end = address.saturating_add(size as u64);
        if end > 1 << PHYSICAL_BITS
            || hidden.iter().any(|range| address < range.end && end > range.start)
            || self.guest.memory.read().backing(Gpa(address).frame()).is_some()
        {
            return Ok(0);
        }
        if Gpa(address).frame() == Gpa(APIC_BASE).frame() && !self.is_device_plane() {
            return Ok(self.access_apic_page(Gpa(address).page_offset(), written));
        }
        let Some(value) = written else { return Ok(mmio::read(address, size)) };
        let message = Message::from_command(value);
        // QEMU would take "self" for the CPU that first had the sender's id.
        if address == APIC_ICR && (!message.is_ordinary() || message.shorthand() != 0) {
            // Flat logical ids are the same as an x2APIC's, for the eight CPUs that they allow.
            let destination = mmio::read(APIC_ICR + 0x10, 4) >> 24;
            let destination = if destination == 0xff { u32::MAX.into() } else { destination };
            self.send_from_device_plane(destination << 32 | value);
        } else {
            mmio::write(address, size, value);
        }
        Ok(0)
    }

    fn access_msr(&mut self, msr: u32, written: Option<u64>) -> Result<Option<u64>, Infallible> {
        let result = self.serve_msr_access(msr, written);
        if result.is_none() {
            trace!("vcpu {} {}: #GP for MSR {msr:#x}, written {written:x?}", self.index, self.vmpl);
        }
        Ok(result)
    }
}
