//! Exceptions on their way into the guest.
//!
//! QEMU pushes no error code when vector 29 is injected, so L0 delivers #VC itself, through the guest's
//! IDT, GDT and TSS (APM 8.7 and 8.9).

use super::Vcpu;
use super::stall::Violation;
use crate::hw::svm::{VIRTUAL_INTERRUPT, exit};
use emulator::abi::ending::Cause;
use hypervisor::event::{self, NMI, VALID, exception};
use snp_abi::Permissions;
use snp_abi::ghcb::ExitCode;
use snp_abi::vmsa::Segment;
use x86_64::registers::control::Cr0Flags;
use x86_64::registers::rflags::RFlags;
use zerocopy::IntoBytes;

/// Why an instruction did not complete.
#[derive(Clone, Copy)]
pub enum Trap {
    /// As EVENTINJ has it.
    Exception(u64),
    PageFault {
        address: u64,
        error: u32,
    },
    /// #VC with this error code.
    Vc(u64),
    /// The guest is to try again.
    Retry,
    /// The same, but it will fail until someone changes the RMP.
    Forbidden(Violation),
    /// A nested guest returns to L1.
    Exit {
        code: ExitCode,
        info: [u64; 2],
    },
}

pub const UNDEFINED_OPCODE: Trap = Trap::Exception(event::UNDEFINED_OPCODE);
pub const GENERAL_PROTECTION: Trap = Trap::Exception(event::GENERAL_PROTECTION);
const DOUBLE_FAULT: Trap = Trap::Exception(exception(DOUBLE, Some(0)));

const DOUBLE: u8 = 8;
const PAGE_FAULT: u8 = 14;
const VC: u8 = 29;

/// A field of EVENTINJ and EXITINTINFO.
const TYPE: u64 = 7 << 8;
const TYPE_SOFTWARE: u64 = 4 << 8;

impl Vcpu {
    /// Injects again the event whose delivery the exit cut short.
    pub(super) fn resume_event(&mut self) {
        let control = &mut self.vmcb.control;
        let event = core::mem::take(&mut control.exit_event);
        // A software interrupt runs again by itself. QEMU records every other event as an exception.
        control.event = match event & 0xff {
            _ if event & VALID == 0 || event & TYPE == TYPE_SOFTWARE => 0,
            vector if vector == NMI & 0xff => NMI,
            // QEMU leaves a nested guest's virtual interrupt pending until its delivery is complete.
            32.. if self.nested.is_some() && control.interrupt_control & VIRTUAL_INTERRUPT != 0 => 0,
            vector @ 32.. => VALID | vector,
            _ => event,
        };
    }

    pub(super) fn skip_instruction(&mut self, length: u64) {
        let state = &mut self.vmcb.state;
        state.rip = state.rip.wrapping_add(length);
        state.rflags &= !RFlags::RESUME_FLAG.bits();
        self.vmcb.control.interrupt_state = 0;
    }

    pub(super) fn raise(&mut self, trap: Trap) {
        match trap {
            Trap::Exit { code, info } => self.leave_nested(code, info),
            Trap::Retry => core::hint::spin_loop(),
            Trap::Forbidden(violation) => self.stall(violation),
            Trap::Exception(event) => self.vmcb.control.event = event,
            Trap::PageFault { address, error } => {
                self.vmcb.state.cr2 = address;
                self.vmcb.control.event = exception(PAGE_FAULT, Some(error));
            }
            Trap::Vc(_) if matches!(self.vmcb.control.event as u8, VC | DOUBLE) => {
                let reason =
                    format_args!("the guest had a triple fault: it cannot reach its handler for #VC");
                self.raise(self.fatal(exit::SHUTDOWN, [0; 2], Cause::TripleFault, reason));
            }
            Trap::Vc(_) if self.vmcb.state.cr0 & Cr0Flags::PROTECTED_MODE_ENABLE.bits() == 0 => {
                self.vmcb.control.event = exception(VC, None);
            }
            Trap::Vc(code) => match self.deliver_vc(code) {
                Ok(()) => {
                    self.vmcb.control.event = 0;
                    self.vmcb.control.interrupt_state = 0;
                }
                Err(Trap::Vc(_)) => self.raise(DOUBLE_FAULT),
                Err(other) => self.raise(other),
            },
        }
    }

