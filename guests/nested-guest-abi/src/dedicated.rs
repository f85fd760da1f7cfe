//! What a Linux guest on dedicated vCPUs and its VMM agree on. `nested-host/driver/guest/guest.h` has the same for the
//! guest's module. See docs/internals/dedicated-vcpus.md.

use crate::board::MAX_CPUS;
use snp_abi::{HUGE_PAGE_SIZE, PAGE_SIZE};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The arena has this many pieces of 2 MiB, which lie anywhere in L1's memory.
pub const ARENA_PIECES: usize = 4;
/// In bytes. The addresses that the guest gives its devices are offsets in it.
pub const ARENA_SIZE: usize = ARENA_PIECES * HUGE_PAGE_SIZE;

/// Where an image has its [`Dedication`], in bytes from its first page.
pub const DEDICATION_OFFSET: u64 = 29 * PAGE_SIZE as u64;

/// What L1 gives the guest. It is not measured, so the loader checks it. Under nested run it is all zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Dedication {
    /// How many of `apic_ids` count.
    pub cpus: u32,
    /// The plane on which the guest finds the stub that rings for L1.
    pub l1_vmpl: u32,
    /// The host's own. The boot vCPU's is the first.
    pub apic_ids: [u8; MAX_CPUS as usize],
    /// The address of each piece.
    pub arena: [u64; ARENA_PIECES],
}

/// The 32-bit words at the start of the arena, by their offsets.
#[derive(Clone, Copy, Debug)]
pub enum Word {
    /// How many requests the guest has put in the ring.
    Posted = 0x00,
    /// 0 while the guest runs. Then 1 if it has powered off, 2 if it has rebooted or panicked, and 3 if it has halted.
    Ending = 0x04,
    /// That of the guest's doorbell, once it has one.
    Vector = 0x08,
    /// How many requests the VMM has served.
    Served = 0x40,
    /// The value of the last read.
    Answer = 0x44,
    /// In bytes.
    CertificatesSize = 0x48,
    /// The guest sets it, and rings only if it was zero. The VMM clears it before it sleeps.
    HasRung = 0x80,
    /// A bit for each virtio slot. The VMM sets one, and rings only if the word was zero.
    Interrupts = 0x84,
}

/// The offset of the ring of [`Request`]s.
pub const RING: u64 = 0x1000;
/// How many it holds.
pub const RING_SIZE: u32 = 256;
/// The offset of the certificate table for extended reports.
pub const CERTIFICATES: u64 = 0x2000;

/// An access to the board.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Request {
    /// One of the constants.
    pub access: u32,
    /// Of a register, or the number of a port.
    pub address: u32,
    /// For a write.
    pub value: u32,
    /// Zero.
    pub reserved: u32,
}

impl Request {
    /// Of 32 bits.
    pub const READ_MMIO: u32 = 0;
    /// The same.
    pub const WRITE_MMIO: u32 = 1;
    /// Of a byte.
    pub const READ_PORT: u32 = 2;
    /// The same.
    pub const WRITE_PORT: u32 = 3;
}
