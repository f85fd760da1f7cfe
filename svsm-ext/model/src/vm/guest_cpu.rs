//! What a nested guest can do when it runs.

use crate::call::page_list;
use crate::rules::{Rule, uphold};
use crate::{Party, Registers, Vm, address, data_word, frame};
use rmp::SystemPage;
use snp_abi::svsm::{CoreCall, PvalidateEntry};
use snp_abi::{Gpa, PageSize, Permissions, Vmpl};
use std::ops::Range;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A nested guest's vCPU, while the host runs it.
#[derive(Clone, Copy)]
pub struct GuestCpu<'a> {
    pub(crate) vm: &'a Vm,
    pub(crate) vmsa: SystemPage,
    /// As its VMSA says.
    pub vmpl: Vmpl,
    /// Whose it is, by the referee's account.
    pub party: Party,
}

impl GuestCpu<'_> {
    /// Within one page. `None` if it faults.
    pub fn read<T: FromBytes>(self, address: Gpa) -> Option<T> {
        self.vm.hardware().read(self.vmpl, address)
    }

    /// Within one page. Returns whether it happened.
    pub fn write<T: IntoBytes + Immutable + ?Sized>(self, address: Gpa, value: &T) -> bool {
        self.vm.hardware().write(self.vmpl, address, value.as_bytes())
    }

    /// The guest's own RMPADJUST.
    pub fn share(self, page: u64, target: Vmpl, permissions: Permissions) -> bool {
        self.vm.hardware().share(self.party, self.vmpl, page, target, permissions)
    }

    /// If the page is in its window: expects what it last wrote, or a fault. Then writes it again.
    pub fn work_on(self, page: u64) {
        self.rewrite(page, |word| word.wrapping_add(1));
    }

    /// The same, with the word that `next` makes of the old one.
    pub(crate) fn rewrite(self, page: u64, next: fn(u64) -> u64) {
        let mut hardware = self.vm.hardware();
        let Party::Guest(number) = self.party else { return };
        let is_vmsa = hardware.entry(page).is_some_and(|entry| entry.vmsa);
        if is_vmsa || hardware.referee.owners.get(page as usize) != Some(&self.party) {
            return;
        }
        let Some(word) = hardware.read::<u64>(self.vmpl, data_word(page)) else { return };
        let is_written =
            hardware.write(self.vmpl, data_word(page), [next(word), self.party.secret()].as_bytes());
        let account = &mut hardware.referee.guests[number];
        let expected = account.data.insert(page, if is_written { next(word) } else { word });
        let holds = expected.is_none_or(|expected| expected == word) || account.open.contains(&page);
        uphold!(Rule::LeavesZeroed, holds, "{:?} found page {page:#x} changed", self.party);
        uphold!(Rule::Launch, is_written || account.debug, "{:?} cannot write page {page:#x}", self.party);
    }

    /// Stops expecting anything of pages that the guest itself is about to change.
    pub(crate) fn forget(self, pages: Range<u64>) {
        if let Party::Guest(number) = self.party {
            self.vm.hardware().referee.guests[number].data.retain(|page, _| !pages.contains(page));
        }
    }

    /// Ends this run with a call.
    pub fn call(self, calling_area: u64, registers: Registers) {
        if self.write(address(calling_area), &1u8) {
            let mut hardware = self.vm.hardware();
            if hardware.is_runnable(self.vmsa) {
                hardware.exit_with(self.vmsa, registers);
            }
        }
    }

    /// The registers after a call, unless it is still pending.
    pub fn result(self, calling_area: u64) -> Option<Registers> {
        (self.read::<u8>(address(calling_area))? == 0).then(|| self.vm.hardware().registers(self.vmsa))
    }

    /// Ends this run with a PVALIDATE call, whose list follows the calling area's header.
    pub fn pvalidate(self, calling_area: u64, page: u64, size: PageSize, validate: bool) {
        let list = Gpa(address(calling_area).0 + 8);
        self.forget(page..page + size.pages());
        self.write(list, page_list(&[PvalidateEntry::new(frame(page), size, validate)]).as_slice());
        self.call(calling_area, Registers::core(CoreCall::PVALIDATE, [list.0, 0, 0]));
    }
}