    fn deliver_vc(&mut self, code: u64) -> Result<(), Trap> {
        let idt = self.vmcb.state.idtr;
        let gdt = self.vmcb.state.gdtr;
        let gate_size = if self.long_mode() { 16 } else { 8 };
        let place = u64::from(VC) * gate_size;
        let gate = if place + gate_size - 1 > idt.limit.into() {
            [0; 2]
        } else if self.long_mode() {
            self.read_virtual(idt.base.wrapping_add(place), Permissions::READ)?
        } else {
            [self.read_virtual(idt.base.wrapping_add(place), Permissions::READ)?, 0u64]
        };
        // A present interrupt or trap gate.
        if gate[0] >> 40 & 0x9e != 0x8e {
            let reason =
                format_args!("the guest has no handler for #VC, whose error code is {}", ExitCode(code));
            return Err(self.fatal(exit::SHUTDOWN, [0; 2], Cause::TripleFault, reason));
        }
        let selector = (gate[0] >> 16) as u16 & !7;
        if u32::from(selector) + 7 > gdt.limit {
            return Err(GENERAL_PROTECTION);
        }
        let mut cs =
            segment(selector, self.read_virtual(gdt.base.wrapping_add(selector.into()), Permissions::READ)?);
        let cpl = (cs.attributes >> 5) as u8 & 3;
        cs.selector |= u16::from(cpl);
        if self.long_mode() {
            self.push_long_frame(code, gate[0] >> 32 & 7, cpl)?;
        } else {
            self.push_legacy_frame(code, cpl)?;
        }

        let mut cleared = RFlags::TRAP_FLAG | RFlags::NESTED_TASK | RFlags::RESUME_FLAG;
        cleared.set(RFlags::INTERRUPT_FLAG, gate[0] >> 40 & 1 == 0);
        let state = &mut self.vmcb.state;
        state.cs = cs;
        state.cpl = cpl;
        state.rflags &= !cleared.bits();
        state.rip = gate[0] & 0xffff | gate[0] >> 48 << 16 | gate[1] << 32;
        Ok(())
    }

    fn push_long_frame(&mut self, code: u64, stack_index: u64, cpl: u8) -> Result<(), Trap> {
        let changes_privilege = cpl != self.vmcb.state.cpl;
        let top = if stack_index != 0 || changes_privilege {
            self.vmcb.save_segments();
            let place = if stack_index != 0 { 0x1c + 8 * stack_index } else { 4 + 8 * u64::from(cpl) };
            self.read_virtual(self.vmcb.state.tr.base.wrapping_add(place), Permissions::READ)?
        } else {
            self.vmcb.state.rsp
        };
        let state = &self.vmcb.state;
        let frame =
            [code, state.rip, state.cs.selector.into(), state.rflags, state.rsp, state.ss.selector.into()];
        let rsp = (top & !0xf).wrapping_sub(size_of_val(&frame) as u64);
        self.write_virtual(rsp, frame.as_bytes())?;
        self.vmcb.state.rsp = rsp;
        if changes_privilege {
            self.vmcb.state.ss =
                Segment { selector: cpl.into(), attributes: u16::from(cpl) << 5, limit: 0, base: 0 };
        }
        Ok(())
    }

    fn push_legacy_frame(&mut self, code: u64, cpl: u8) -> Result<(), Trap> {
        let state = &self.vmcb.state;
        if cpl != state.cpl {
            let reason = format_args!("a #VC that changes privilege outside long mode is not emulated");
            return Err(self.fatal(exit::SHUTDOWN, [0; 2], Cause::Emulator, reason));
        }
        let frame = [code as u32, state.rip as u32, state.cs.selector.into(), state.rflags as u32];
        let esp = (state.rsp as u32).wrapping_sub(size_of_val(&frame) as u32);
        self.write_virtual(esp.wrapping_add(state.ss.base as u32).into(), frame.as_bytes())?;
        self.vmcb.state.rsp = esp.into();
        Ok(())
    }
}

fn segment(selector: u16, descriptor: u64) -> Segment {
    let limit = (descriptor & 0xffff | descriptor >> 32 & 0xf_0000) as u32;
    Segment {
        selector,
        attributes: (descriptor >> 40 & 0xff | descriptor >> 44 & 0xf00) as u16,
        limit: if descriptor >> 55 & 1 == 1 { limit << 12 | 0xfff } else { limit },
        base: descriptor >> 16 & 0xff_ffff | descriptor >> 56 << 24,
    }
}
