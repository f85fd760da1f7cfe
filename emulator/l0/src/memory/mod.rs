//! Guest memory: what backs each address, the RMP, and the nested tables that enforce it.
//!
//! The outer guest's private trees always mirror the RMP. All other trees are filled on faults, and emptied
//! wherever the RMP changes.

mod binding;
mod lending;
mod npt;
mod spaces;
mod view;

pub use binding::{Asid, Binding};
pub use spaces::{Reach, SpaceId};
pub use view::View;

use crate::hw::{launcher::boot_info, physical};
use crate::place::{Place, address_of, page_at};
use crate::{blank, peers};
use alloc::collections::BTreeMap;
use alloc::vec;
use emulator::abi::faults;
use npt::{Leaf, Tables};
use rmp::{Completion, Fault, Rmp, SystemPage, UpdateError};
use snp_abi::{Frame, HUGE_PAGE_SIZE, PageSize, Permissions, Vmpl};
use spaces::Spaces;

/// What a page holds after a conversion, in place of ciphertext. As code, it is INT3.
const GARBAGE: u64 = 0xcccc_cccc_cccc_cccc;

pub struct Memory {
    rmp: Rmp,
    tables: [Tables; 4],
    /// The addresses that are not backed as their slot says.
    moved: BTreeMap<Frame, SystemPage>,
    pub spaces: Spaces,
    /// Where 2 MiB of garbage lie, which a guest reads in place of a block that is owed some.
    garbage: u64,
}

impl Memory {
    pub fn new() -> Self {
        // Heap addresses are physical.
        let garbage = vec![GARBAGE; 2 * HUGE_PAGE_SIZE / 8].leak().as_ptr() as u64;
        Self {
            rmp: Rmp::new(page_at(boot_info().dimm.end()).0),
            tables: [(); 4].map(|()| Tables::new()),
            moved: BTreeMap::new(),
            spaces: Spaces::default(),
            garbage: garbage.next_multiple_of(HUGE_PAGE_SIZE as u64),
        }
    }

    pub fn rmp(&self) -> &Rmp {
        &self.rmp
    }

    pub fn roots(&self, vmpl: Vmpl) -> [u64; 2] {
        self.tables[vmpl.index()].roots()
    }

    /// `None` where there is no memory.
    pub fn backing(&self, frame: Frame) -> Option<SystemPage> {
        if let Some(page) = self.moved.get(&frame) {
            return Some(*page);
        }
        boot_info().slots.iter().take_while(|slot| slot.host.bytes != 0).find_map(|slot| {
            let offset = frame.start().0.checked_sub(slot.guest.0).filter(|offset| *offset < slot.host.bytes);
            offset.map(|offset| page_at(slot.host.start + offset))
        })
    }

    /// Where an address of the outer guest leads.
    pub fn place(&self, frame: Frame) -> Option<Place> {
        self.backing(frame).map(|page| Place { page, outer: frame, bound: frame })
    }

    /// Swaps the pages behind two addresses. `None` if one has no memory.
    pub fn exchange(&mut self, first: Frame, second: Frame) -> Option<()> {
        self.settle(first);
        self.settle(second);
        for (frame, page) in [(first, self.backing(second)?), (second, self.backing(first)?)] {
            // A large entry is mirrored as one leaf, which would undo this.
            self.rmp.smash(page);
            self.moved.insert(frame, page);
            self.mirror(frame, PageSize::Size4K);
        }
        Some(())
    }

    /// The page behind `frame`, if the host can read and write it.
    pub fn shared(&self, frame: Frame) -> Option<SystemPage> {
        self.backing(frame).filter(|page| self.rmp.check_shared(*page).is_ok())
    }

    fn private_leaf(&self, Place { page, bound, .. }: Place, vmpl: Vmpl) -> Leaf {
        self.rmp.check_private(page, bound, vmpl, Permissions::READ).map_or(Leaf::ABSENT, |entry| {
            let held_back = if entry.busy { Permissions::WRITE } else { Permissions::empty() };
            let rights = entry.permissions[vmpl.index()] - held_back;
            let address = address_of(page);
            if blank::is_owed(address) {
                return Leaf::new(
                    self.garbage + address % HUGE_PAGE_SIZE as u64,
                    rights - Permissions::WRITE,
                );
            }
            Leaf::new(address, rights)
        })
    }

    /// Brings the tables in line with the RMP, and with them every CPU.
    fn mirror(&mut self, frame: Frame, size: PageSize) {
        let Some(place) = self.place(frame) else { return };
        let mut stale = Vmpl::ALL.map(|vmpl| {
            let leaf = self.private_leaf(place, vmpl);
            let tables = &mut self.tables[vmpl.index()];
            tables.private.set(frame, size, leaf) | tables.shared.set(frame, size, Leaf::ABSENT)
        });
        self.spaces.unmap(frame, size, &mut stale);
        peers::flush(stale);
    }

