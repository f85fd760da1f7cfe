//! Tells two states of the hardware apart, for the state check.

use super::referee::Referee;
use super::{Hardware, Party};
use foldhash::quality::FixedState;
use snp_abi::Page;
use snp_abi::vmsa::Vmsa;
use std::hash::{BuildHasher, Hash, Hasher};
use std::mem::offset_of;
use std::sync::Arc;
use zerocopy::IntoBytes;

/// Knows the pages of one machine's first state, few of which ever change.
pub(crate) struct Fingerprinter {
    first: Vec<(Arc<Page>, u64)>,
    zeros: u64,
}

impl Fingerprinter {
    pub fn hash(value: impl Hash) -> u64 {
        FixedState::default().hash_one(value)
    }

    pub fn new(first: &Hardware) -> Self {
        let zeros = Self::hash(&first.zeros);
        Self { first: first.memory.iter().map(|page| (page.clone(), Self::hash(page))).collect(), zeros }
    }

    pub fn of(&self, hardware: &Hardware) -> u64 {
        // Naming each field makes a new one an error here.
        let Hardware {
            rmp,
            mapping,
            memory,
            stale,
            stale_translations,
            referee,
            outside,
            planes,
            next_answer,
            has_lied,
            transcript,
            zeros,
        } = hardware;
        let Referee {
            guests,
            contexts,
            bindings,
            owners,
            forbidden: _,
            vmsas,
            consent,
            unscrubbed,
            exits,
            last_validated: _,
        } = referee;
        let hasher = &mut FixedState::default().build_hasher();
        (rmp, mapping, stale, stale_translations, planes, next_answer, has_lied, transcript).hash(hasher);
        (contexts, bindings, owners, vmsas, consent, unscrubbed, exits).hash(hasher);
        for guest in guests {
            (guest.vmpl, guest.keyed, guest.debug, guest.finished, guest.ending, &guest.data, &guest.open)
                .hash(hasher);
        }
        outside.assigned.iter().for_each(|(page, entry)| (page, entry.as_bytes()).hash(hasher));
        outside.contexts.iter().for_each(|(page, guest)| (page, guest.as_bytes()).hash(hasher));
        outside.running.hash(hasher);
        for (page, (first, known)) in memory.iter().zip(&self.first) {
            hasher.write_u64(match page {
                _ if Arc::ptr_eq(page, first) => *known,
                _ if Arc::ptr_eq(page, zeros) => self.zeros,
                _ => Self::hash(page),
            });
        }
        hasher.finish()
    }

    /// Between calls, erases what the last one left in the pages below `first_free` and in registers. No later call reads that.
    pub fn tidy(&self, hardware: &mut Hardware, first_free: u64) {
        hardware.transcript = Some(0);
        hardware.next_answer = Default::default();
        for (page, (first, _)) in hardware.memory.iter_mut().zip(&self.first).take(first_free as usize) {
            page.clone_from(first);
        }
        for (page, party) in hardware.referee.vmsas.clone() {
            let is_vmsa = party != Party::Svsm && hardware.rmp.entry(page).is_some_and(|entry| entry.vmsa);
            if is_vmsa && !hardware.referee.exits.contains_key(&page) {
                let fields = [
                    offset_of!(Vmsa, rax),
                    offset_of!(Vmsa, rcx),
                    offset_of!(Vmsa, rdx),
                    offset_of!(Vmsa, r8),
                    offset_of!(Vmsa, guest_exit_code),
                ];
                fields.into_iter().for_each(|offset| hardware.poke(page, offset, &0u64));
            }
        }
    }
}

impl Hardware {
    pub(crate) fn transcribe(&mut self, learnt: impl Hash) {
        self.transcript = self.transcript.map(|so_far| Fingerprinter::hash((so_far, learnt)));
    }
}
