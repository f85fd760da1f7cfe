//! Page tables for an image to start on.

use crate::Error;
use snp_abi::{Gpa, PAGE_SIZE, PageSize};
use x86_64::structures::paging::PageTableFlags as Flags;
use zerocopy::IntoBytes;

/// The position of the C-bit on every EPYC with SEV-SNP.
pub(crate) const DEFAULT_C_BIT: u8 = 51;

pub(crate) fn c_bit_mask(c_bit: u8) -> Result<u64, Error> {
    if !(40..52).contains(&c_bit) {
        return Err(Error::Layout(format!("the C-bit must be bit 40 to 51, not {c_bit}")));
    }
    Ok(1 << c_bit)
}

/// Tables that lie one after another in memory, the root first. Everything they map is private.
pub(crate) struct PageTables {
    root: Gpa,
    encrypted: u64,
    tables: Vec<[u64; 512]>,
}

impl PageTables {
    pub fn new(root: Gpa, c_bit: u8) -> Result<Self, Error> {
        Ok(Self { root, encrypted: c_bit_mask(c_bit)?, tables: vec![[0; 512]] })
    }

    pub fn map(&mut self, address: u64, target: Gpa, size: PageSize, mut flags: Flags) {
        let index = |height: u32| (address >> (12 + 9 * height)) as usize % 512;
        let leaf_height = size as u32;
        let mut table = 0;
        for height in (leaf_height + 1..=3).rev() {
            table = self.child(table, index(height));
        }
        flags.set(Flags::DIRTY, flags.contains(Flags::WRITABLE));
        flags.set(Flags::HUGE_PAGE, size == PageSize::Size2M);
        self.tables[table][index(leaf_height)] = self.entry(target, flags);
    }

    fn entry(&self, target: Gpa, flags: Flags) -> u64 {
        target.0 | self.encrypted | (flags | Flags::PRESENT | Flags::ACCESSED).bits()
    }

    /// The table that an entry points to, made if need be.
    fn child(&mut self, table: usize, index: usize) -> usize {
        if self.tables[table][index] == 0 {
            self.tables[table][index] = self.entry(self.end(), Flags::WRITABLE);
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