    /// The same for the 2 MiB around `frame`, which one block backs.
    pub fn mirror_block(&mut self, frame: Frame) {
        let first = frame.align_down(PageSize::Size2M);
        let entry = self.backing(first).and_then(|page| self.rmp.entry(page));
        let size = entry.map_or(PageSize::Size4K, |entry| entry.size);
        first
            .span(PageSize::Size2M.pages())
            .step_by(size.pages() as usize)
            .for_each(|part| self.mirror(part, size));
    }

    /// Writes the garbage that the block behind `frame` is owed, if any.
    pub fn settle(&mut self, frame: Frame) {
        let Some(page) = self.backing(frame) else { return };
        let start = address_of(page) - address_of(page) % HUGE_PAGE_SIZE as u64;
        if blank::is_owed(start) {
            physical::fill_pages(start, PageSize::Size2M.pages(), GARBAGE);
            blank::settle(start);
            self.mirror_block(frame);
        }
    }

    /// Makes a page a guest's, and validated.
    pub fn launch(&mut self, place: Place, size: PageSize, vmsa: bool) {
        self.rmp.launch(place.page, place.bound, size, vmsa).expect("the page is free or immutable");
        self.mirror(place.outer, size);
    }

    /// Gives memory to the guest or to the host. A 2 MiB request makes a 2 MiB entry where it can. Like
    /// QEMU, it ignores addresses with no memory.
    pub fn convert(&mut self, frame: Frame, size: PageSize, private: bool) -> Result<(), UpdateError> {
        if size == PageSize::Size2M && !self.converts_whole(frame, private) {
            return frame
                .span(size.pages())
                .try_for_each(|part| self.convert(part, PageSize::Size4K, private));
        }
        let owner = private.then_some(frame);
        let Some(page) = self.backing(frame) else { return Ok(()) };
        if self.rmp.entry(page).map(|entry| entry.frame) == owner {
            return Ok(());
        }
        if self.binding(page).is_some_and(|binding| binding.immutable) {
            return Err(UpdateError::InUse);
        }
        self.settle(frame);
        if size == PageSize::Size4K {
            self.rmp.smash(page);
        }
        self.rmp.update(page, size, owner)?;
        trace!("rmp: {frame} {size:?} is now {}", if private { "private" } else { "shared" });
        self.mirror(frame, size);
        let can_wait = private && size == PageSize::Size2M;
        if !(can_wait && blank::owe(address_of(page))) {
            physical::fill_pages(address_of(page), size.pages(), GARBAGE);
        }
        Ok(())
    }

    /// Whether one large page backs `frame`, and is one large entry already or is all about to become one.
    fn converts_whole(&self, frame: Frame, private: bool) -> bool {
        let Some(first) = self.backing(frame) else { return false };
        let is_next_free_page = |(part, index)| self.shared(part) == Some(SystemPage(first.0 + index));
        match self.rmp.entry(first) {
            Some(entry) => entry.size == PageSize::Size2M,
            None if boot_info().faults.odds(faults::Fault::SmallPages) != 0 => false,
            None => private && frame.span(PageSize::Size2M.pages()).zip(0..).all(is_next_free_page),
        }
    }

    /// Runs PVALIDATE or RMPADJUST. Like KVM, the host splits a large entry that a 4 KiB instruction meets,
    /// unless the page is in the care of L1, for a guest of its own.
    pub fn instruction<T>(
        &mut self,
        place: Place,
        size: PageSize,
        run: impl Fn(&mut Rmp) -> Result<Completion<T>, Fault>,
    ) -> Result<Completion<T>, Fault> {
        loop {
            let before = self.rmp.entry(place.page);
            match run(&mut self.rmp) {
                Err(Fault::SizeMismatch) if place.bound == place.outer => self.rmp.smash(place.page),
                Ok(Ok(value)) => {
                    if self.rmp.entry(place.page) != before {
                        self.mirror(place.outer, size);
                    }
                    return Ok(Ok(value));
                }
                refusal => return refusal,
            }
        }
    }

    /// Marks a VMSA busy. From here on, writes to it are held back.
    pub fn enter_vmsa(&mut self, vmsa: Place) -> Result<(), Fault> {
        self.rmp.enter_vmsa(vmsa.page, vmsa.bound)?;
        self.mirror(vmsa.outer, PageSize::Size4K);
        Ok(())
    }

    pub fn leave_vmsa(&mut self, vmsa: Place) {
        self.rmp.leave_vmsa(vmsa.page);
        self.mirror(vmsa.outer, PageSize::Size4K);
    }
}
