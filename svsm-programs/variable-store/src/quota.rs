//! How much L1 may keep here.

use crate::name;
use alloc::vec::Vec;
use snp_abi::program::{MAX_MESSAGE, MAX_STATE};
use uefi::Status;
use virtfw_libefi::efivar::types::EfiVarId;

/// Bytes in a variable's name and data together: what a message holds after its three headers.
pub const MAX_VARIABLE: usize = MAX_MESSAGE - 24 - 16 - 36;

/// What each variable or policy costs beyond its bytes. It bounds their number, and so the time of a search.
pub const OVERHEAD: usize = 256;
/// For the non-volatile variables, and again for the volatile ones. The stored form's headers are less than the overhead.
pub const VARIABLES: usize = MAX_STATE;
/// The part that only the firmware and boot loaders may fill, so that an operating system cannot stop the next boot.
pub const BOOT_RESERVE: usize = 16 << 10;
/// For policies and locks.
pub const POLICIES: usize = 64 << 10;

/// For the inner store's longest list, of 2,048 variables, and for the one copy that a later deletion makes.
const HEADROOM: usize = 288 << 10;
/// What merging two keys allocates at most, which is when their lists are smallest.
pub const KEY_WORK: usize = 512 << 10;

/// What a variable with this data takes of its quota. Without data there is no variable.
pub fn cost(id: &EfiVarId, data: &[u8]) -> usize {
    if data.is_empty() { 0 } else { OVERHEAD + name::size(id) + data.len() }
}

/// Refuses a write that allocates `bytes` if the heap has no hole for them. The quotas bound what is in use but not
/// the holes between, and `virtfw-varstore` panics if an allocation fails.
pub fn check_heap(bytes: usize) -> Result<(), Status> {
    let mut probe = Vec::<u8>::new();
    probe.try_reserve_exact(HEADROOM + bytes).map_err(|_| Status::OUT_OF_RESOURCES)?;
    // The compiler may drop an allocation that nothing uses.
    core::hint::black_box(&mut probe);
    Ok(())
}
