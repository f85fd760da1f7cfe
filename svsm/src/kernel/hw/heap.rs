//! The global allocator.

use super::memory::Unused;
use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};
use linked_list_allocator::Heap;
use spin::Mutex;

/// Enough for what booting allocates before it knows how much memory is left over.
pub const FIRST_PAGES: u64 = 32;

/// The first pages and the rest, which are not adjacent.
struct Heaps(Mutex<[Heap; 2]>);

#[global_allocator]
static HEAPS: Heaps = Heaps(Mutex::new([Heap::empty(), Heap::empty()]));

// SAFETY: each block comes from one `Heap`, under the lock, and goes back to the one that holds it.
unsafe impl GlobalAlloc for Heaps {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let block = self.0.lock().iter_mut().rev().find_map(|heap| heap.allocate_first_fit(layout).ok());
        block.map_or(ptr::null_mut(), NonNull::as_ptr)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let mut heaps = self.0.lock();
        if let Some(heap) = heaps.iter_mut().find(|heap| (heap.bottom()..heap.top()).contains(&block)) {
            // SAFETY: the caller got `block` from `alloc` with this layout, so it is this heap's.
            unsafe { heap.deallocate(NonNull::new_unchecked(block), layout) }
        }
    }
}

/// May be called twice.
pub fn add(memory: Unused) {
    let mut heaps = HEAPS.0.lock();
    heaps.iter_mut().find(|heap| heap.size() == 0).expect("a third heap").init_from_slice(memory);
}

/// In bytes.
pub fn free() -> usize {
    HEAPS.0.lock().iter().map(Heap::free).sum()
}
