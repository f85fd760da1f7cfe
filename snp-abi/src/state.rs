//! The file in which the host keeps the TPM and the UEFI variables, and the device through which the SVSM reaches it.
//! See docs/reference/state-file.md.

use crate::program::{MAX_STATE, Role};

/// The command block of the ISA IDE controller whose first disk is the file. No firmware or kernel probes there.
pub const COMMAND_PORTS: u16 = 0x5e0;
/// Its control register.
pub const CONTROL_PORT: u16 = 0x5ee;

/// What a disk writes whole or not at all.
pub const SECTOR: usize = 512;

/// The header has a page to itself, so that no write of a slot rewrites its block.
const FIRST_SLOT: usize = 4096;

/// Of every state file: the header, and two slots for each program.
pub const FILE_SIZE: usize = FIRST_SLOT + Role::ALL.len() * 2 * MAX_STATE;

/// The byte at which a program's slot 0 or 1 starts.
pub const fn slot_offset(role: Role, slot: u32) -> usize {
    FIRST_SLOT + (role as usize * 2 + slot as usize % 2) * MAX_STATE
}

wire_struct! {
    /// What opens some bytes that AES-256-GCM has sealed.
    Seal[28] {
        nonce: [u8; 12],
        tag: [u8; 16],
    }
}

wire_struct! {
    /// One program's current state.
    Part[36] {
        slot: u32,
        size: u32,
        seal: Seal,
    }
}

wire_struct! {
    /// The first sector. Writing it is what replaces one state with the next.
    Header[SECTOR] {
        magic: [u8; 24],
        version @ 0x18: u32,
        /// Of the image that wrote it, if that is signed.
        security_version: u32,
        parts @ 0x20: [Part; 2],
        /// Over all before it.
        seal @ 0x68: Seal,
        reserved: [u8; 332],
        /// The SHA-384 of all before it. It proves nothing, but tells damage from another image's state.
        checksum @ 0x1d0: [u8; 48],
    }
}

impl Header {
    /// Starts every state file.
    pub const MAGIC: [u8; 24] = *b"nested-svsm state file\n\0";
    /// The only one so far.
    pub const VERSION: u32 = 1;

    /// That of a file which asks for a new TPM. It says so in words, since damage often leaves zeros.
    pub fn blank() -> Self {
        let checksum = *b"This file is blank. The next boot makes a TPM.\n\0";
        Self { magic: Self::MAGIC, version: Self::VERSION, checksum, ..Self::default() }
    }
}
