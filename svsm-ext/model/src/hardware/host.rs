//! What a dishonest host can do. Hardware allows all of it.

use super::{Hardware, SPARE_PAGES};
use rmp::SystemPage;
use snp_abi::{Frame, PageSize};

impl Hardware {
    /// RMPUPDATE. The page keeps its bytes, since the key and the system address stay the same.
    pub(crate) fn assign(&mut self, page: SystemPage, frame: Option<Frame>) {
        self.rmp.smash(page);
        self.rmp.leave_vmsa(page);
        self.rmp.update(page, PageSize::Size4K, frame).unwrap();
        self.stale.remove(&page);
        self.referee.unscrubbed[page.0] &= self.rmp.entry(page).is_some_and(|entry| entry.validated);
        self.stale_translations.retain(|_, cached| *cached != page);
    }

    fn map(&mut self, page: u64, backing: SystemPage) {
        self.smash(page);
        self.rmp.smash(backing);
        self.mapping[page as usize] = backing;
    }

    /// Splits the 2 MiB entry under a page.
    pub fn smash(&mut self, page: u64) {
        self.rmp.smash(self.mapping[page as usize]);
    }

    /// Maps a fresh page here, while there is one. The old page keeps its RMP entry.
    pub fn hide(&mut self, page: u64) {
        let mut spare = (self.mapping.len()..).take(SPARE_PAGES).map(SystemPage);
        if let Some(fresh) = spare.find(|&spare| self.rmp.entry(spare).is_none()) {
            self.assign(fresh, Some(crate::frame(page)));
            self.map(page, fresh);
        }
    }

    /// Maps another page that is assigned at this address, if there is one: it undoes [`Self::hide`].
    pub fn replay(&mut self, page: u64) {
        let current = self.mapping[page as usize];
        let here = |other| self.rmp.entry(other).is_some_and(|entry| entry.frame == crate::frame(page));
        if let Some(other) =
            (0..self.memory.len()).map(SystemPage).find(|&other| other != current && here(other))
        {
            self.map(page, other);
        }
    }

    /// Maps the page under `victim` at `page` too. The SVSM's next touch of either reassigns it.
    pub fn alias(&mut self, page: u64, victim: u64) {
        self.map(page, self.mapping[victim as usize]);
    }

    /// Takes the page, overwrites its start, and assigns it again.
    pub fn corrupt(&mut self, page: u64) {
        let backing = self.mapping[page as usize];
        self.assign(backing, None);
        self.poke(backing, 0, &[0x5au8; 0xff8]);
        self.assign(backing, Some(crate::frame(page)));
    }

    /// Enters every VMSA that can be entered, and keeps each running until the SVSM waits for it.
    pub fn run_everything(&mut self) {
        for &page in self.referee.vmsas.keys() {
            if let Some(entry) = self.rmp.entry(page).filter(|_| self.is_runnable(page)) {
                let _ = self.rmp.enter_vmsa(page, entry.frame);
            }
        }
    }
}
