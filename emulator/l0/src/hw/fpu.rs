//! The x87 and SSE registers, between the CPU and a VMSA. They stay in the CPU while L0 runs, which uses none.

use core::arch::asm;
use snp_abi::vmsa::Vmsa;
use zerocopy::FromZeros;

const MXCSR_MASK: u32 = 0xffff;

/// What FXSAVE writes in 64-bit mode.
#[derive(FromZeros)]
#[repr(C, align(16))]
struct Image {
    control: u16,
    status: u16,
    /// A bit for each x87 register that is in use.
    tags: u16,
    last_instruction: [u16; 9],
    mxcsr: u32,
    mxcsr_mask: u32,
    stack: [[u8; 16]; 8],
    xmm: [u8; 256],
    reserved: [u8; 96],
}

const _: () = assert!(size_of::<Image>() == 512);

pub fn load(state: &Vmsa) {
    let mut image = Image {
        control: state.x87_fcw,
        status: state.x87_fsw,
        // A new vCPU has the full tag word of a reset, which says only that every register is zero.
        tags: if state.x87_ftw > 0xff { 0 } else { state.x87_ftw },
        mxcsr: state.mxcsr & MXCSR_MASK,
        xmm: state.fpreg_xmm,
        ..Image::new_zeroed()
    };
    for (wide, packed) in image.stack.iter_mut().zip(state.fpreg_x87.chunks(10)) {
        wide[..10].copy_from_slice(packed);
    }
    // SAFETY: the instruction only reads the image, which is aligned and has no reserved bit set.
    unsafe { asm!("fxrstor64 [{}]", in(reg) &image, options(nostack)) };
}

pub fn save(state: &mut Vmsa) {
    let mut image = Image::new_zeroed();
    // SAFETY: the instruction writes only the image, which is aligned.
    unsafe { asm!("fxsave64 [{}]", in(reg) &mut image, options(nostack)) };
    state.x87_fcw = image.control;
    state.x87_fsw = image.status;
    state.x87_ftw = image.tags;
    state.mxcsr = image.mxcsr;
    state.fpreg_xmm = image.xmm;
    for (wide, packed) in image.stack.iter().zip(state.fpreg_x87.chunks_mut(10)) {
        packed.copy_from_slice(&wide[..10]);
    }
}
