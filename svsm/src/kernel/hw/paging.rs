//! The kernel's one set of page tables. It changes only while the boot CPU runs alone.

use super::own_address;
use core::arch::asm;
use snp_abi::{Frame, Gpa};

const PRESENT: u64 = 1;
const WRITABLE: u64 = 1 << 1;
const ACCESSED: u64 = 1 << 5;
const DIRTY: u64 = 1 << 6;
const LARGE: u64 = 1 << 7;
const NO_EXECUTE: u64 = 1 << 63;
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

/// The size of a mapping. The discriminant is the level of the table that holds it.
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
}

impl PageTables {
    /// `root` is a zeroed page of the SVSM's that nothing else uses.
    pub fn new(root: Frame, c_bit: u32) -> Self {
        Self { root, encrypted: 1 << c_bit }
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
        mut new_table: impl FnMut() -> Frame,
    ) {
        let slot = |table: Gpa, level: u64| {
            (own_address(table) + (address >> (12 + 9 * level)) % 512 * 8) as *mut u64
        };
        let writable = WRITABLE | DIRTY | NO_EXECUTE;
        let present = target.0 | PRESENT | ACCESSED | if matches!(span, Span::Size4K) { 0 } else { LARGE };
        let leaf = match access {
            Access::None => 0,
            Access::Code => present | self.encrypted,
            Access::ReadOnly => present | self.encrypted | NO_EXECUTE,
            Access::Data => present | self.encrypted | writable,
            Access::Shared => present | writable,
        };
        let mut table = self.root.start();
        // SAFETY: each slot is in one of our tables, which are mapped like all of the SVSM's memory.
        unsafe {
            for level in (span as u64 + 1..=3).rev() {
                let slot = slot(table, level);
                if slot.read_volatile() == 0 {
                    slot.write_volatile(
                        new_table().start().0 | self.encrypted | PRESENT | WRITABLE | ACCESSED,
                    );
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
        unsafe { asm!("mov cr3, {}", in(reg) self.root.start().0 | self.encrypted, options(nostack)) }
    }
}
