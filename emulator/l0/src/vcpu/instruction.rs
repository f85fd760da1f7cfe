//! The instructions that QEMU does not know, and so reports as #UD.

use super::Vcpu;
use super::event::{GENERAL_PROTECTION, Trap, UNDEFINED_OPCODE};
use crate::peers;
use crate::place::Place;
use rmp::{Completion, Fault, Rmp};
use snp_abi::rmp::{Adjustment, RmpStatus};
use snp_abi::{PageSize, Permissions, Vmpl};
use x86_64::registers::rflags::RFlags;

/// A present page with a reserved bit set: how PVALIDATE and RMPADJUST refuse a shared address.
const SHARED_OPERAND: u32 = 9;

impl Vcpu {
    pub(super) fn is_64_bit(&self) -> bool {
        self.long_mode() && self.vmcb.state.cs.attributes & 0x200 != 0
    }

    /// The first `N` bytes of the current instruction.
    pub(super) fn fetch<const N: usize>(&self) -> Result<[u8; N], Trap> {
        let state = &self.vmcb.state;
        let base = if self.is_64_bit() { 0 } else { state.cs.base };
        self.read_virtual(base.wrapping_add(state.rip), Permissions::EXECUTE_USER)
    }

    pub(super) fn snp_instruction(&mut self) -> Result<(), Trap> {
        type Handler = fn(&mut Vcpu) -> Result<(), Trap>;
        let prefixed = matches!(self.fetch()?, [0xf2 | 0xf3]);
        // A real #UD may end just before a page that is not mapped.
        let (length, handler): (u64, Handler) = if prefixed {
            match self.fetch() {
                Ok([0xf2, 0x0f, 0x01, 0xff]) => (4, Self::pvalidate),
                Ok([0xf3, 0x0f, 0x01, 0xfe]) => (4, Self::rmpadjust),
                _ => return Err(UNDEFINED_OPCODE),
            }
        } else {
            match self.fetch() {
                Ok([0x0f, 0x01, 0xfe]) => (3, Self::invlpgb),
                Ok([0x0f, 0x01, 0xff]) => (3, Self::tlbsync),
                _ => return Err(UNDEFINED_OPCODE),
            }
        };
        if self.vmcb.state.cpl != 0 {
            return Err(GENERAL_PROTECTION);
        }
        handler(self)?;
        self.skip_instruction(length);
        Ok(())
    }

    /// Other CPUs may keep their translations until the TLBSYNC, so here they do.
    fn invlpgb(&mut self) -> Result<(), Trap> {
        self.flush_pending = true;
        self.amid_request = true;
        Ok(())
    }

    fn tlbsync(&mut self) -> Result<(), Trap> {
        peers::flush([core::mem::take(&mut self.flush_pending); 4]);
        Ok(())
    }

    /// Runs an instruction on the page that RAX and ECX name, and leaves its status in EAX.
    fn on_page<T>(
        &mut self,
        name: &'static str,
        run: impl Fn(&mut Rmp, Place, PageSize) -> Result<Completion<T>, Fault>,
    ) -> Result<Option<T>, Trap> {
        let state = &self.vmcb.state;
        let address = if self.is_64_bit() { state.rax } else { state.rax & 0xffff_ffff };
        let target = self.translate(address, Permissions::READ)?;
        if !target.private {
            return Err(Trap::PageFault { address, error: SHARED_OPERAND });
        }
        let frame = target.address.frame();
        let size = PageSize::from_bit(state.rcx);
        let completion = match state.rcx as u32 {
            0 | 1 => {
                let mut memory = self.guest.memory.write();
                let place = memory.locate(self.view(), frame, PageSize::Size4K).ok_or(Fault::NotAssigned);
                let result = place.and_then(|place| match memory.locate(self.view(), frame, size) {
                    Some(_) => memory.instruction(place, size, |rmp| run(rmp, place, size)),
                    None => Ok(Err(RmpStatus::FAIL_SIZEMISMATCH)),
                });
                drop(memory);
                result.map_err(|fault| self.rmp_fault(frame, Permissions::READ, name, fault))?
            }
            _ => Err(RmpStatus::FAIL_INPUT),
        };
        let status = completion.as_ref().map_or_else(|status| *status, |_| RmpStatus::SUCCESS);
        trace!(
            "vcpu {} {}: {name} {frame} {size:?} RDX {:#x}: {status}",
            self.index, self.vmpl, state.rdx as u32
        );
        self.vmcb.state.rax = status.0.into();
        self.set_flag(RFlags::ZERO_FLAG, completion.is_ok());
        Ok(completion.ok())
    }

    fn set_flag(&mut self, flag: RFlags, on: bool) {
        let flags = &mut self.vmcb.state.rflags;
        *flags = if on { *flags | flag.bits() } else { *flags & !flag.bits() };
    }

    fn pvalidate(&mut self) -> Result<(), Trap> {
        if self.vmpl != Vmpl::Vmpl0 {
            return Err(GENERAL_PROTECTION);
        }
        let validate = self.vmcb.state.rdx & 1 == 1;
        let changed =
            self.on_page("PVALIDATE", |rmp, at, size| rmp.pvalidate(at.page, at.bound, size, validate))?;
        self.set_flag(RFlags::CARRY_FLAG, changed == Some(false));
        Ok(())
    }

    fn rmpadjust(&mut self) -> Result<(), Trap> {
        let caller = self.vmpl;
        let adjustment = Adjustment::decode(self.vmcb.state.rdx);
        self.on_page("RMPADJUST", |rmp, at, size| match adjustment {
            Some(adjustment) => rmp.rmpadjust(at.page, at.bound, size, caller, adjustment),
            None => Ok(Err(RmpStatus::FAIL_INPUT)),
        })?;
        Ok(())
    }
}
