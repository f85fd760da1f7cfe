//! How the stock L1's RAM is divided between L1 and its guests.

use super::StockL1;
use nested_guest_abi::POOL;
use nested_guest_abi::board::LOW_POOL;
use std::ops::Range;

const MIB: u64 = 1 << 20;

/// What L1 keeps of a machine with twice as much or more. Of a smaller one it keeps half.
const OWN_MEMORY: u64 = 1024 * MIB;

/// With RAM above 4 GiB, q35 ends its low RAM at 2 GiB. OVMF and L1's initramfs need the top of that.
const LOW_PART: u64 = 1280 * MIB;

/// A `keyed` guest takes this besides its RAM.
const KEYED_CONTEXT: u64 = 2 * MIB;

/// The pool of a machine with `memory` bytes that is there for its guests.
fn ranges(memory: u64) -> Vec<Range<u64>> {
    // Linux accepts whole 2 MiB, and crashes unless all of them are its own.
    let size = memory - OWN_MEMORY.min((memory / 2).next_multiple_of(2 * MIB));
    let low = |size: u64| POOL.start..POOL.start + size;
    match emulator::ram(memory).get(1) {
        // L1's own part comes last, since Linux accepts 2 MiB beyond the memory that it uses.
        Some(high) => vec![low(LOW_PART), high.start..high.start + size - LOW_PART],
        None => vec![low(size)],
    }
}

impl StockL1 {
    /// The kernel arguments that widen the guests' pool in a machine with `memory` bytes.
    ///
    /// A wide pool takes all but 1 GiB, or half if that is more. Otherwise it takes 512 MiB, for a Linux guest or several
    /// confined programs, if that leaves 1 GiB to L1. Either has the Linux guests' slices below 1 MiB.
    pub fn pool_arguments(memory: u64, is_wide: bool) -> String {
        let reserve =
            |Range { start, end }: Range<u64>| format!("memmap={:#x}%{start:#x}-1+0x4e53", end - start);
        let narrow = (memory >= OWN_MEMORY + 512 * MIB).then_some(POOL.start..POOL.start + 512 * MIB);
        let ranges = if is_wide { ranges(memory) } else { Vec::from_iter(narrow) };
        Vec::from_iter([LOW_POOL].into_iter().chain(ranges).map(reserve)).join(" ")
    }

    /// The kernel arguments with which L1 accepts memory only when it first uses it, to go before the user's `append`.
    ///
    /// Linux crashes when it accepts memory next to RAM that was taken from it, and the firmware guards only the
    /// pool's start. So a user who takes more gets all low RAM accepted at once. Until it has set its watermarks,
    /// Linux accepts 4 MiB at every allocation of pages, and larger slabs make fewer of those.
    ///
    /// Linux touches all its bounce buffers at once, and by default they are 6% of RAM. Without `has_devices` only a job's
    /// ports use them, whose queues hold under 32 MiB.
    pub(crate) fn acceptance_arguments(append: &str, has_devices: bool) -> String {
        let takes_ram = ["mem=", "memmap="].iter().any(|name| append.contains(name));
        let wanted = [(!takes_ram, "accept_memory=lazy slab_min_order=3"), (!has_devices, "swiotlb=16384")];
        Vec::from_iter(wanted.into_iter().filter_map(|(is_wanted, argument)| is_wanted.then_some(argument)))
            .join(" ")
    }

    /// How much RAM L1 needs to run one guest of either kind that has `guest_memory` bytes. L1 then keeps 512 MiB
    /// or more for itself and its files.
    pub fn memory_for(guest_memory: u64) -> u64 {
        let piece = guest_memory.next_multiple_of(2 * MIB) + KEYED_CONTEXT;
        let memory = (piece + OWN_MEMORY.min(piece)).max(OWN_MEMORY);
        if ranges(memory).len() == 1 { memory } else { memory + LOW_PART }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(memory: u64) -> Vec<u64> {
        ranges(memory).iter().map(|range| (range.end - range.start) / MIB).collect()
    }

    #[test]
    fn the_pool_lies_in_ram_and_grows_with_it() {
        assert_eq!([512, 1536, 2560].map(|mib| sizes(mib * MIB)), [[256], [768], [1536]]);
        assert_eq!(sizes(12 << 30), [1280, 11 * 1024 - 1280]);
        for memory in (512 * MIB..8 << 30).step_by(2 << 20) {
            let ram = emulator::ram(memory);
            assert!(
                ranges(memory)
                    .iter()
                    .zip(ram)
                    .all(|(pool, ram)| ram.start <= pool.start && pool.end < ram.end)
            );
            assert!(sizes(memory + 2 * MIB).iter().sum::<u64>() >= sizes(memory).iter().sum());
            assert!(sizes(memory).iter().all(|mib| mib % 2 == 0));
        }
    }

    #[test]
    fn a_user_who_takes_ram_away_gets_it_accepted_at_once() {
        let is_lazy = |append| StockL1::acceptance_arguments(append, true).contains("accept_memory=lazy");
        assert_eq!(["quiet", "memmap=2M%700M-1+0x4e53", "mem=1G"].map(is_lazy), [true, false, false]);
    }

    #[test]
    fn the_memory_for_a_guest_has_one_piece_that_holds_it() {
        for mib in (128..10_000).step_by(2) {
            let largest = sizes(StockL1::memory_for(mib * MIB)).into_iter().max().unwrap();
            assert!((mib + 2..=512.max(mib + 2)).contains(&largest), "{mib} MiB");
        }
    }
}
