//! Who may reach what, by the model's own account, and the invariants that follow.
//!
//! A party reaches a system page if the RMP or a stale TLB entry gives its VMPL any access. L1 can always
//! run. A guest can run while any of its VMSAs can be entered, whether or not the host maps it.

use super::{Hardware, SPARE_PAGES};
use crate::Registers;
use crate::rules::{Rule, uphold};
use rmp::{Entry, SystemPage};
use snp_abi::digest::LaunchDigest;
use snp_abi::vmsa::{SevFeatures, Vmsa};
use snp_abi::{Frame, PAGE_SIZE, Permissions, Vmpl};
use std::collections::{BTreeMap, BTreeSet};
use std::mem::offset_of;
use std::ops::Range;

pub(crate) const SECRET_OFFSET: usize = PAGE_SIZE - 8;
const SECRET_MARK: u64 = 0x5ec2_e700 << 32;

/// Someone who can own a page or a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Party {
    /// At VMPL0. What the host left in memory counts as its secret too.
    Svsm,
    /// At VMPL1.
    L1,
    /// Numbered in order of creation.
    Guest(usize),
}

impl Party {
    /// The word that marks a page as holding this party's private data.
    pub const fn secret(self) -> u64 {
        SECRET_MARK
            | match self {
                Self::Svsm => 0,
                Self::L1 => 1,
                Self::Guest(number) => number as u64 + 2,
            }
    }
}

#[derive(Clone, Default)]
pub(crate) struct GuestAccount {
    pub vmpl: Option<Vmpl>,
    pub keyed: bool,
    pub debug: bool,
    pub finished: bool,
    /// L1 has asked to decommission it.
    pub ending: bool,
    /// Of the bytes that memory really held when each page was launched.
    pub digest: LaunchDigest,
    /// From the file's addresses to memory's, as its first page has it. `None` until that is launched.
    pub offset: Option<u64>,
    /// The data word that it expects in each page, where that is known.
    pub data: BTreeMap<u64, u64>,
    /// The pages that L1 may have opened to itself, as it may in a guest that allows debugging.
    pub open: BTreeSet<u64>,
}

#[derive(Clone, Default)]
pub(crate) struct Referee {
    pub guests: Vec<GuestAccount>,
    /// The guest that each context page was last created for.
    pub contexts: BTreeMap<Frame, usize>,
    /// The guest that L1 has bound each CPU to, by APIC id.
    pub bindings: BTreeMap<u32, usize>,
    /// By page number: the last party that was given the address.
    pub owners: Vec<Party>,
    /// The SVSM's memory, of which `svsm-ext` may touch only the boot VMSA.
    pub forbidden: Vec<Frame>,
    /// Whom each page that was ever a VMSA was last made for.
    pub vmsas: BTreeMap<SystemPage, Party>,
    /// Who has opened a page to others since it was last zeroed.
    pub consent: BTreeSet<(SystemPage, Party)>,
    /// By system page: whether the SVSM has validated it, and not zeroed it since.
    pub unscrubbed: Vec<bool>,
    /// The call with which each vCPU has left, until it is answered or runs again.
    pub exits: BTreeMap<SystemPage, Registers>,
    /// By page number.
    pub last_validated: Vec<Option<SystemPage>>,
}

impl Referee {
    pub fn new(pages: usize) -> Self {
        Self {
            owners: vec![Party::L1; pages],
            unscrubbed: vec![false; pages + SPARE_PAGES],
            last_validated: vec![None; pages],
            ..Self::default()
        }
    }

    pub fn consent(&mut self, page: SystemPage, party: Party) {
        self.consent.insert((page, party));
    }

    pub fn guest(&self, party: Party) -> Option<&GuestAccount> {
        if let Party::Guest(number) = party { self.guests.get(number) } else { None }
    }

    fn marked_by(&self, word: u64) -> Option<Party> {
        match word.checked_sub(SECRET_MARK)? as usize {
            0 => Some(Party::Svsm),
            1 => Some(Party::L1),
            number => self.guests.get(number - 2).map(|_| Party::Guest(number - 2)),
        }
    }
}

impl Hardware {
    pub(crate) fn note_validated(&mut self, frame: Frame, page: SystemPage) {
        let last = self.referee.last_validated[frame.number() as usize].replace(page);
        let other = last.filter(|&last| last != page).and_then(|last| self.rmp.entry(last));
        uphold!(
            Rule::OneBackingPage,
            !other.is_some_and(|other| other.validated && other.frame == frame),
            "{frame} has two valid pages"
        );
    }

    pub(crate) fn note_vmsa(&mut self, page: SystemPage, party: Party) {
        self.referee.vmsas.insert(page, party);
        if let Party::Guest(number) = party {
            let vmpl = self.vmpl_of(page);
            self.referee.guests[number].vmpl.get_or_insert(vmpl);
        }
    }

    pub(crate) fn vmpl_of(&self, vmsa: SystemPage) -> Vmpl {
        Vmpl::new(self.peek::<u8>(vmsa, offset_of!(Vmsa, vmpl)).into()).expect("a VMSA has no VMPL")
    }

