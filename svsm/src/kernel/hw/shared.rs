//! Pages of the SVSM's that the host can read and write at any moment.

use super::own_gpa;
use core::sync::atomic::{AtomicU64, Ordering};
use snp_abi::{Gpa, PAGE_SIZE};

const WORD: usize = size_of::<u64>();

/// Shared pages, reached only by copying whole words. Offsets and lengths are multiples of 8.
#[derive(Clone, Copy)]
pub struct Shared(&'static [AtomicU64]);

impl Shared {
    /// # Safety
    ///
    /// The pages at `address` are mapped without the C-bit for good, and used only through this type.
    pub(super) unsafe fn new(address: u64, pages: u64) -> Self {
        // SAFETY: the caller vouches for the mapping, and atomics tolerate the host's writes.
        Self(unsafe { core::slice::from_raw_parts(address as *const _, pages as usize * PAGE_SIZE / WORD) })
    }

    pub(super) fn address(self) -> u64 {
        self.0.as_ptr() as u64
    }

    pub fn gpa(self) -> Gpa {
        own_gpa(self.address())
    }

    pub(super) fn pages(self) -> u64 {
        (size_of_val(self.0) / PAGE_SIZE) as u64
    }

    pub(super) fn word(self, offset: usize) -> &'static AtomicU64 {
        &self.0[offset / WORD]
    }

    pub fn read(self, offset: usize, bytes: &mut [u8]) {
        for (bytes, word) in bytes.as_chunks_mut().0.iter_mut().zip(&self.0[offset / WORD..]) {
            *bytes = word.load(Ordering::Relaxed).to_le_bytes();
        }
    }

    pub fn write(self, offset: usize, bytes: &[u8]) {
        for (bytes, word) in bytes.as_chunks().0.iter().zip(&self.0[offset / WORD..]) {
            word.store(u64::from_le_bytes(*bytes), Ordering::Relaxed);
        }
    }

    pub fn clear(self) {
        self.0.iter().for_each(|word| word.store(0, Ordering::Relaxed));
    }
}
