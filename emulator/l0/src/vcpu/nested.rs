//! Nested run: L1 lends its CPU to a guest of its own, and gets that guest's exits. See
//! docs/reference/host-contract.md.
//!
//! L1's plane stays the current one meanwhile, with its VMSA saved at the VMGEXIT.

use super::Vcpu;
use super::event::{GENERAL_PROTECTION, Trap};
use crate::hw::launcher::boot_info;
use crate::hw::svm::exit::{CR8_WRITE, INTERRUPT, VIRTUAL_INTERRUPT as UNASKED_INTERRUPT};
use crate::hw::svm::{INTERRUPT_MASKING, UNCONDITIONAL, VIRTUAL_INTERRUPT};
use crate::memory::{Asid, Binding, Reach, SpaceId};
use crate::place::Place;
use core::fmt;
use core::mem::offset_of;
use emulator::abi::PHYSICAL_BITS;
use emulator::abi::ending::Cause;
use hypervisor::event::{HV, VALID};
use hypervisor::ghcb::{Server, SharedMemory};
use snp_abi::firmware::GuestState;
use snp_abi::ghcb::ExitCode;
use snp_abi::nested_run::{self, MAX_RANGES, Range, RunBlock, RunStatus, exit};
use snp_abi::vmsa::EXIT_VMGEXIT;
use snp_abi::{Frame, Gpa};
use x86_64::registers::rflags::RFlags;
use zerocopy::IntoBytes;

/// The guest that this CPU is running for L1.
#[derive(Clone, Copy)]
pub struct Nested {
    block: Gpa,
    pub space: SpaceId,
}

pub fn is_offered() -> bool {
    boot_info().nested != 0
}

impl Vcpu {
    pub(super) fn start_nested(&mut self, address: Gpa) -> RunStatus {
        if !self.is_device_plane() {
            return RunStatus::WRONG_CALLER;
        }
        let Some(asid) = self.read_block(address).and_then(|()| self.checked_asid()) else {
            return RunStatus::BAD_BLOCK;
        };
        let Some(ranges) = self.checked_ranges() else { return RunStatus::BAD_RANGES };

        let caller = (asid == Asid::OUTER).then_some(self.vmpl);
        self.unload(EXIT_VMGEXIT);
        if self.nested_vmsa(asid).is_none_or(|vmsa| self.load(vmsa, caller).is_err()) || !self.may_inject() {
            self.unload(exit::INVALID.0);
            self.write_block(address, exit::INVALID, [0; 2]);
            return RunStatus::RAN;
        }
        let mut memory = self.guest.memory.write();
        let space = memory.spaces.open(&Reach { asid, vmpl: self.vmpl, ranges });
        self.nested = Some(Nested { block: address, space });
        self.roots = memory.spaces.tables(space).roots();

        let control = &mut self.vmcb.control;
        let vector = u64::from(self.block.interrupt as u8);
        // L1's APIC model has already applied the guest's TPR.
        let pending = if vector == 0 { 0 } else { vector << 32 | UNCONDITIONAL | VIRTUAL_INTERRUPT };
        control.interrupt_control = INTERRUPT_MASKING | pending;
        control.event = self.block.event;
        control.intercept(INTERRUPT, true);
        control.intercept(CR8_WRITE, vector != 0);
        control.intercept(UNASKED_INTERRUPT, vector == 0);
        RunStatus::RAN
    }

    /// Leaves out the reserved end of the page, since this is on the path of every nested exit.
    fn read_block(&mut self, address: Gpa) -> Option<()> {
        let mut bytes = [0; offset_of!(RunBlock, reserved_348)];
        self.read_shared_bytes(address, &mut bytes)?;
        self.block.as_mut_bytes()[..bytes.len()].copy_from_slice(&bytes);
        Some(())
    }

    fn checked_asid(&self) -> Option<Asid> {
        match (self.block.version, self.block.asid) {
            (nested_run::VERSION, 0) => Some(Asid::OUTER),
            (nested_run::VERSION, asid) => {
                let (asid, state) = self.guest.amd_sp.lock().translate(asid)?;
                (state == GuestState::RUNNING).then_some(asid)
            }
            _ => None,
        }
    }

