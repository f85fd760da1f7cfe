//! The global allocator, for the tables while they are put together.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};
use linked_list_allocator::Heap;
use spin::Mutex;

const SIZE: usize = 24 << 10;

static mut MEMORY: [u8; SIZE] = [0; SIZE];

struct Allocator(Mutex<Heap>);

#[global_allocator]
static HEAP: Allocator = Allocator(Mutex::new(Heap::empty()));

// SAFETY: each block comes from the one `Heap` and goes back to it, under the lock.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.lock().allocate_first_fit(layout).map_or(ptr::null_mut(), NonNull::as_ptr)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller got `block` from `alloc` with this layout.
        unsafe { self.0.lock().deallocate(NonNull::new_unchecked(block), layout) }
    }
}

pub(super) fn init() {
    // SAFETY: nothing else names this memory, and the entry code calls this once.
    unsafe { HEAP.0.lock().init((&raw mut MEMORY).cast(), SIZE) }
}
