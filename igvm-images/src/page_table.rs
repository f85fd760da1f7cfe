//! Four-level page tables for an image to start on.

use crate::Error;
use snp_abi::{Gpa, PAGE_SIZE, PageSize};
use zerocopy::IntoBytes;

/// The position of the C-bit on every EPYC with SEV-SNP.
pub(crate) const DEFAULT_C_BIT: u8 = 51;

const PRESENT: u64 = 1;
const WRITABLE: u64 = 1 << 1;
const ACCESSED: u64 = 1 << 5;
const DIRTY: u64 = 1 << 6;
const HUGE: u64 = 1 << 7;
const NO_EXECUTE: u64 = 1 << 63;

#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub writable: bool,
    pub executable: bool,
}

/// Tables that lie one after another in memory, the root first. Everything they map is private.
pub(crate) struct PageTables {
    root: Gpa,
    encrypted: u64,
    tables: Vec<[u64; 512]>,
}

impl PageTables {
    pub fn new(root: Gpa, c_bit: u8) -> Result<Self, Error> {
        if !(40..52).contains(&c_bit) {
            return Err(Error::Layout(format!("the C-bit must be bit 40 to 51, not {c_bit}")));
        }
        Ok(Self { root, encrypted: 1 << c_bit, tables: vec![[0; 512]] })
    }

    pub fn map(&mut self, address: u64, target: Gpa, size: PageSize, access: Access) {
        let index = |level: u32| (address >> (12 + 9 * level)) as usize % 512;
        let leaf_level = size as u32;
        let mut table = 0;
        for level in (leaf_level + 1..=3).rev() {
            table = self.child(table, index(level));
        }
        let flag = |set, bits| if set { bits } else { 0 };
        self.tables[table][index(leaf_level)] = target.0
            | self.encrypted
            | PRESENT
            | ACCESSED
            | flag(access.writable, WRITABLE | DIRTY)
            | flag(!access.executable, NO_EXECUTE)
            | flag(size == PageSize::Size2M, HUGE);
    }

    /// The table that an entry points to, made if need be.
    fn child(&mut self, table: usize, index: usize) -> usize {
        if self.tables[table][index] == 0 {
            self.tables[table][index] = self.end().0 | self.encrypted | PRESENT | WRITABLE | ACCESSED;
            self.tables.push([0; 512]);
        }
        ((self.tables[table][index] & !self.encrypted) - self.root.0) as usize / PAGE_SIZE
    }

    pub fn cr3(&self) -> u64 {
        self.root.0 | self.encrypted
    }

    pub fn end(&self) -> Gpa {
        Gpa(self.root.0 + self.bytes().len() as u64)
    }

    pub fn bytes(&self) -> &[u8] {
        self.tables.as_bytes()
    }
}
