//! The memory that L1 has set aside for guests.

use snp_abi::nested::MAX_WINDOW_RANGES;
use std::fmt;
use zerocopy::FromBytes;

/// How much of it there is, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes)]
#[non_exhaustive]
#[repr(C)]
pub struct Pool {
    /// In all.
    pub size: u64,
    /// What no guest has.
    pub free: u64,
    /// The largest free piece. A `keyed` guest takes one piece.
    pub largest: u64,
    /// The largest below 4 GiB, where every `vmpl` guest starts.
    pub largest_low: u64,
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [size, free, largest, low] =
            [self.size, self.free, self.largest, self.largest_low].map(|it| it >> 20);
        write!(f, "{free} of {size} MiB are free; the largest piece has {largest}, or {low} below 4 GiB")
    }
}

/// `struct nsvsm_room`: a request for a window anywhere, and the ranges that were claimed.
#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub struct Room {
    pub size: u64,
    pub first_size: u64,
    pub image_size: u64,
    pub ranges: [[u64; 2]; MAX_WINDOW_RANGES],
}
