//! The nested page tables of one VMPL.
//!
//! The C-bit is an address bit here, so the top table leads to two trees: one for private addresses and
//! one for shared ones. Tables are never freed, because another CPU may be walking them.

use alloc::boxed::Box;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use emulator::abi::C_BIT;
use snp_abi::{Frame, PAGE_SIZE, PageSize, Permissions};
use x86_64::structures::paging::PageTableFlags as Flags;

/// Nested walks are user accesses. Accessed and dirty are set so that the CPU never writes an entry.
const USUAL: Flags = Flags::PRESENT.union(Flags::USER_ACCESSIBLE).union(Flags::ACCESSED).union(Flags::DIRTY);

/// The entry for a page, large or not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Leaf(u64);

impl Leaf {
    pub const ABSENT: Self = Self(0);

    pub fn new(address: u64, rights: Permissions) -> Self {
        if !rights.contains(Permissions::READ) {
            return Self::ABSENT;
        }
        let mut flags = USUAL;
        flags.set(Flags::WRITABLE, rights.contains(Permissions::WRITE));
        flags.set(Flags::NO_EXECUTE, !rights.contains(Permissions::EXECUTE_USER));
        Self(address | flags.bits())
    }

    /// The `index`th 4 KiB of a large page.
    fn part(self, index: usize) -> Self {
        if self == Self::ABSENT {
            self
        } else {
            Self((self.0 & !Flags::HUGE_PAGE.bits()) + (index * PAGE_SIZE) as u64)
        }
    }

    /// Whether `self` allows all that `old` did.
    fn covers(self, old: Self) -> bool {
        let gained = self.0 & !old.0;
        let lost = old.0 & !self.0;
        old == Self::ABSENT
            || (gained & !Flags::WRITABLE.bits() == 0 && lost & !Flags::NO_EXECUTE.bits() == 0)
    }
}

#[repr(C, align(4096))]
struct Entries([AtomicU64; 512]);

impl Entries {
    /// Inlined, this would put a page on its caller's stack, whose probe misses the TLB after every exit.
    #[inline(never)]
    fn new(entry: impl Fn(usize) -> u64) -> Box<Self> {
        Box::new(Self(core::array::from_fn(|index| AtomicU64::new(entry(index)))))
    }

    /// Heap addresses are physical.
    fn address(&self) -> u64 {
        core::ptr::from_ref(self) as u64
    }

    fn link(&self) -> u64 {
        self.address() | (USUAL | Flags::WRITABLE).bits()
    }

    /// Returns whether a right was lost.
    fn set(&self, index: usize, leaf: Leaf) -> bool {
        let old = Leaf(self.0[index].load(Relaxed));
        self.0[index].store(leaf.0, Relaxed);
        !leaf.covers(old)
    }
}

/// A table whose entries can lead to other tables.
struct Directory<Child> {
    entries: Box<Entries>,
    children: Box<[Option<Child>; 512]>,
}

impl<Child> Directory<Child> {
    /// Like [`Entries::new`].
    #[inline(never)]
    fn new() -> Self {
        Self { entries: Entries::new(|_| 0), children: Box::new([const { None }; 512]) }
    }
}

impl<Grandchild> Directory<Directory<Grandchild>> {
    fn child(&mut self, index: u64, create: bool) -> Option<&mut Directory<Grandchild>> {
        let index = index as usize % 512;
        if create && self.children[index].is_none() {
            let child = self.children[index].insert(Directory::new());
            self.entries.0[index].store(child.entries.link(), Relaxed);
        }
        self.children[index].as_mut()
    }
}

/// Four tables deep.
pub struct Tree(Directory<Directory<Directory<Box<Entries>>>>);

impl Tree {
    fn clear(&mut self) {
        let middle = self.0.children.iter_mut().flatten();
        for directory in middle.flat_map(|directory| directory.children.iter_mut().flatten()) {
            for (index, table) in directory.children.iter().enumerate() {
                match table {
                    Some(table) => table.0.iter().for_each(|entry| entry.store(0, Relaxed)),
                    None => directory.entries.0[index].store(0, Relaxed),
                }
            }
        }
    }

    /// Returns whether a right was lost, which CPUs may still have in their TLBs.
    pub fn set(&mut self, frame: Frame, size: PageSize, leaf: Leaf) -> bool {
        let number = frame.number();
        let create = leaf != Leaf::ABSENT;
        let Some(directory) =
            self.0.child(number >> 27, create).and_then(|next| next.child(number >> 18, create))
        else {
            return false;
        };
        let large = (number >> 9) as usize % 512;
        let small = number as usize % 512;
        match (&directory.children[large], size) {
            (Some(table), PageSize::Size4K) => table.set(small, leaf),
            (Some(table), PageSize::Size2M) => {
                (0..512).fold(false, |lost, index| table.set(index, leaf.part(index)) | lost)
            }
            (None, PageSize::Size2M) => directory
                .entries
                .set(large, if create { Leaf(leaf.0 | Flags::HUGE_PAGE.bits()) } else { leaf }),
            (None, PageSize::Size4K) => {
                let whole = Leaf(directory.entries.0[large].load(Relaxed));
                if whole.part(small) == leaf {
                    return false;
                }
                let table = directory.children[large].insert(Entries::new(|index| whole.part(index).0));
                directory.entries.0[large].store(table.link(), Relaxed);
                table.set(small, leaf)
            }
        }
    }
}

pub struct Tables {
    pub private: Tree,
    pub shared: Tree,
    paged_root: Box<Entries>,
    unpaged_root: Box<Entries>,
}

impl Tables {
    pub fn new() -> Self {
        let private = Tree(Directory::new());
        let shared = Tree(Directory::new());
        let paged_root = Entries::new(|_| 0);
        let unpaged_root = Entries::new(|_| 0);
        paged_root.0[0].store(shared.0.entries.link(), Relaxed);
        paged_root.0[1 << (C_BIT - 48)].store(private.0.entries.link(), Relaxed);
        unpaged_root.0[0].store(private.0.entries.link(), Relaxed);
        Self { private, shared, paged_root, unpaged_root }
    }

    /// Unmaps every page. No CPU may be using the tables.
    pub fn clear(&mut self) {
        self.private.clear();
        self.shared.clear();
    }

    /// The roots for a guest without paging, all of whose accesses are private, and with it.
    pub fn roots(&self) -> [u64; 2] {
        [self.unpaged_root.address(), self.paged_root.address()]
    }
}