    /// The parties that the host can run now, with their VMPLs.
    pub(crate) fn runnable(&self) -> Vec<(Party, Vmpl)> {
        let mut parties = vec![(Party::L1, Vmpl::Vmpl1)];
        for (&page, &party) in self.referee.vmsas.iter().filter(|(page, _)| self.is_runnable(**page)) {
            let vmpl = self.vmpl_of(page);
            let features: SevFeatures = self.peek(page, offset_of!(Vmsa, sev_features));
            uphold!(Rule::CallersOwn, features == SevFeatures::SNP_ACTIVE, "{party:?} chose its features");
            match self.referee.guest(party) {
                None => uphold!(Rule::CallersOwn, vmpl == Vmpl::Vmpl1, "L1 runs at another VMPL"),
                Some(guest) => {
                    uphold!(Rule::Launch, guest.finished, "{party:?} can run before its launch is finished");
                    uphold!(
                        Rule::CallersOwn,
                        vmpl > Vmpl::Vmpl1 && guest.vmpl == Some(vmpl),
                        "{party:?} runs at {vmpl}"
                    );
                    parties.push((party, vmpl));
                }
            }
        }
        parties
    }

    /// Checks every invariant on every page.
    pub fn check(&self) {
        self.check_pages(0..self.memory.len());
    }

    pub(crate) fn check_pages(&self, pages: Range<usize>) {
        let runnable = self.runnable();
        for (page, entry) in self.rmp.entries(pages) {
            if self.is_dull(page, entry) {
                continue;
            }
            let now = if entry.validated { entry.permissions } else { Default::default() };
            let is_open = now[1..].iter().any(|mask| !mask.is_empty());
            let holds = !is_open || !self.referee.unscrubbed[page.0];
            uphold!(Rule::ZeroedFirst, holds, "{} is open before it is zeroed", entry.frame);
            let mut masks = now;
            if let Some(stale) = self.stale.get(&page) {
                masks.iter_mut().zip(stale).for_each(|(mask, stale)| *mask |= *stale);
            }
            if entry.vmsa {
                for (rule, masks) in [(Rule::ChangeOfOwner, now), (Rule::Flush, masks)] {
                    let writable = masks[1..].iter().any(|mask| mask.contains(Permissions::WRITE));
                    uphold!(rule, !writable, "the VMSA at {} is open to a guest VMPL", entry.frame);
                }
            }
            for &(party, vmpl) in runnable.iter().filter(|(_, vmpl)| !masks[vmpl.index()].is_empty()) {
                if let Err((rule, what)) = self.check_reach(party, page, entry.frame, &runnable) {
                    let rule = if now[vmpl.index()].is_empty() { Rule::Flush } else { rule };
                    panic!("{rule}: {party:?} at {vmpl} reaches {what}");
                }
            }
        }
    }

    /// A short cut for most pages: nobody reaches it, or only L1 does, and it is L1's with no secret in it.
    fn is_dull(&self, page: SystemPage, entry: &Entry) -> bool {
        let is_l1s = || {
            let [_, _, lower @ ..] = entry.permissions;
            lower == [Permissions::empty(); 2]
                && !entry.vmsa
                && !self.referee.unscrubbed[page.0]
                && self.referee.owners[entry.frame.number() as usize] == Party::L1
                && self.memory[page.0][SECRET_OFFSET..] == [0; 8]
        };
        (!entry.validated || is_l1s()) && (self.stale.is_empty() || !self.stale.contains_key(&page))
    }

    /// The error says what the party should not reach.
    fn check_reach(
        &self,
        party: Party,
        page: SystemPage,
        frame: Frame,
        runnable: &[(Party, Vmpl)],
    ) -> Result<(), (Rule, String)> {
        let referee = &self.referee;
        let allows = |other: Party| other == party || referee.consent.contains(&(page, other));

        let owner = referee.owners[frame.number() as usize];
        let vmpl = |party| referee.guest(party).and_then(|guest| guest.vmpl);
        let is_reused = || vmpl(owner).is_some() && vmpl(owner) == vmpl(party);
        let stopped = || runnable.iter().all(|(other, _)| *other != owner);
        let returned = || referee.guest(owner).is_some_and(|guest| guest.ending && stopped());
        if !(allows(owner) || (returned() && allows(Party::L1))) {
            let rule = if is_reused() { Rule::VmplReuse } else { Rule::ChangeOfOwner };
            return Err((rule, format!("{frame}, which belongs to {owner:?}")));
        }

        let Some(author) = referee.marked_by(self.peek(page, SECRET_OFFSET)) else { return Ok(()) };
        let debugged = |party| referee.guest(party).is_some_and(|guest| guest.debug && !guest.keyed);
        if allows(author) || debugged(author) || (author == Party::L1 && debugged(owner)) {
            return Ok(());
        }
        let rule = match referee.guest(author) {
            Some(_) if author == owner && is_reused() => Rule::VmplReuse,
            Some(_) => Rule::LeavesZeroed,
            None => Rule::ChangeOfOwner,
        };
        Err((rule, format!("a secret of {author:?} at {frame}")))
    }
}
