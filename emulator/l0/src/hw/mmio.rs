//! Devices' registers in memory, and the writes that move them.
//!
//! A CPU of QEMU's remembers a device by its number in the memory map. Debian's QEMU 10.0 looks that number up in the
//! newest map, even before the CPU has heard of a change (`iotlb_to_section`). An access then goes to another device, and
//! an EOI or an IPI is lost. So no CPU makes one while another changes the map. By the time that a write returns, QEMU
//! has told every CPU to forget, which each does at its next jump.

use super::{cpu, physical};
use core::ops::Range;
use spin::RwLock;

/// The data of PCI's configuration, PCI's hotplug, and the registers of VGA and VBE.
const REMAPPING_PORTS: [Range<u16>; 4] = [0xcfc..0xd00, 0xcc0..0xcd8, 0x3b0..0x3e0, 0x1ce..0x1d2];

/// PCI's configuration, where q35 has it at reset and where OVMF puts it.
const REMAPPING_MEMORY: [Range<u64>; 2] = [0xb000_0000..0xc000_0000, 0xe000_0000..0xf000_0000];

static MAP: RwLock<()> = RwLock::new(());

/// One access of `size` bytes: 1, 2, 4 or 8.
pub fn read(address: u64, size: usize) -> u64 {
    let _steady = MAP.read();
    physical::load(address, size)
}

pub fn write(address: u64, size: usize, value: u64) {
    let remaps = REMAPPING_MEMORY.iter().any(|range| range.contains(&address));
    let _held = (remaps.then(|| MAP.write()), (!remaps).then(|| MAP.read()));
    physical::store(address, size, value);
}

/// For a port that the guest has chosen.
pub fn write_port(port: u16, size: usize, value: u32) {
    let _alone = REMAPPING_PORTS.iter().any(|range| range.contains(&port)).then(|| MAP.write());
    cpu::write_port(port, size, value);
}
