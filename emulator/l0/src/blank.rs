//! Which 2 MiB of QEMU's memory nobody has written yet.
//!
//! Most memory that a guest validates is zeroed at once and then lies unused. To fill it with garbage and then with
//! zeros would cost most of a boot. So the garbage is put off while the guest only reads, and one instruction that
//! zeroes all of such a block has nothing to do. L0 does not see devices, so one must not write memory that the guest has
//! neither touched nor asked to share.

use core::sync::atomic::{AtomicU8, Ordering::Relaxed};
use snp_abi::HUGE_PAGE_SIZE;

/// It holds the zeros that QEMU starts with.
const UNTOUCHED: u8 = 0;
/// The same, but the guest must see garbage.
const OWED: u8 = 1;
const USED: u8 = 2;

/// For the first 512 GiB. All beyond counts as used.
static BLOCKS: [AtomicU8; 1 << 18] = [const { AtomicU8::new(UNTOUCHED) }; _];

fn block(address: u64) -> Option<&'static AtomicU8> {
    BLOCKS.get(address as usize / HUGE_PAGE_SIZE)
}

/// Returns whether the block was in the state `from`.
fn change(address: u64, from: u8, to: u8) -> bool {
    block(address).is_some_and(|state| {
        state.load(Relaxed) == from && state.compare_exchange(from, to, Relaxed, Relaxed).is_ok()
    })
}

/// Before L0 touches the address, or lets the guest.
pub fn touch(address: u64) {
    change(address, UNTOUCHED, USED);
}

/// Returns whether the block's garbage can be put off, and then notes that it is.
pub fn owe(address: u64) -> bool {
    change(address, UNTOUCHED, OWED)
}

pub fn is_owed(address: u64) -> bool {
    block(address).is_some_and(|state| state.load(Relaxed) == OWED)
}

/// Returns whether garbage was owed. The block is like any other from here on.
pub fn settle(address: u64) -> bool {
    change(address, OWED, USED)
}
