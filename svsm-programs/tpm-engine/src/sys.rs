//! The engine's `unsafe` code: the calls into the C, and what that calls back. c/engine.h declares the same.

use core::alloc::{GlobalAlloc, Layout};
use core::arch::asm;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};
use program_runtime::{Heap, fail};
use snp_abi::tpm::MAX_COMMAND;

const _: () = assert!(MAX_COMMAND == 4096, "c/engine.h has it too");

/// RDRAND can fail for a moment under load.
const RDRAND_ATTEMPTS: usize = 100;
/// Each block of the heap follows its size, and is aligned as C expects.
const BLOCK_HEADER: usize = 16;

/// Only OpenSSL's numbers live here, and none outlasts an operation.
static HEAP: Heap<{ 128 << 10 }> = Heap::new();
static MILLISECONDS: AtomicU64 = AtomicU64::new(0);
static ENTERED: AtomicBool = AtomicBool::new(false);
static POWERED: AtomicBool = AtomicBool::new(false);

#[unsafe(export_name = "__stack_chk_guard")]
static STACK_GUARD: AtomicU64 = AtomicU64::new(0);

unsafe extern "C" {
    fn engine_manufacture();
    fn engine_load(state: *mut u8, size: u32);
    fn engine_reset();
    fn engine_execute(command: *mut u8, size: u32, response: *mut u8) -> u32;
    fn engine_save(state: *mut u8, room: u32) -> u32;
    fn engine_public_key(hierarchy: u32, template: *mut u8, size: u32, key: *mut u8) -> u32;
}

/// The right to call the C, all of whose state is global. Each method ends the program if it cannot do its job.
pub struct Tpm(());

impl Tpm {
    /// Begins an operation.
    pub fn enter(milliseconds: u64) -> Self {
        assert!(!ENTERED.swap(true, Relaxed));
        MILLISECONDS.store(milliseconds, Relaxed);
        STACK_GUARD.store(random(), Relaxed);
        // libtpms leaks on some paths of errors, and L1 could take them until the heap is full.
        // SAFETY: no C is running, and it keeps no block from one operation to the next.
        unsafe { HEAP.clear() };
        Self(())
    }

    /// Loads the state, or makes a new TPM if it is empty. The next command must be TPM2_Startup.
    pub fn power_on(&mut self, state: &mut [u8]) {
        assert!(!POWERED.swap(true, Relaxed));
        // SAFETY: the C reads only that many bytes, and keeps no pointer.
        unsafe {
            match state.len() {
                0 => engine_manufacture(),
                size => engine_load(state.as_mut_ptr(), size as u32),
            }
            engine_reset();
        }
    }

    /// Returns the response. Encrypted parameters are decrypted in place.
    pub fn execute<'a>(&mut self, command: &mut [u8], buffer: &'a mut [u8; MAX_COMMAND]) -> &'a [u8] {
        assert!(POWERED.load(Relaxed));
        // SAFETY: the C stays within both buffers, and its longjmp crosses no frame of Rust.
        let size = unsafe { engine_execute(command.as_mut_ptr(), command.len() as u32, buffer.as_mut_ptr()) };
        &buffer[..size as usize]
    }

    /// The modulus or the point of a primary key.
    pub fn public_key<'a>(
        &mut self,
        hierarchy: u32,
        template: &mut [u8],
        buffer: &'a mut [u8; MAX_COMMAND],
    ) -> &'a [u8] {
        assert!(POWERED.load(Relaxed));
        // SAFETY: the C stays within the template, and no key has more than 384 bytes.
        let size = unsafe {
            engine_public_key(hierarchy, template.as_mut_ptr(), template.len() as u32, buffer.as_mut_ptr())
        };
        &buffer[..size as usize]
    }

    /// Writes the lasting state and returns its size, or 0 if it has not changed.
    pub fn save(&mut self, state: &mut [u8]) -> u32 {
        // SAFETY: the C writes at most that many bytes.
        unsafe { engine_save(state.as_mut_ptr(), state.len() as u32) }
    }
}

impl Drop for Tpm {
    fn drop(&mut self) {
        ENTERED.store(false, Relaxed);
    }
}

fn random() -> u64 {
    let attempt = |_| {
        let (value, ready): (u64, u8);
        // SAFETY: RDRAND only writes its register, and every CPU with SEV-SNP has it.
        unsafe { asm!("rdrand {}", "setc {}", out(reg) value, out(reg_byte) ready, options(nomem, nostack)) }
        // Some AMD CPUs have been seen to return only ones, or only zeros, and report success.
        (ready != 0 && value != 0 && value != u64::MAX).then_some(value)
    };
    (0..RDRAND_ATTEMPTS).find_map(attempt).unwrap_or_else(|| fail())
}

#[unsafe(no_mangle)]
extern "C" fn engine_fail() -> ! {
    fail()
}

#[unsafe(no_mangle)]
extern "C" fn engine_milliseconds() -> u64 {
    MILLISECONDS.load(Relaxed)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn engine_random(bytes: *mut u8, size: usize) {
    for offset in (0..size).step_by(8) {
        // SAFETY: the caller has room for `size` bytes.
        unsafe { bytes.add(offset).copy_from(random().to_le_bytes().as_ptr(), (size - offset).min(8)) }
    }
}

fn layout(size: usize) -> Layout {
    Layout::from_size_align(size + BLOCK_HEADER, BLOCK_HEADER).unwrap_or_else(|_| fail())
}

/// It never returns null, which libtpms does not always check for.
#[unsafe(no_mangle)]
extern "C" fn engine_allocate(size: usize) -> *mut u8 {
    // SAFETY: the layout is not empty, and begins with room for the size.
    unsafe {
        let header = HEAP.alloc(layout(size));
        assert!(!header.is_null());
        header.cast::<usize>().write(size);
        header.add(BLOCK_HEADER)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn engine_free(block: *mut u8) {
    // SAFETY: the caller got `block` from `engine_allocate` in this operation.
    unsafe {
        let header = block.sub(BLOCK_HEADER);
        HEAP.dealloc(header, layout(header.cast::<usize>().read()));
    }
}
