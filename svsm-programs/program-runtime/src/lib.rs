//! What every program of [`snp_abi::program`] needs: an entry, a heap, and an end that the kernel notices.

#![no_std]
#![deny(missing_docs)]

#[allow(unsafe_code)]
mod sys;

pub use snp_abi::program::Mailbox;
pub use sys::{Heap, fail};

/// Makes a program of `serve`, a `fn(&mut Mailbox)`, with a heap of that many bytes.
#[macro_export]
macro_rules! program {
    ($serve:path, heap = $bytes:expr) => {
        #[global_allocator]
        static HEAP: $crate::Heap<{ $bytes }> = $crate::Heap::new();

        #[unsafe(no_mangle)]
        extern "C" fn program_entry(mailbox: &mut $crate::Mailbox) {
            $serve(mailbox)
        }

        #[panic_handler]
        fn panic(_: &core::panic::PanicInfo) -> ! {
            $crate::fail()
        }
    };
}
