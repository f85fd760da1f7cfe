//! Memory, the RMP and the TLB, as the guest's four VMPLs see them.

mod accounts;
mod answers;
mod conduct;
mod fingerprint;
mod host;
mod outside;
mod planes;
mod referee;

pub use answers::Answer;
pub(crate) use conduct::Serving;
pub(crate) use fingerprint::Fingerprinter;
pub use referee::Party;
pub(crate) use referee::SECRET_OFFSET;

use crate::rules::{Rule, uphold};
use outside::Outside;
use planes::Planes;
use referee::Referee;
use rmp::{Entry, Fault, Rmp, SystemPage};
use snp_abi::rmp::Adjustment;
use snp_abi::vmsa::{EFER_SVME, Vmsa};
use snp_abi::{Frame, Gpa, PAGE_SIZE, Page, PageSize, Permissions, Vmpl};
use std::collections::BTreeMap;
use std::mem::offset_of;
use std::sync::Arc;
use svsm_ext::RmpError;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// System pages beyond those that back the guest at first.
pub(crate) const SPARE_PAGES: usize = 32;

/// The machine. Its methods are also the host's moves and the referee's checks.
#[derive(Clone)]
pub struct Hardware {
    pub(crate) rmp: Rmp,
    /// The nested page table, by page number.
    pub(crate) mapping: Vec<SystemPage>,
    pub(crate) memory: Vec<Arc<Page>>,
    /// What a VMPL could once do with a system page. Some CPU is assumed to have cached all of it.
    pub(crate) stale: BTreeMap<SystemPage, [Permissions; 4]>,
    /// VMPL0's cached translations of addresses that it has invalidated.
    pub(crate) stale_translations: BTreeMap<Frame, SystemPage>,
    pub(crate) referee: Referee,
    /// The real AMD-SP, and the pages of `keyed` guests.
    pub outside: Outside,
    /// What the host would run on each CPU.
    pub planes: Planes,
    /// For the SVSM's next request. After that the host obeys again.
    pub next_answer: Answer,
    /// What the host has said has not always been true, so the SVSM may ask for what cannot be.
    pub(crate) has_lied: bool,
    /// A hash of all that the SVSM has learnt from its platform, if anybody wants one.
    pub(crate) transcript: Option<u64>,
    zeros: Arc<Page>,
}

impl Hardware {
    /// Every page is assigned and invalid, and holds a secret that nobody may see.
    pub(crate) fn new(pages: usize, huge: std::ops::Range<usize>) -> Self {
        let mut rmp = Rmp::new(pages + SPARE_PAGES);
        for page in (0..pages).filter(|page| !huge.contains(page) || page % 512 == 0) {
            let size = PageSize::from_bit(huge.contains(&page).into());
            rmp.update(SystemPage(page), size, Some(crate::frame(page as u64))).unwrap();
        }
        let mut leftover = [0xa5; PAGE_SIZE];
        Party::Svsm.secret().write_to_suffix(&mut leftover).unwrap();
        Self {
            rmp,
            mapping: (0..pages).map(SystemPage).collect(),
            memory: std::iter::repeat_n(Arc::new(leftover), pages + SPARE_PAGES).collect(),
            stale: BTreeMap::new(),
            stale_translations: BTreeMap::new(),
            referee: Referee::new(pages),
            outside: Outside::default(),
            planes: Planes::default(),
            next_answer: Answer::Obey,
            has_lied: false,
            transcript: None,
            zeros: Arc::new([0; PAGE_SIZE]),
        }
    }

    pub(crate) fn backing(&self, frame: Frame) -> Option<SystemPage> {
        self.mapping.get(frame.number() as usize).copied()
    }

    /// The RMP entry of the page that the host maps here now.
    pub fn entry(&self, page: u64) -> Option<Entry> {
        self.rmp.entry(self.backing(crate::frame(page))?)
    }

    /// The page that the host maps here now, read past every check.
    pub fn contents(&self, page: u64) -> Arc<Page> {
        self.memory[self.mapping[page as usize].0].clone()
    }

    pub(crate) fn peek<T: FromBytes>(&self, page: SystemPage, offset: usize) -> T {
        decode(&self.memory[page.0][offset..])
    }

    pub(crate) fn poke<T: IntoBytes + Immutable + ?Sized>(
        &mut self,
        page: SystemPage,
        offset: usize,
        value: &T,
    ) {
        value.write_to_prefix(&mut Arc::make_mut(&mut self.memory[page.0])[offset..]).ok().unwrap();
    }

    /// Whether VMRUN would accept the page. It does not look at the validated bit.
    pub(crate) fn is_runnable(&self, page: SystemPage) -> bool {
        self.rmp.entry(page).is_some_and(|entry| entry.vmsa)
            && self.peek::<u64>(page, offset_of!(Vmsa, efer)) & EFER_SVME != 0
    }

    /// The system page that an access by a guest VMPL reaches, if any.
    fn translate(&self, vmpl: Vmpl, address: Gpa, access: Permissions) -> Option<SystemPage> {
        let page = self.backing(address.frame())?;
        let cached = self.stale.get(&page).is_some_and(|masks| masks[vmpl.index()].contains(access))
            && self.rmp.entry(page).is_some_and(|entry| entry.frame == address.frame());
        (cached || self.rmp.check_private(page, address.frame(), vmpl, access).is_ok()).then_some(page)
    }

