//! The state's disk: ATA with programmed I/O, at ports of its own.
//!
//! Every QEMU for x86 machines has that, and it needs no DMA, no interrupt, and no PCI function that L1 would configure.

use super::Disk;
use snp_abi::state::{COMMAND_PORTS, CONTROL_PORT, SECTOR};
use svsm_ext::Unavailable;

const DATA: u16 = COMMAND_PORTS;
/// The sector count, which three bytes of address, the device and the command follow.
const COUNT: u16 = COMMAND_PORTS + 2;
const STATUS: u16 = COMMAND_PORTS + 7;

const READ_SECTORS: u8 = 0x20;
const WRITE_SECTORS: u8 = 0x30;
const FLUSH_CACHE: u8 = 0xe7;

const FIRST_DISK_BY_LBA: u8 = 0xe0;
const NO_INTERRUPTS: u8 = 0x02;

const ERROR: u8 = 0x01;
const WANTS_DATA: u8 = 0x08;
const DEVICE_FAULT: u8 = 0x20;
const READY: u8 = 0x40;
const BUSY: u8 = 0x80;
/// What a port reads that has no device.
const NOTHING: u8 = 0xff;

/// What one command moves.
const MOST_BYTES: usize = 128 * SECTOR;

/// Port I/O through the host.
pub trait Ports {
    /// One byte.
    fn read(&self, port: u16) -> Result<u8, Unavailable>;
    /// One byte.
    fn write(&self, port: u16, byte: u8) -> Result<(), Unavailable>;
    /// A sector, 32 bits at a time.
    fn read_sector(&self, port: u16, sector: &mut [u8; SECTOR]) -> Result<(), Unavailable>;
    /// A sector, 32 bits at a time.
    fn write_sector(&self, port: u16, sector: &[u8; SECTOR]) -> Result<(), Unavailable>;
    /// Waits a moment. It fails when the disk has had long enough.
    fn pause(&self) -> Result<(), Unavailable>;
}

/// The first disk of the controller.
pub struct Ata<P>(pub P);

impl<P: Ports> Ata<P> {
    /// Whether the host has the controller at all.
    pub fn is_present(&self) -> bool {
        self.0.read(STATUS) != Ok(NOTHING)
    }

    /// Waits until the disk is not busy, and checks that it then wants data or does not.
    #[inline(never)]
    fn expect(&self, data: u8) -> Result<(), Unavailable> {
        loop {
            let status = self.0.read(STATUS)?;
            if status & BUSY == 0 {
                let is_expected = status & (ERROR | WANTS_DATA | DEVICE_FAULT | READY) == READY | data;
                return is_expected.then_some(()).ok_or(Unavailable);
            }
            self.0.pause()?;
        }
    }

    #[inline(never)]
    fn start(&self, command: u8, offset: usize, bytes: usize) -> Result<(), Unavailable> {
        let [low, middle, high, ..] = (offset / SECTOR).to_le_bytes();
        self.0.write(CONTROL_PORT, NO_INTERRUPTS)?;
        self.expect(0)?;
        let registers = [(bytes / SECTOR) as u8, low, middle, high, FIRST_DISK_BY_LBA, command];
        (COUNT..).zip(registers).try_for_each(|(port, value)| self.0.write(port, value))
    }
}

impl<P: Ports> Disk for Ata<P> {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Unavailable> {
        for (index, run) in bytes.chunks_mut(MOST_BYTES).enumerate() {
            self.start(READ_SECTORS, offset + index * MOST_BYTES, run.len())?;
            for sector in run.as_chunks_mut().0 {
                self.expect(WANTS_DATA)?;
                self.0.read_sector(DATA, sector)?;
            }
        }
        Ok(())
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Unavailable> {
        for (index, run) in bytes.chunks(MOST_BYTES).enumerate() {
            self.start(WRITE_SECTORS, offset + index * MOST_BYTES, run.len())?;
            for sector in run.as_chunks().0 {
                self.expect(WANTS_DATA)?;
                self.0.write_sector(DATA, sector)?;
            }
        }
        self.expect(0)
    }

    fn flush(&self) -> Result<(), Unavailable> {
        self.start(FLUSH_CACHE, 0, 0)?;
        self.expect(0)
    }
}
