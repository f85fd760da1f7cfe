//! The contract between the SVSM kernel and a program that it runs in user mode. See docs/internals/programs.md.
//!
//! A program is a static executable at [`BASE`] whose entry is `extern "C" fn(&mut Mailbox)`. The kernel calls it
//! once for each operation, on one CPU at a time. There are no system calls: a program answers by returning, and
//! gives up for good by raising any exception.

use crate::Gpa;
use zerocopy::{FromBytes, IntoBytes, KnownLayout};

/// The address of a program's code, which its constants and then its data follow.
pub const BASE: u64 = 0x40_0000;

/// The room in [`Mailbox::message`].
pub const MAX_MESSAGE: usize = 64 << 10;
/// The room in [`Mailbox::state`].
pub const MAX_STATE: usize = 256 << 10;

/// The programs of an image. The discriminant is the place in the boot parameters and in the state file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Serves the vTPM protocol.
    Tpm = 0,
    /// Serves the UEFI MM protocol.
    Variables = 1,
}

impl Role {
    /// In the order of their discriminants.
    pub const ALL: [Self; 2] = [Self::Tpm, Self::Variables];
}

wire_code! {
    /// What the kernel asks of a program.
    Operation(u32) {
        /// Comes first, and once. The message is the image's argument for the program. The state is what it last
        /// left, or empty if it is new. It must leave its state.
        START = 1,
        /// The message is L1's request, and then the reply: a TPM command, or an MM header and its data.
        REQUEST = 2,
        /// The TPM replies with the modulus of the key of [`crate::tpm::ENDORSEMENT_KEY`].
        ENDORSEMENT_KEY = 3,
        /// The TPM replies with the point of the key of [`crate::tpm::QUOTING_KEY`].
        QUOTING_KEY = 4,
    }
}

/// All that passes between the kernel and a program.
#[derive(FromBytes, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Mailbox {
    /// Since the SVSM started, by the host's word. It never goes back.
    pub milliseconds: u64,
    /// What to do.
    pub operation: Operation,
    /// Bytes in `message`, on the way in and on the way out.
    pub message_size: u32,
    /// Bytes in `state`. It is 0 on the way in, but for [`Operation::START`]. A program whose lasting state has changed
    /// leaves all of it here, and L1 gets the reply only once that is stored.
    pub state_size: u32,
    /// Zero.
    pub reserved: u32,
    /// The request, and then the reply.
    pub message: [u8; MAX_MESSAGE],
    /// The kernel overwrites it after each operation.
    pub state: [u8; MAX_STATE],
}

wire_struct! {
    /// Where the launch put a program: its code, constants, data and argument, each in whole pages and in that order.
    /// All zeros if the image has none.
    Program[0x28] {
        start: Gpa,
        entry: u64,
        code_pages: u32,
        constant_pages: u32,
        data_pages: u32,
        /// They follow the data in the program's address space, and are not launched.
        zero_pages: u32,
        /// In bytes, at most [`MAX_MESSAGE`].
        argument_size: u32,
        reserved: u32,
    }
}

impl Program {
    /// Where the argument lies.
    pub const fn argument(&self) -> Gpa {
        let pages = self.code_pages as u64 + self.constant_pages as u64 + self.data_pages as u64;
        Gpa(self.start.0 + pages * crate::PAGE_SIZE as u64)
    }

    /// The first page after those that were launched.
    pub const fn end(&self) -> Gpa {
        Gpa(self.argument().0 + (self.argument_size as u64).next_multiple_of(crate::PAGE_SIZE as u64))
    }
}

wire_struct! {
    /// The argument of the variable store in an image with Secure Boot. An image without has an empty one.
    ///
    /// The certificates that may sign what boots follow it, each in DER after its size as a little-endian `u32`.
    /// Without any, Microsoft's are enrolled.
    SecureBoot[8] {
        version: u32,
        certificates: u32,
    }
}

impl SecureBoot {
    /// The only one so far.
    pub const VERSION: u32 = 1;
}
