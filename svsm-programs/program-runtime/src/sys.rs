//! The runtime's `unsafe` code.

use core::alloc::{GlobalAlloc, Layout};
use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::ptr::{self, NonNull};
use spin::Mutex;

/// Ends the program until the VM boots again.
pub fn fail() -> ! {
    // SAFETY: the instruction only raises an exception, after which the kernel never enters the program again.
    unsafe { core::arch::asm!("ud2", options(noreturn, nomem, nostack)) }
}

/// An allocator with its memory. It is all zeros at first, so an image need not launch it.
pub struct Heap<const BYTES: usize> {
    holes: Mutex<linked_list_allocator::Heap>,
    memory: UnsafeCell<MaybeUninit<[u8; BYTES]>>,
}

// SAFETY: `memory` is reached only through `holes`, which is locked.
unsafe impl<const BYTES: usize> Sync for Heap<BYTES> {}

impl<const BYTES: usize> Heap<BYTES> {
    /// For a static.
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        let holes = Mutex::new(linked_list_allocator::Heap::empty());
        Self { holes, memory: UnsafeCell::new(MaybeUninit::uninit()) }
    }

    /// Frees every block.
    ///
    /// # Safety
    ///
    /// None of them may be used or freed afterwards.
    pub unsafe fn clear(&self) {
        *self.holes.lock() = linked_list_allocator::Heap::empty();
    }
}

// SAFETY: every block comes from `memory` under the lock, and a global allocator is a static, which never moves.
unsafe impl<const BYTES: usize> GlobalAlloc for Heap<BYTES> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut holes = self.holes.lock();
        if holes.size() == 0 {
            // SAFETY: nothing else uses `memory`, and this happens once.
            unsafe { holes.init(self.memory.get().cast(), BYTES) }
        }
        holes.allocate_first_fit(layout).map_or(ptr::null_mut(), NonNull::as_ptr)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller got `block` from `alloc` with this layout.
        unsafe { self.holes.lock().deallocate(NonNull::new_unchecked(block), layout) }
    }
}
