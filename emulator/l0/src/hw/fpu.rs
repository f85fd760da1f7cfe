//! The x87 and SSE registers, without FXSAVE and FXRSTOR.
//!
//! Whenever any of QEMU's CPUs loads an x87 status word, it also rewrites a word of the first CPU's flags, with no
//! lock. That word holds GIF and whether nested paging is on, so the first CPU can lose a VMRUN or an exit. A machine
//! with several CPUs therefore has no FXRSTOR, and the status word is loaded only if the x87 is in use.

use core::arch::asm;
use snp_abi::vmsa::Vmsa;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub const MXCSR_MASK: u32 = 0xffff;
const ALL_EMPTY: u32 = 0xffff;

/// What FXSAVE writes in 64-bit mode.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Fpu {
    control: u16,
    status: u16,
    /// A bit for each x87 register that is in use.
    tags: u16,
    last_instruction: [u16; 9],
    pub mxcsr: u32,
    mxcsr_mask: u32,
    stack: [[u8; 16]; 8],
    xmm: [u8; 256],
}

/// What FNSAVE writes. FNSTENV leaves out the stack.
#[derive(FromZeros)]
#[repr(C)]
struct X87 {
    control: u32,
    status: u32,
    /// Two bits for each register, both set if it is empty.
    tags: u32,
    last_instruction: [u32; 4],
    stack: [[u8; 10]; 8],
}

macro_rules! each_xmm {
    ($instruction:literal) => {
        concat!(".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15\n", $instruction, "\n.endr")
    };
}

impl Fpu {
    /// The guest's registers, which stay in the CPU while L0 runs. Empty x87 registers read as zero.
    pub fn read() -> Self {
        let (mut fpu, mut x87) = (Self::new_zeroed(), X87::new_zeroed());
        // SAFETY: the instructions write only the three fields, and leave the registers as they were.
        unsafe {
            asm!(each_xmm!("movdqu [{xmm} + 16 * \\n], xmm\\n"), "stmxcsr [{mxcsr}]", "fnstenv [{x87}]", "fldcw [{x87}]",
                xmm = in(reg) &mut fpu.xmm, mxcsr = in(reg) &mut fpu.mxcsr, x87 = in(reg) &mut x87, options(nostack));
        }
        if x87.tags & ALL_EMPTY != ALL_EMPTY {
            // SAFETY: as above.
            unsafe { asm!("fnsave [{0}]", "frstor [{0}]", in(reg) &mut x87, options(nostack)) };
            fpu.tags = (0..8).map(|index| u16::from(x87.tags >> (2 * index) & 3 != 3) << index).sum();
            fpu.set_stack(x87.stack.as_flattened());
        }
        (fpu.control, fpu.status, fpu.mxcsr_mask) = (x87.control as u16, x87.status as u16, MXCSR_MASK);
        fpu
    }

    pub fn write(&self) {
        let mxcsr = self.mxcsr & MXCSR_MASK;
        // SAFETY: L0 uses no floating-point register, and the instructions only read memory.
        unsafe {
            asm!(each_xmm!("movdqu xmm\\n, [{xmm} + 16 * \\n]"), "ldmxcsr [{mxcsr}]", "fninit", "fldcw [{control}]",
                xmm = in(reg) &self.xmm, mxcsr = in(reg) &mxcsr, control = in(reg) &self.control, options(nostack));
        }
        if self.status != 0 || self.tags as u8 != 0 {
            let tags =
                (0..8).map(|index| if self.tags >> index & 1 == 1 { 0 } else { 3 << (2 * index) }).sum();
            let mut x87 =
                X87 { control: self.control.into(), status: self.status.into(), tags, ..X87::new_zeroed() };
            self.pack_stack(x87.stack.as_flattened_mut());
            // SAFETY: as above.
            unsafe { asm!("frstor [{}]", in(reg) &x87, options(nostack)) };
        }
    }

    pub fn of(state: &Vmsa) -> Self {
        let mut fpu = Self { mxcsr: state.mxcsr, xmm: state.fpreg_xmm, ..Self::new_zeroed() };
        // A new vCPU has the full tag word of a reset, which says only that every register is zero.
        let tags = if state.x87_ftw > 0xff { 0 } else { state.x87_ftw };
        (fpu.control, fpu.status, fpu.tags) = (state.x87_fcw, state.x87_fsw, tags);
        fpu.set_stack(&state.fpreg_x87);
        fpu
    }

    pub fn store_in(&self, state: &mut Vmsa) {
        (state.x87_fcw, state.x87_fsw, state.x87_ftw) = (self.control, self.status, self.tags);
        (state.mxcsr, state.fpreg_xmm) = (self.mxcsr, self.xmm);
        self.pack_stack(&mut state.fpreg_x87);
    }

    fn set_stack(&mut self, packed: &[u8]) {
        self.stack
            .iter_mut()
            .zip(packed.chunks(10))
            .for_each(|(wide, packed)| wide[..10].copy_from_slice(packed));
    }

    fn pack_stack(&self, packed: &mut [u8]) {
        self.stack
            .iter()
            .zip(packed.chunks_mut(10))
            .for_each(|(wide, packed)| packed.copy_from_slice(&wide[..10]));
    }
}
