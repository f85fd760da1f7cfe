//! The host's moves, and what L1 does on another CPU without calling the SVSM.

use super::Explorer;
use crate::{Answer, Operation, Party, address, data_word, secret_word};
use snp_abi::vmsa::Vmsa;
use snp_abi::{Gpa, Permissions, Vmpl};
use std::mem::offset_of;

/// A move within a call.
pub(super) struct Ambush {
    /// How many platform operations pass first.
    delay: u64,
    /// The page to bring back. Otherwise the move is on the page that the SVSM is about to touch.
    replay: Option<u64>,
}

impl Explorer<'_, '_> {
    pub(super) fn host_move(&self, page: u64) {
        let other = self.page();
        let mut hardware = self.vm.hardware();
        match self.choices.below(8) {
            0 | 1 => hardware.hide(page),
            2 | 3 => hardware.replay(page),
            4 => hardware.alias(page, other),
            5 => hardware.corrupt(page),
            6 => hardware.smash(512),
            _ => hardware.run_everything(),
        }
    }

    pub(super) fn choose_answer(&self, operation: Operation) {
        if operation.is_request() && self.choices.one_in(self.calm / 2) {
            self.vm.hardware().next_answer = self.choices.pick(&Answer::DISHONEST);
            self.count(|tally| &mut tally.dishonest_answers);
        }
    }

    pub(super) fn meddle(&self, page: u64) {
        let mut hardware = self.vm.hardware();
        let mut write = |address, bytes: &[u8]| hardware.write(Vmpl::Vmpl1, address, bytes);
        match self.choices.below(4) {
            0 => write(data_word(page), &[self.choices.byte()]),
            1 => write(secret_word(page), &Party::L1.secret().to_le_bytes()),
            2 => write(Gpa(address(page).0 + offset_of!(Vmsa, vmpl) as u64), &[self.choices.below(4) as u8]),
            _ => {
                let target = self.choices.pick(&[Vmpl::Vmpl2, Vmpl::Vmpl3]);
                let permissions = Permissions(self.choices.pick(&[15, 7, 3, 1, 0]));
                hardware.share(Party::L1, Vmpl::Vmpl1, page, target, permissions)
            }
        };
    }

    pub(super) fn plan_ambushes(&self) {
        let mut ambushes = self.ambushes.borrow_mut();
        ambushes.retain(|ambush| ambush.replay.is_some());
        if self.choices.one_in(self.calm / 4) {
            ambushes.push(Ambush { delay: self.choices.below(48), replay: None });
        }
    }

    pub(super) fn spring_ambushes(&self, page: u64) {
        let due: Vec<_> = self.ambushes.borrow_mut().extract_if(.., |ambush| ambush.delay == 0).collect();
        self.ambushes.borrow_mut().iter_mut().for_each(|ambush| ambush.delay -= 1);
        for ambush in due {
            // Most operations are on L1's own few pages, and losing one of those ends the boot.
            let own = page < crate::Vm::FREE || page >= self.vm.svsm_page();
            let page = if own && !self.choices.one_in(32) { self.page() } else { page };
            match (ambush.replay, self.choices.below(4)) {
                (Some(page), _) => self.vm.hardware().replay(page),
                (None, 0) => self.host_move(page),
                (None, 1) => {
                    self.vm.hardware().hide(page);
                    self.ambushes
                        .borrow_mut()
                        .push(Ambush { delay: self.choices.below(4), replay: Some(page) });
                }
                (None, _) => {
                    self.meddle(page);
                    continue;
                }
            }
            self.count(|tally| &mut tally.host_moves_within_calls);
        }
    }
}
