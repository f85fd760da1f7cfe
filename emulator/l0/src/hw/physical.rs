//! QEMU's physical address space outside L0's own memory: guest memory, launch data and device registers.

use super::launcher::boot_info;
use core::arch::asm;
use core::ops::Range;
use emulator::abi::PHYSICAL_BITS;
use snp_abi::{HUGE_PAGE_SIZE, PAGE_SIZE};
use zerocopy::{FromBytes, IntoBytes};

/// The range is in the identity map, and no Rust object lives in it.
fn checked(address: u64, length: usize) -> *mut u8 {
    let info = boot_info();
    let end = address + length as u64;
    assert!(end <= 1 << PHYSICAL_BITS && (end <= info.dimm.start || address >= info.heap.end()));
    address as *mut u8
}

/// Copies in assembly, because the guest may write to either side meanwhile and may own address 0.
///
/// # Safety
///
/// Both ranges must be mapped, and nothing may borrow the destination.
unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the instructions touch only the two ranges.
    unsafe {
        asm!("rep movsq", "mov ecx, edx", "rep movsb", in("rdx") length % 8,
            inout("rcx") length / 8 => _, inout("rsi") from => _, inout("rdi") to => _, options(nostack));
    }
}

pub fn read(address: u64, bytes: &mut [u8]) {
    // SAFETY: one side is checked, and the other is an exclusive borrow.
    unsafe { copy(checked(address, bytes.len()), bytes.as_mut_ptr(), bytes.len()) }
}

pub fn write(address: u64, bytes: &[u8]) {
    // SAFETY: the destination is checked, and the source is a borrow.
    unsafe { copy(bytes.as_ptr(), checked(address, bytes.len()), bytes.len()) }
}

pub fn read_value<T: FromBytes + IntoBytes>(address: u64) -> T {
    let mut value = T::new_zeroed();
    read(address, value.as_mut_bytes());
    value
}

/// Fills whole pages with one word. Under QEMU, unrolled stores are several times faster than `rep stosq`.
pub fn fill_pages(address: u64, pages: u64, word: u64) {
    let length = pages as usize * PAGE_SIZE;
    let start = checked(address, length);
    assert!(pages > 0);
    // SAFETY: the loop writes the checked range, which is a multiple of its 512 bytes.
    unsafe {
        asm!(
            "2:",
            ".set .Lwithin, 0",
            ".rept 64",
            "mov [{next} + .Lwithin], {word}",
            ".set .Lwithin, .Lwithin + 8",
            ".endr",
            "add {next}, 512",
            "cmp {next}, {end}",
            "jb 2b",
            next = inout(reg) start => _,
            end = in(reg) start.wrapping_add(length),
            word = in(reg) word,
            options(nostack),
        );
    }
}

/// Whether the 2 MiB at `address` are all zeros. Reading costs far less than writing, and the host need supply no page.
pub fn is_zero_block(address: u64) -> bool {
    let start = checked(address, HUGE_PAGE_SIZE);
    let mut bits = 0u64;
    // SAFETY: the loop reads the checked range, which is a multiple of its 1024 bytes.
    unsafe {
        asm!(
            "2:",
            ".set .Lwithin, 0",
            ".rept 128",
            "or {bits}, [{next} + .Lwithin]",
            ".set .Lwithin, .Lwithin + 8",
            ".endr",
            "add {next}, 1024",
            "cmp {next}, {end}",
            "jb 2b",
            next = inout(reg) start => _,
            end = in(reg) start.wrapping_add(HUGE_PAGE_SIZE),
            bits = inout(reg) bits,
            options(nostack, readonly),
        );
    }
    bits == 0
}

/// Sets bits of a byte that other CPUs may change too.
pub fn set_bits(address: u64, bits: u8) {
    // SAFETY: the byte is checked.
    unsafe { asm!("lock or [{}], {}", in(reg) checked(address, 1), in(reg_byte) bits, options(nostack)) };
}

/// Has the host supply both ends of low RAM, where firmware and Linux begin. That takes it a while, so this is for a CPU
/// with nothing else to do.
pub fn fault_in() {
    const BOTTOM: u64 = 80 << 20;
    const TOP: u64 = 192 << 20;
    let ram = boot_info().slots.iter().map(|slot| slot.host.end());
    let end = ram.filter(|end| *end < 1 << 32).max().unwrap_or_default();
    let top = end.saturating_sub(TOP)..end;
    let blocks = |range: Range<u64>| (range.start as usize..range.end as usize).step_by(HUGE_PAGE_SIZE);
    for address in blocks(HUGE_PAGE_SIZE as u64..BOTTOM.min(top.start)).chain(blocks(top).rev()) {
        // SAFETY: the byte is the guest's RAM, and keeps its value.
        unsafe { asm!("lock or byte ptr [{}], 0", in(reg) address, options(nostack)) };
    }
}

/// One access of `size` bytes: 1, 2, 4 or 8. Those to a device go through [`super::mmio`].
pub fn load(address: u64, size: usize) -> u64 {
    let value;
    let pointer = checked(address, size);
    // SAFETY: the range is checked. Assembly allows any alignment.
    unsafe {
        match size {
            1 => asm!("movzx {:e}, byte ptr [{}]", out(reg) value, in(reg) pointer, options(nostack)),
            2 => asm!("movzx {:e}, word ptr [{}]", out(reg) value, in(reg) pointer, options(nostack)),
            4 => asm!("mov {:e}, [{}]", out(reg) value, in(reg) pointer, options(nostack)),
            _ => asm!("mov {}, [{}]", out(reg) value, in(reg) pointer, options(nostack)),
        }
    }
    value
}

pub fn store(address: u64, size: usize, value: u64) {
    let pointer = checked(address, size);
    // SAFETY: as for `load`.
    unsafe {
        match size {
            1 => asm!("mov [{}], {:l}", in(reg) pointer, in(reg) value, options(nostack)),
            2 => asm!("mov [{}], {:x}", in(reg) pointer, in(reg) value, options(nostack)),
            4 => asm!("mov [{}], {:e}", in(reg) pointer, in(reg) value, options(nostack)),
            _ => asm!("mov [{}], {}", in(reg) pointer, in(reg) value, options(nostack)),
        }
    }
}
