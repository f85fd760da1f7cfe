//! Guest memory, through a window that maps all of it once and for all.

use super::own_address;
use core::arch::global_asm;
use core::mem::offset_of;
use snp_abi::rmp::{Adjustment, RmpStatus};
use snp_abi::vmsa::{EFER_SVME, Vmsa};
use snp_abi::{Frame, Gpa, PAGE_SIZE, PageSize};
use svsm_ext::{Fault, RmpError};
use svsm_logic::machine::ADDRESS_LIMIT;

/// The virtual address of guest-physical address 0. The SVSM's own memory is a hole in the window.
pub(super) const WINDOW: u64 = 0xffff_8000_0000_0000;

const FAILED: u64 = u64::MAX;

global_asm!(include_str!("guest.s"));

unsafe extern "C" {
    fn guest_copy(to: u64, from: u64, length: usize) -> u64;
    fn guest_evict(start: u64, length: u64) -> u64;
    fn guest_zero(start: u64, length: u64) -> u64;
    fn guest_pvalidate(page: u64, size: u64, validate: u64) -> u64;
    fn guest_rmpadjust(page: u64, size: u64, adjustment: u64) -> u64;
    fn guest_set_bit(word: u64, mask: u64) -> u64;
    fn guest_clear_bit(word: u64, mask: u64) -> u64;
}

fn outcome(result: u64) -> Result<u64, Fault> {
    if result == FAILED { Err(Fault) } else { Ok(result) }
}

fn rmp_outcome(result: u64) -> Result<u64, RmpError> {
    match outcome(result).map(|result| RmpStatus(result as u32)) {
        Ok(RmpStatus::SUCCESS) => Ok(result),
        Ok(status) => Err(RmpError::Status(status)),
        Err(Fault) => Err(RmpError::Fault),
    }
}

/// Validates a page of the SVSM's own that has never been validated, and zeroes it.
///
/// # Safety
///
/// Nothing refers to the page.
pub(super) unsafe fn accept_own(frame: Frame, size: PageSize) -> Result<(), RmpError> {
    let page = own_address(frame.start());
    // SAFETY: the caller vouches that the page is unused.
    unsafe {
        if rmp_outcome(guest_pvalidate(page, size as u64, 1))? != 0 {
            return Err(RmpError::Fault);
        }
        outcome(guest_evict(page, size.bytes()) | guest_zero(page, size.bytes()))
    }
    .map(drop)
    .map_err(|Fault| RmpError::Fault)
}

/// Proof that the window is mapped. It reaches guest memory and the SVSM's VMSA pages, and so nothing
/// that Rust code refers to. Any other address gives a [`Fault`].
#[derive(Clone, Copy)]
pub struct GuestMemory(pub(super) ());

impl GuestMemory {
    fn locate(self, address: Gpa, length: u64) -> Result<u64, Fault> {
        let fits = address.0.checked_add(length).is_some_and(|end| end <= ADDRESS_LIMIT);
        fits.then(|| WINDOW + address.0).ok_or(Fault)
    }

    fn locate_page(self, frame: Frame, size: PageSize) -> Result<u64, RmpError> {
        self.locate(frame.start(), size.bytes()).map_err(|Fault| RmpError::Fault)
    }

    pub fn read(self, address: Gpa, bytes: &mut [u8]) -> Result<(), Fault> {
        let from = self.locate(address, bytes.len() as u64)?;
        // SAFETY: `bytes` is ours to write, and the source is in the window.
        outcome(unsafe { guest_copy(bytes.as_mut_ptr() as u64, from, bytes.len()) }).map(drop)
    }

    pub fn write(self, address: Gpa, bytes: &[u8]) -> Result<(), Fault> {
        let to = self.locate(address, bytes.len() as u64)?;
        // SAFETY: the target is in the window.
        outcome(unsafe { guest_copy(to, bytes.as_ptr() as u64, bytes.len()) }).map(drop)
    }

    /// `evict` applies the mitigation for CVE-2024-36331 first.
    pub fn zero(self, frame: Frame, size: PageSize, evict: bool) -> Result<(), Fault> {
        let start = self.locate(frame.start(), size.bytes())?;
        if evict {
            // SAFETY: the page is in the window.
            outcome(unsafe { guest_evict(start, size.bytes()) })?;
        }
        // SAFETY: the page is in the window.
        outcome(unsafe { guest_zero(start, size.bytes()) }).map(drop)
    }

    /// Returns whether the page's state changed.
    pub fn pvalidate(self, frame: Frame, size: PageSize, validate: bool) -> Result<bool, RmpError> {
        let page = self.locate_page(frame, size)?;
        // SAFETY: the page is in the window.
        rmp_outcome(unsafe { guest_pvalidate(page, size as u64, validate.into()) }).map(|carry| carry == 0)
    }

    pub fn rmpadjust(self, frame: Frame, size: PageSize, adjustment: Adjustment) -> Result<(), RmpError> {
        let page = self.locate_page(frame, size)?;
        // SAFETY: the page is in the window.
        rmp_outcome(unsafe { guest_rmpadjust(page, size as u64, adjustment.encode()) }).map(drop)
    }

    pub fn set_svme(self, vmsa: Frame, enabled: bool) -> Result<(), Fault> {
        let efer = self.locate(vmsa.start(), PAGE_SIZE as u64)? + offset_of!(Vmsa, efer) as u64;
        let change = if enabled { guest_set_bit } else { guest_clear_bit };
        // SAFETY: the word is in the window.
        outcome(unsafe { change(efer, EFER_SVME) }).map(drop)
    }
}
