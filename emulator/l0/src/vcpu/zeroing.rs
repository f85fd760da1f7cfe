//! A guest's first write to a block whose garbage was [put off](crate::blank).

use super::Vcpu;
use crate::blank;
use crate::hw::physical;
use crate::place::address_of;
use snp_abi::{Gpa, HUGE_PAGE_SIZE, PageSize, Permissions};
use x86_64::registers::rflags::RFlags;

const REP_STOSQ: [u8; 3] = [0xf3, 0x48, 0xab];
const WORDS: u64 = HUGE_PAGE_SIZE as u64 / 8;

impl Vcpu {
    /// For a private write to `target` that has faulted. If it is the start of zeroing all of such a block, the RMP
    /// allows that, and the block holds zeros, this steps the instruction past it and returns true.
    pub(super) fn zero_blank_block(&mut self, target: Gpa) -> bool {
        let state = &self.vmcb.state;
        let is_zeroing = self.is_64_bit()
            && state.rax == 0
            && state.rcx >= WORDS
            && state.rflags & (RFlags::DIRECTION_FLAG | RFlags::TRAP_FLAG).bits() == 0
            && (state.rdi | target.0).is_multiple_of(HUGE_PAGE_SIZE as u64)
            && self.vmcb.control.event == 0
            && self.fetch().is_ok_and(|bytes| bytes == REP_STOSQ)
            && self.walk(state.rdi, Permissions::WRITE).is_ok_and(|(found, page_bytes)| {
                found.address == target && page_bytes >= HUGE_PAGE_SIZE as u64
            });
        if !is_zeroing {
            return false;
        }
        let mut memory = self.guest.memory.write();
        let Some(place) = memory.locate(self.view(), target.frame(), PageSize::Size2M) else { return false };
        let entry = memory.rmp().check_private(place.page, place.bound, self.vmpl, Permissions::WRITE);
        let block = address_of(place.page);
        // Devices and QEMU write memory unseen, so only a look shows what the block holds.
        let has_no_work = entry.is_ok_and(|entry| entry.size == PageSize::Size2M)
            && blank::is_owed(block)
            && physical::is_zero_block(block);
        if !has_no_work {
            return false;
        }
        blank::settle(block);
        memory.mirror_block(place.outer);
        let state = &mut self.vmcb.state;
        state.rcx -= WORDS;
        state.rdi = state.rdi.wrapping_add(HUGE_PAGE_SIZE as u64);
        true
    }
}
