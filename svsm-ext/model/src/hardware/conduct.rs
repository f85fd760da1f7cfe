//! What the referee lets the SVSM do while it serves a call. It knows the call from the exit whose RAX the SVSM reads.

use super::{Hardware, Party};
use crate::Registers;
use crate::rules::{Rule, uphold};
use rmp::SystemPage;
use snp_abi::nested::{NestedCall, PROTOCOL};
use snp_abi::svsm::{CORE_PROTOCOL, CoreCall};
use snp_abi::vmsa::Vmsa;
use snp_abi::{Frame, Gpa, Permissions};
use std::mem::offset_of;

/// A call that one CPU is serving.
#[derive(Clone, Copy)]
pub(crate) struct Serving {
    pub caller: Party,
    pub registers: Registers,
    vmsa: SystemPage,
    /// The size of its request, once that has been copied.
    copied: Option<usize>,
}

impl Serving {
    fn call(&self) -> (u32, u32) {
        ((self.registers.rax >> 32) as u32, self.registers.rax as u32)
    }

    fn request(&self) -> Option<Gpa> {
        match self.call() {
            (PROTOCOL, call) if call == NestedCall::COMMAND.0 => Some(Gpa(self.registers.rdx)),
            (CORE_PROTOCOL, call) if [CoreCall::PVALIDATE.0, CoreCall::DEPOSIT_MEM.0].contains(&call) => {
                Some(Gpa(self.registers.rcx))
            }
            _ => None,
        }
    }

    fn is_for_guests(&self) -> bool {
        match self.call() {
            (CORE_PROTOCOL, call) => {
                !matches!(CoreCall(call), CoreCall::DEPOSIT_MEM | CoreCall::WITHDRAW_MEM)
            }
            (PROTOCOL, call) => {
                matches!(
                    NestedCall(call),
                    NestedCall::QUERY | NestedCall::HOST_CALL | NestedCall::GUEST_MESSAGE
                )
            }
            _ => false,
        }
    }
}

fn is_rax(address: Gpa, length: usize) -> bool {
    (address.page_offset(), length) == (offset_of!(Vmsa, rax), 8)
}

impl Hardware {
    /// The guest that has this address, unless L1 has begun to end it.
    fn tenant(&self, frame: Frame) -> Option<Party> {
        let owner = self.referee.owners[frame.number() as usize];
        self.referee.guest(owner).filter(|guest| !guest.ending).map(|_| owner)
    }

    /// Only L1's nested calls are about another's pages.
    fn check_copy(&self, serving: Option<Serving>, frame: Frame) {
        if let Some(call) = serving.filter(|call| call.caller != Party::L1 || call.call().0 != PROTOCOL) {
            let holds = self.tenant(frame).is_none_or(|tenant| tenant == call.caller);
            uphold!(
                Rule::CopiedOnce,
                holds,
                "a call of {:?} reaches {frame}, which is another's",
                call.caller
            );
        }
    }

    /// Returns what the CPU serves after this read.
    pub(crate) fn note_read(
        &self,
        mut serving: Option<Serving>,
        page: SystemPage,
        address: Gpa,
        length: usize,
    ) -> Option<Serving> {
        if let Some(&registers) = self.referee.exits.get(&page).filter(|_| is_rax(address, length)) {
            return Some(Serving { caller: self.referee.vmsas[&page], registers, vmsa: page, copied: None });
        }
        self.check_copy(serving, address.frame());
        // A caller may name a page of the SVSM's own as its request, and the SVSM reads those as it likes.
        let is_open =
            || self.rmp.entry(page).is_some_and(|entry| entry.permissions[1..] != [Permissions::empty(); 3]);
        let is_request = |call: &&mut Serving| call.request() == Some(address) && is_open();
        if let Some(call) = serving.as_mut().filter(is_request) {
            uphold!(Rule::CopiedOnce, call.copied != Some(length), "the request at {address} is read twice");
            call.copied.get_or_insert(length);
        }
        serving
    }

    /// Returns the call that this write answers, if it does, and whether that has succeeded.
    pub(crate) fn note_write(
        &mut self,
        serving: Option<Serving>,
        page: SystemPage,
        address: Gpa,
        bytes: &[u8],
    ) -> Option<(Serving, bool)> {
        let frame = address.frame();
        uphold!(
            Rule::StoppedVcpu,
            !self.is_runnable(page),
            "the VMSA at {frame} is written while it can run"
        );
        self.check_copy(serving, frame);
        if !is_rax(address, bytes.len()) || self.rmp.entry(page).is_none_or(|entry| !entry.vmsa) {
            return None;
        }
        let has_exit = self.referee.exits.remove(&page).is_some();
        uphold!(Rule::StoppedVcpu, has_exit, "the vCPU at {frame} is answered without a new exit");
        let call = serving.filter(|call| call.vmsa == page)?;
        let has_succeeded = bytes == [0; 8];
        let holds = !has_succeeded || call.caller == Party::L1 || call.is_for_guests();
        uphold!(Rule::CallersOwn, holds, "{:?} has made L1's call {:x?}", call.caller, call.registers);
        Some((call, has_succeeded))
    }

    /// Before a PVALIDATE, an RMPADJUST or a zeroing.
    pub(crate) fn check_change(&self, serving: Option<Serving>, frame: Frame) {
        let Some(call) = serving.filter(|call| call.caller != Party::L1 || call.call().0 != PROTOCOL) else {
            return;
        };
        let holds = match call.caller {
            Party::L1 => self.backing(frame).is_none() || self.tenant(frame).is_none(),
            guest => self.referee.owners.get(frame.number() as usize) == Some(&guest),
        };
        uphold!(Rule::CallersOwn, holds, "a call of {:?} changes {frame}, which is another's", call.caller);
    }

    /// Before the SVSM asks the host to make an address shared, or private again.
    pub(super) fn check_crossing(&mut self, frame: Frame) {
        uphold!(
            Rule::OneBackingPage,
            self.valid_page(frame).is_none(),
            "{frame} leaves the VM while it is valid"
        );
        let page = self.mapping[frame.number() as usize];
        let is_here = self.rmp.entry(page).is_some_and(|entry| entry.frame == frame);
        let is_cached =
            (is_here && self.stale.contains_key(&page)) || self.stale_translations.contains_key(&frame);
        uphold!(Rule::Flush, !is_cached, "{frame} leaves the VM while it can be reached");
        self.check_returned(frame);
    }

    /// A page that a `keyed` guest still has is out of bounds. A host that has lied about that must now make it true.
    pub(super) fn check_returned(&mut self, frame: Frame) {
        let is_lent = self.outside.assigned.remove(&frame.number()).is_some();
        uphold!(Rule::LeavesZeroed, !is_lent || self.has_lied, "the SVSM touched {frame}, which is lent");
    }
}