    /// A read within one page. `None` if it faults.
    pub fn read<T: FromBytes>(&self, vmpl: Vmpl, address: Gpa) -> Option<T> {
        Some(self.peek(self.translate(vmpl, address, Permissions::READ)?, address.page_offset()))
    }

    /// A write within one page. Returns whether it happened.
    pub fn write(&mut self, vmpl: Vmpl, address: Gpa, bytes: &[u8]) -> bool {
        let page = self.translate(vmpl, address, Permissions::WRITE);
        page.inspect(|&page| self.poke(page, address.page_offset(), bytes)).is_some()
    }

    /// A party's own RMPADJUST. Returns whether it succeeded.
    pub fn share(
        &mut self,
        party: Party,
        vmpl: Vmpl,
        page: u64,
        target: Vmpl,
        permissions: Permissions,
    ) -> bool {
        let frame = crate::frame(page);
        let Some(page) = self.backing(frame) else { return false };
        self.rmp.smash(page);
        let before = self.rmp.entry(page);
        let adjustment = Adjustment { target, permissions, vmsa: false };
        let shared = self.rmp.rmpadjust(page, frame, PageSize::Size4K, vmpl, adjustment) == Ok(Ok(()));
        if shared {
            self.cache(page, before);
            self.referee.consent(page, party);
        }
        shared
    }

    /// Keeps what `before` allowed and the RMP no longer does.
    fn cache(&mut self, page: SystemPage, before: Option<Entry>) {
        let masks =
            |entry: Option<Entry>| entry.filter(|entry| entry.validated).map(|entry| entry.permissions);
        let (Some(old), new) = (masks(before), masks(self.rmp.entry(page)).unwrap_or_default()) else {
            return;
        };
        for vmpl in (1..4).filter(|&vmpl| !new[vmpl].contains(old[vmpl])) {
            self.stale.entry(page).or_default()[vmpl] |= old[vmpl];
        }
    }

    /// The page under an access by VMPL0. The host has to settle every nested fault before it goes on.
    fn settle(&mut self, frame: Frame) -> SystemPage {
        let may_touch = self.backing(frame).is_some() && !self.referee.forbidden.contains(&frame);
        uphold!(Rule::CopiedOnce, may_touch, "the SVSM touched {frame}, which is not guest memory");
        self.check_returned(frame);
        let page = self.mapping[frame.number() as usize];
        if self.rmp.entry(page).is_none_or(|entry| entry.frame != frame) {
            self.assign(page, Some(frame));
        }
        page
    }

    /// The page that a load or store at VMPL0 reaches.
    pub(crate) fn access(
        &mut self,
        frame: Frame,
        access: Permissions,
    ) -> Result<SystemPage, svsm_ext::Fault> {
        if let Some(&page) = self.stale_translations.get(&frame) {
            return Ok(page);
        }
        let page = self.settle(frame);
        match self.rmp.check_private(page, frame, Vmpl::Vmpl0, access) {
            Ok(_) => Ok(page),
            Err(Fault::NotValidated) => Err(svsm_ext::Fault),
            Err(fault) => {
                panic!("{}: the SVSM's access to {frame} would never end: {fault:?}", Rule::StoppedVcpu)
            }
        }
    }

    pub(crate) fn zero(&mut self, frame: Frame) -> Result<(), svsm_ext::Fault> {
        let page = self.access(frame, Permissions::WRITE)?;
        self.memory[page.0] = self.zeros.clone();
        self.referee.consent.retain(|(opened, _)| *opened != page);
        self.referee.unscrubbed[page.0] = false;
        Ok(())
    }

    /// Runs PVALIDATE or RMPADJUST at VMPL0, and has the referee look at every page that it changed.
    pub(crate) fn instruction<T>(
        &mut self,
        frame: Frame,
        size: PageSize,
        acting_for: Party,
        run: impl FnOnce(&mut Rmp, SystemPage) -> Result<rmp::Completion<T>, Fault>,
    ) -> Result<T, RmpError> {
        let first = self.settle(frame);
        if size == PageSize::Size4K {
            self.rmp.smash(first);
        }
        let before = self.rmp.entry(first).unwrap();
        let result = match run(&mut self.rmp, first) {
            Ok(Ok(result)) => result,
            Ok(Err(status)) if !before.busy => return Err(RmpError::Status(status)),
            Err(Fault::NotValidated) => return Err(RmpError::Fault),
            _ => panic!("{}: the SVSM changed {frame} while a CPU runs it", Rule::StoppedVcpu),
        };
        let after = self.rmp.entry(first).unwrap();
        for (page, frame) in (first.0..).map(SystemPage).zip(frame.span(size.pages())) {
            self.cache(page, Some(before));
            match (before.validated, after.validated) {
                (true, false) => drop(self.stale_translations.insert(frame, page)),
                (false, true) => {
                    self.note_validated(frame, page);
                    self.referee.unscrubbed[page.0] = true;
                }
                _ => {}
            }
        }
        if after.vmsa && !before.vmsa {
            self.note_vmsa(first, acting_for);
        }
        self.check_pages(first.0..first.0 + size.pages() as usize);
        Ok(result)
    }

    pub(crate) fn flush(&mut self) {
        self.stale.clear();
        self.stale_translations.clear();
    }
}

fn decode<T: FromBytes>(buffer: &[u8]) -> T {
    T::read_from_prefix(buffer).unwrap().0
}
