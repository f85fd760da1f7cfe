//! Memory as one CPU sees it, and the nested page faults that fill its tables.

use super::npt::{Leaf, Tables};
use super::{Binding, Memory, SpaceId};
use crate::place::{Place, address_of};
use snp_abi::{Frame, PageSize, Permissions, Vmpl};

#[derive(Clone, Copy)]
pub struct View {
    pub vmpl: Vmpl,
    /// That of a guest that L1 runs.
    pub space: Option<SpaceId>,
}

impl Memory {
    fn tables(&mut self, view: View) -> &mut Tables {
        match view.space {
            Some(space) => self.spaces.tables(space),
            None => &mut self.tables[view.vmpl.index()],
        }
    }

    /// Where an address leads. `None` unless the view holds all of the page.
    pub fn locate(&self, view: View, frame: Frame, size: PageSize) -> Option<Place> {
        let Some(space) = view.space else { return self.place(frame) };
        let reach = self.spaces.reach(space);
        let bound = Binding { asid: reach.asid, frame, immutable: false }.encode()?;
        Some(Place { bound, ..self.place(reach.outer_frame(frame, size)?)? })
    }

    /// Maps the host's pages in the 2 MiB around `frame` at their shared addresses.
    pub fn map_shared(&mut self, frame: Frame, view: View) {
        for frame in frame.align_down(PageSize::Size2M).span(PageSize::Size2M.pages()) {
            if let Some(Place { page, .. }) = self.locate(view, frame, PageSize::Size4K)
                && self.rmp.check_shared(page).is_ok()
            {
                let leaf = Leaf::new(address_of(page), Permissions::READ | Permissions::WRITE);
                self.tables(view).shared.set(frame, PageSize::Size4K, leaf);
            }
        }
    }

    /// Maps a nested guest's private pages in the 2 MiB around `frame`.
    pub fn map_private(&mut self, frame: Frame, view: View) {
        let first = frame.align_down(PageSize::Size2M);
        let entry = self.locate(view, first, PageSize::Size2M).and_then(|place| self.rmp.entry(place.page));
        let size = entry.map_or(PageSize::Size4K, |entry| entry.size);
        for frame in first.span(PageSize::Size2M.pages()).step_by(size.pages() as usize) {
            if let Some(place) = self.locate(view, frame, size) {
                let leaf = self.private_leaf(place, view.vmpl);
                self.tables(view).private.set(frame, size, leaf);
            }
        }
    }

    /// Maps a private page at its shared address: fetches and page walks are private even without the C-bit.
    pub fn map_alias(&mut self, frame: Frame, view: View) {
        let place = self.locate(view, frame, PageSize::Size4K);
        let leaf = place.map_or(Leaf::ABSENT, |place| self.private_leaf(place, view.vmpl));
        if leaf != Leaf::ABSENT {
            self.tables(view).shared.set(frame, PageSize::Size4K, leaf);
        }
    }
}
