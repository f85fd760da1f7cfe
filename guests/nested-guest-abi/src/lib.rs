//! What a cooperating nested guest and its VMM agree on: the host calls, and where guests lie.
//!
//! A host call carries a code and some bytes through the SVSM, and returns a [`Reply`] and some bytes.
//! Neither side trusts the other. Codes are never reused, so an old VMM answers a new call with
//! [`Reply::UNKNOWN_CALL`].

#![no_std]
#![forbid(unsafe_code)]
#![deny(missing_docs)]

pub mod board;
pub mod dedicated;
pub mod probe;

use core::ops::Range;

/// The memory that the stock L1 sets aside for guests. With 512 MiB of RAM or more, it is above the kernel
/// and below what OVMF allocates.
pub const POOL: Range<u64> = 128 << 20..256 << 20;

/// Sets [`POOL`] aside, on L1's kernel command line.
pub const POOL_KERNEL_ARGUMENT: &str = "memmap=128M%128M-1+0x4e53";

/// The size of the sample guest's window.
pub const WINDOW_SIZE: u64 = 8 << 20;

/// A verifier's challenge, which fills REPORT_DATA.
pub type Nonce = [u8; 64];

/// The code of a host call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostCall(pub u64);

impl HostCall {
    /// One byte: the guest's exit status. The VMM does not run the guest again.
    pub const EXIT: Self = Self(1);
    /// UTF-8 text for the console. A character may span two calls.
    pub const PRINT: Self = Self(2);
    /// No data. The reply is the [`Nonce`] that the guest is asked to attest.
    pub const NONCE: Self = Self(3);
    /// An encrypted message for the AMD-SP, without its padding. The reply is the encrypted response.
    pub const GUEST_REQUEST: Self = Self(4);
    /// The attestation report that the guest offers as its evidence.
    pub const REPORT: Self = Self(5);
    /// Four bytes: for how many milliseconds the calling vCPU has nothing to do.
    pub const IDLE: Self = Self(6);
    /// Eight bytes: the address of the VMSA of a vCPU that the guest has created. The VMM starts running it.
    pub const START_VCPU: Self = Self(7);
    /// No data. The VMM does not run the calling vCPU again.
    pub const HALT: Self = Self(8);
}

/// The code of the VMM's answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reply(pub u64);

impl Reply {
    /// The data is the call's result.
    pub const OK: Self = Self(0);
    /// Nothing was done.
    pub const UNKNOWN_CALL: Self = Self(1);
    /// The data has the wrong length for the call.
    pub const BAD_LENGTH: Self = Self(2);
    /// The AMD-SP refused a guest request. The data is its status, as four little-endian bytes.
    pub const REFUSED: Self = Self(3);
    /// The guest already has as many vCPUs as the SVSM allows.
    pub const TOO_MANY_VCPUS: Self = Self(4);
}
