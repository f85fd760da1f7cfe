//! Page tables: the kernel's, and one set for each program. They change only while the boot CPU runs alone.

use super::own_address;
use core::arch::asm;
use snp_abi::{Frame, Gpa};
use x86_64::structures::paging::PageTableFlags as Flags;

const ADDRESS: u64 = 0x000f_ffff_ffff_f000;

/// No mapping is both writable and executable.
#[derive(Clone, Copy)]
pub enum Access {
    None,
    Code,
    ReadOnly,
    Data,
    Shared,
}

/// The size of a mapping. The discriminant is the height of the table that holds it.
#[derive(Clone, Copy)]
pub enum Span {
    Size4K = 0,
    Size2M = 1,
    Size1G = 2,
}

impl Span {
    pub const fn bytes(self) -> u64 {
        1 << (12 + 9 * self as u64)
    }
}

pub struct PageTables {
    root: Frame,
    encrypted: u64,
    /// Of every entry that [`Self::map`] sets.
    user: Flags,
}

impl PageTables {
    /// `root` is a zeroed page of the SVSM's that nothing else uses.
    pub fn new(root: Frame, c_bit: u32) -> Self {
        Self { root, encrypted: 1 << c_bit, user: Flags::empty() }
    }

    /// Tables for user mode. They have the SVSM's own memory, which an exception needs, for the kernel alone, and lack the
    /// window on guest memory.
    ///
    /// # Safety
    ///
    /// `root` is a zeroed page of the SVSM's that nothing else uses.
    pub unsafe fn for_program(&self, root: Frame) -> Self {
        let last = |table: Frame| (own_address(table.start()) + 511 * 8) as *mut u64;
        // SAFETY: both are entries of our tables.
        unsafe { last(root).write_volatile(last(self.root).read_volatile()) }
        Self { root, encrypted: self.encrypted, user: Flags::USER_ACCESSIBLE }
    }

    /// The value for CR3.
    pub fn register(&self) -> u64 {
        self.root.start().0 | self.encrypted
    }

    /// Sets one mapping, without a flush. `new_table` gives pages like `root`.
    ///
    /// # Safety
    ///
    /// Nothing relies on the old mapping, the new one makes no alias of memory that Rust code refers to,
    /// and the addresses around it are not mapped with another span.
    pub unsafe fn map(
        &mut self,
        address: u64,
        target: Gpa,
        span: Span,
        access: Access,
        new_table: &mut dyn FnMut() -> Frame,
    ) {
        let slot = |table: Gpa, height: u64| {
            (own_address(table) + (address >> (12 + 9 * height)) % 512 * 8) as *mut u64
        };
        let large = if matches!(span, Span::Size4K) { Flags::empty() } else { Flags::HUGE_PAGE };
        let always = self.user | Flags::PRESENT | Flags::ACCESSED;
        let entry = |target: Gpa, flags: Flags| target.0 | (flags | always).bits();
        let data = large | Flags::WRITABLE | Flags::DIRTY | Flags::NO_EXECUTE;
        let leaf = match access {
            Access::None => 0,
            Access::Code => entry(target, large) | self.encrypted,
            Access::ReadOnly => entry(target, large | Flags::NO_EXECUTE) | self.encrypted,
            Access::Data => entry(target, data) | self.encrypted,
            Access::Shared => entry(target, data),
        };
        let mut table = self.root.start();
        // SAFETY: each slot is in one of our tables, which are mapped like all of the SVSM's memory.
        unsafe {
            for height in (span as u64 + 1..=3).rev() {
                let slot = slot(table, height);
                if slot.read_volatile() == 0 {
                    slot.write_volatile(entry(new_table().start(), Flags::WRITABLE) | self.encrypted);
                }
                table = Gpa(slot.read_volatile() & ADDRESS & !self.encrypted);
            }
            slot(table, span as u64).write_volatile(leaf);
        }
    }

    /// Switches to these tables, which also flushes this CPU's TLB.
    ///
    /// # Safety
    ///
    /// They map everything in use where it is now.
    pub unsafe fn load(&self) {
        // SAFETY: the caller vouches for the mappings.
        unsafe { asm!("mov cr3, {}", in(reg) self.register(), options(nostack)) }
    }
}