    /// VMRUN finds a VMSA by its system address, so any address in its guest will do.
    fn nested_vmsa(&self, asid: Asid) -> Option<Place> {
        let memory = self.guest.memory.read();
        let place = memory.place(Frame::starting_at(self.block.vmsa)?)?;
        let bound = Binding { asid, immutable: false, ..memory.binding(place.page)? }.encode()?;
        Some(Place { bound, ..place })
    }

    /// Restricted Injection lets only #HV through.
    fn may_inject(&self) -> bool {
        let RunBlock { interrupt, event, .. } = self.block;
        !self.is_restricted() || (interrupt == 0 && (event & VALID == 0 || event == HV))
    }

    fn checked_ranges(&self) -> Option<[Range; MAX_RANGES]> {
        let memory = self.guest.memory.read();
        let mut ranges = [Range::default(); MAX_RANGES];
        let mut floor = 0;
        for (checked, range) in
            ranges.iter_mut().zip(self.block.ranges.get(..self.block.range_count as usize)?)
        {
            let first = Frame::starting_at(range.guest).filter(|first| first.number() >= floor)?;
            let end = first.checked_add(range.pages).filter(|end| end.start().0 <= 1 << PHYSICAL_BITS)?;
            let outer =
                Frame::starting_at(range.l1).filter(|_| self.block.asid != 0 || range.l1 == range.guest)?;
            memory.backing(outer).and(memory.backing(outer.checked_add(range.pages.checked_sub(1)?)?))?;
            *checked = *range;
            floor = end.number();
        }
        Some(ranges)
    }

    /// QEMU aborts if CR8 is written while a virtual interrupt is pending, as OVMF's #VC handler does. Neither
    /// a nested run nor an interrupt window heeds CR8, so the write is left out.
    pub(super) fn skip_cr8_write(&mut self) -> Result<(), Trap> {
        let length = match self.fetch()? {
            [_, 0x0f, 0x22, _] => 4,
            [_, _, 0x0f, 0x22] => 5,
            _ => return Err(GENERAL_PROTECTION),
        };
        self.skip_instruction(length);
        Ok(())
    }

    /// Returns to L1.
    pub(super) fn leave_nested(&mut self, code: ExitCode, info: [u64; 2]) {
        let Some(nested) = self.nested.take() else { return };
        let control = &mut self.vmcb.control;
        control.intercept(INTERRUPT, false);
        control.intercept(CR8_WRITE, false);
        control.intercept(UNASKED_INTERRUPT, true);
        self.block.event = core::mem::take(&mut control.event);
        if control.interrupt_control & VIRTUAL_INTERRUPT == 0 {
            self.block.interrupt = 0;
        }
        self.block.interruptible = (self.vmcb.state.rflags & RFlags::INTERRUPT_FLAG.bits() != 0).into();
        self.unload(code.0);
        self.guest.memory.write().spaces.close(nested.space);
        self.write_block(nested.block, code, info);
    }

    fn write_block(&mut self, address: Gpa, code: ExitCode, info: [u64; 2]) {
        self.block.exit = code;
        [self.block.info1, self.block.info2] = info;
        trace!("vcpu {}: nested exit {code} {info:x?}, GHCB MSR {:#x}", self.index, self.block.ghcb_msr);
        // If L1 has made its block private meanwhile, it gets no answer.
        self.write_shared(address, &self.block.as_bytes()[..offset_of!(RunBlock, range_count)]);
    }

    /// What ends the VM if the outer guest does it, and is an exit to L1 if a nested guest does.
    pub(super) fn fatal(
        &self,
        code: ExitCode,
        info: [u64; 2],
        cause: Cause,
        reason: fmt::Arguments<'_>,
    ) -> Trap {
        if self.nested.is_none() {
            self.end(cause, reason);
        }
        trace!("vcpu {} {}: {reason}, at RIP {:#x}", self.index, self.vmpl, self.vmcb.state.rip);
        Trap::Exit { code, info }
    }
}
