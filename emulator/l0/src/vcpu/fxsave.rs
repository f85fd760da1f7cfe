//! FXSAVE and FXRSTOR, which a machine with several CPUs lacks for the reason in [`crate::hw::fpu`].

use super::Vcpu;
use super::event::{GENERAL_PROTECTION, Trap, UNDEFINED_OPCODE};
use crate::hw::fpu::{Fpu, MXCSR_MASK};
use snp_abi::Permissions;
use x86_64::registers::control::Cr0Flags;
use zerocopy::IntoBytes;

const NO_FPU: Trap = Trap::Exception { vector: 7, error: None };
const MAX_LENGTH: u64 = 15;
/// Outside 64-bit mode, the image ends after XMM7.
const LEGACY_BYTES: usize = 288;

/// The bytes of the current instruction, fetched as they are needed.
struct Code<'a> {
    vcpu: &'a Vcpu,
    length: u64,
}

impl Code<'_> {
    fn next<const N: usize>(&mut self) -> Result<[u8; N], Trap> {
        let bytes = self.vcpu.fetch_at(self.length)?;
        self.length += N as u64;
        if self.length > MAX_LENGTH { Err(GENERAL_PROTECTION) } else { Ok(bytes) }
    }

    /// The address that a ModRM byte and what follows it name, with 32-bit or 64-bit addressing.
    fn operand(&mut self, modrm: u8, rex: u8) -> Result<u64, Trap> {
        let s = &self.vcpu.vmcb.state;
        let registers = [
            s.rax, s.rcx, s.rdx, s.rbx, s.rsp, s.rbp, s.rsi, s.rdi, s.r8, s.r9, s.r10, s.r11, s.r12, s.r13,
            s.r14, s.r15,
        ];
        let (mode, mut base, mut address) = (modrm >> 6, modrm & 7, 0);
        let is_relative = (mode, base) == (0, 5) && self.vcpu.is_64_bit();
        if base == 4 {
            let [sib] = self.next()?;
            let index = usize::from(sib >> 3 & 7 | (rex & 2) << 2);
            (base, address) = (sib & 7, if index == 4 { 0 } else { registers[index] << (sib >> 6) });
        }
        let has_base = (mode, base) != (0, 5);
        let displacement = match mode {
            1 => i8::from_le_bytes(self.next()?).into(),
            0 if has_base => 0,
            _ => i32::from_le_bytes(self.next()?).into(),
        };
        let start = match (has_base, is_relative) {
            (true, _) => registers[usize::from(base | (rex & 1) << 3)],
            (false, true) => s.rip.wrapping_add(self.length),
            (false, false) => 0,
        };
        Ok(start.wrapping_add(address).wrapping_add_signed(displacement))
    }
}

impl Vcpu {
    /// Any other instruction is undefined, and so are these in 16-bit code. Only FS and GS have a base.
    pub(super) fn fxsave_or_fxrstor(&mut self) -> Result<(), Trap> {
        let (long, mut code) = (self.is_64_bit(), Code { vcpu: self, length: 0 });
        let (mut rex, mut segment, mut narrow) = (0, None, !long);
        loop {
            match code.next()? {
                [0x0f] => break,
                [prefix @ 0x40..=0x4f] if long => rex = prefix,
                [prefix @ (0x64 | 0x65)] => (segment, rex) = (Some(prefix), 0),
                [0x67] if long => (narrow, rex) = (true, 0),
                [0x26 | 0x2e | 0x36 | 0x3e] => rex = 0,
                _ => return Err(UNDEFINED_OPCODE),
            }
        }
        let [0xae] = code.next()? else { return Err(UNDEFINED_OPCODE) };
        let [modrm] = code.next()?;
        let is_16_bit = !long && self.vmcb.state.cs.attributes & 0x400 == 0;
        if modrm >> 6 == 3 || modrm >> 3 & 7 > 1 || is_16_bit {
            return Err(UNDEFINED_OPCODE);
        }
        let offset = code.operand(modrm, rex)?;
        let (length, mut address) = (code.length, if narrow { offset & 0xffff_ffff } else { offset });
        if let Some(prefix) = segment {
            self.vmcb.save_segments();
            let state = &self.vmcb.state;
            address = address.wrapping_add(if prefix == 0x64 { state.fs.base } else { state.gs.base });
        }
        self.transfer(address, modrm & 8 != 0)?;
        self.skip_instruction(length);
        Ok(())
    }

    fn transfer(&self, address: u64, restore: bool) -> Result<(), Trap> {
        if self.vmcb.state.cr0 & (Cr0Flags::EMULATE_COPROCESSOR | Cr0Flags::TASK_SWITCHED).bits() != 0 {
            return Err(NO_FPU);
        }
        if !address.is_multiple_of(16) || (address as i64) << 16 >> 16 != address as i64 {
            return Err(GENERAL_PROTECTION);
        }
        let mut fpu = Fpu::read();
        let length = if self.is_64_bit() { size_of::<Fpu>() } else { LEGACY_BYTES };
        let access = if restore { Permissions::READ } else { Permissions::WRITE };
        self.access_operand(address, &mut fpu.as_mut_bytes()[..length], access)?;
        if restore && fpu.mxcsr & !MXCSR_MASK != 0 {
            return Err(GENERAL_PROTECTION);
        }
        restore.then(|| fpu.write());
        Ok(())
    }
}
