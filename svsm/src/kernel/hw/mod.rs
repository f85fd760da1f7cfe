//! All of the kernel's `unsafe` code, behind safe interfaces.

pub mod entry;
pub mod ghcb;
pub mod guest;
pub mod heap;
pub mod instructions;
pub mod launched;
pub mod memory;
pub mod msr;
mod paging;
pub mod shared;
pub mod switch;
pub mod traps;
pub mod user;

use snp_abi::Gpa;
use snp_abi::image::{SVSM_BASE, SVSM_VIRTUAL_BASE};

/// The virtual address of a byte of the SVSM's own memory.
const fn own_address(address: Gpa) -> u64 {
    SVSM_VIRTUAL_BASE + (address.0 - SVSM_BASE.0)
}

/// The inverse of [`own_address`].
const fn own_gpa(address: u64) -> Gpa {
    Gpa(SVSM_BASE.0 + (address - SVSM_VIRTUAL_BASE))
}
