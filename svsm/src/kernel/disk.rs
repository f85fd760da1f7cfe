//! The ports of the state's disk, through one CPU's GHCB.

use crate::hw::ghcb::Ghcb;
use crate::hw::instructions::{tsc, wait};
use snp_abi::state::SECTOR;
use svsm_ext::Unavailable;
use svsm_logic::state::ata::{Ata, Ports};

/// How long one reading or storing of the state may take, in TSC ticks: 35 to 70 s on an EPYC. Giving up ends the TPM,
/// so this allows for a host whose disk is very busy.
const PATIENCE: u64 = 1 << 37;
/// Between two looks at a busy disk. Each takes the lock that QEMU needs to finish the command.
const PAUSE: u64 = 1 << 17;

pub struct Link {
    ghcb: Ghcb,
    start: u64,
}

/// The disk, for one reading or storing.
pub fn open(ghcb: Ghcb) -> Ata<Link> {
    Ata(Link { ghcb, start: tsc() })
}

impl Ports for Link {
    fn read(&self, port: u16) -> Result<u8, Unavailable> {
        self.ghcb.read_port(port)
    }

    fn write(&self, port: u16, byte: u8) -> Result<(), Unavailable> {
        self.ghcb.write_port(port, byte)
    }

    fn read_sector(&self, port: u16, sector: &mut [u8; SECTOR]) -> Result<(), Unavailable> {
        self.ghcb.read_port_string(port, sector)
    }

    fn write_sector(&self, port: u16, sector: &[u8; SECTOR]) -> Result<(), Unavailable> {
        self.ghcb.write_port_string(port, sector)
    }

    fn pause(&self) -> Result<(), Unavailable> {
        wait(PAUSE);
        (tsc().wrapping_sub(self.start) < PATIENCE).then_some(()).ok_or(Unavailable)
    }
}
