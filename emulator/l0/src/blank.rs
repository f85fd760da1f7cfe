//! Which 2 MiB of QEMU's memory have become private, and are still owed their garbage.
//!
//! Most memory that a guest validates is zeroed at once. To fill it with garbage and then with zeros would cost much of
//! a boot. So the garbage is put off while the guest only reads, and one instruction that zeroes all of such a block has
//! nothing to do if the block holds zeros already.

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use snp_abi::HUGE_PAGE_SIZE;

/// For the first 512 GiB. They change only under the lock of the guest's memory.
static OWED: [AtomicBool; 1 << 18] = [const { AtomicBool::new(false) }; _];

fn block(address: u64) -> Option<&'static AtomicBool> {
    OWED.get(address as usize / HUGE_PAGE_SIZE)
}

/// Returns whether the block's garbage can be put off, and then notes that it is.
pub fn owe(address: u64) -> bool {
    block(address).inspect(|owed| owed.store(true, Relaxed)).is_some()
}

pub fn is_owed(address: u64) -> bool {
    block(address).is_some_and(|owed| owed.load(Relaxed))
}

/// The block is like any other from here on.
pub fn settle(address: u64) {
    block(address).inspect(|owed| owed.store(false, Relaxed));
}
