//! Protocols of the SVSM that links this crate.

use core::ops::RangeInclusive;
use snp_abi::Gpa;
use snp_abi::svsm::SvsmStatus;

/// A protocol that only L1 may call. It runs outside the crate's lock, with the caller stopped.
pub trait Service {
    /// For the core protocol's query.
    fn versions(&self) -> RangeInclusive<u32>;

    /// Serves one call. An error is the status that L1 gets.
    fn call(&self, request: &mut Request<'_>) -> Result<(), SvsmStatus>;
}

/// One call of a [`Service`], and its only safe way into guest memory.
pub struct Request<'a> {
    pub(crate) memory: &'a dyn L1Memory,
    /// The low half of RAX.
    pub number: u32,
    /// RCX, RDX and R8: the arguments, and then the results.
    pub registers: [u64; 3],
}

impl Request<'_> {
    /// Copies from L1's memory. Any other is `INVALID_ADDRESS`.
    pub fn read(&self, address: Gpa, bytes: &mut [u8]) -> Result<(), SvsmStatus> {
        self.memory.read(address, bytes)
    }

    /// Copies to L1's memory. Any other is `INVALID_ADDRESS`, though earlier pages may have been written.
    pub fn write(&self, address: Gpa, bytes: &[u8]) -> Result<(), SvsmStatus> {
        self.memory.write(address, bytes)
    }
}

/// What lies behind a [`Request`].
pub(crate) trait L1Memory {
    fn read(&self, address: Gpa, bytes: &mut [u8]) -> Result<(), SvsmStatus>;
    fn write(&self, address: Gpa, bytes: &[u8]) -> Result<(), SvsmStatus>;
}
