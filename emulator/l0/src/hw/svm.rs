//! AMD-V: the VMCB, and running a guest (APM chapter 15 and appendix B).

use super::cpu::GuestMsr;
use super::fpu;
use alloc::boxed::Box;
use core::arch::{asm, naked_asm};
use core::mem::offset_of;
use snp_abi::ghcb::ExitCode;
use snp_abi::vmsa::Vmsa;
use x86_64::instructions::interrupts;
use x86_64::registers::model_specific::Msr;
use zerocopy::{FromZeros, IntoBytes};

const MSR_HOST_SAVE_AREA: u32 = 0xc001_0117;

/// Exit codes that are not also GHCB events.
pub mod exit {
    use super::ExitCode;
    pub use snp_abi::nested_run::exit::{HLT, INTERRUPT, SHUTDOWN};

    pub const CR8_WRITE: ExitCode = ExitCode(0x18);
    pub const UNDEFINED_OPCODE: ExitCode = ExitCode(0x46);
    pub const NMI: ExitCode = ExitCode(0x61);
    pub const VIRTUAL_INTERRUPT: ExitCode = ExitCode(0x64);
    pub const INVLPGA: ExitCode = ExitCode(0x7a);
    pub const VMRUN: ExitCode = ExitCode(0x80);
    /// VMLOAD, VMSAVE, STGI, CLGI and SKINIT.
    pub const OTHER_SVM: [ExitCode; 5] =
        [ExitCode(0x82), ExitCode(0x83), ExitCode(0x84), ExitCode(0x85), ExitCode(0x86)];
}

#[derive(FromZeros)]
#[repr(C)]
pub struct Control {
    /// One bit for each exit code.
    intercepts: [u32; 5],
    reserved_14: [u32; 11],
    port_map: u64,
    msr_map: u64,
    tsc_offset: u64,
    asid: u64,
    pub interrupt_control: u64,
    /// Bit 0 is the interrupt shadow.
    pub interrupt_state: u64,
    pub exit_code: u64,
    pub exit_info1: u64,
    pub exit_info2: u64,
    /// The event whose delivery the exit cut short.
    pub exit_event: u64,
    nested_paging: u64,
    reserved_98: [u64; 2],
    pub event: u64,
    pub nested_root: u64,
    reserved_b8: [u64; 105],
}

const _: () = assert!(offset_of!(Control, nested_root) == 0xb0 && size_of::<Control>() == 0x400);

/// The host keeps physical interrupts away from the guest.
pub const INTERRUPT_MASKING: u64 = 1 << 24;

/// The vector in the upper half is pending for the guest.
pub const VIRTUAL_INTERRUPT: u64 = 1 << 8;

/// That vector has the highest priority, and the guest's TPR is ignored.
pub const UNCONDITIONAL: u64 = 0x1f << 16;

impl Control {
    pub fn intercept(&mut self, code: ExitCode, on: bool) {
        let word = &mut self.intercepts[code.0 as usize / 32];
        let bit = code.0 % 32;
        *word = *word & !(1 << bit) | u32::from(on) << bit;
    }
}

#[derive(FromZeros)]
#[repr(C, align(4096))]
struct Pages<const N: usize>([[u8; 4096]; N]);

/// A VMSA starts like a VMCB's save area, so one sits in that place and holds the other registers too.
#[derive(FromZeros)]
#[repr(C, align(4096))]
pub struct Vmcb {
    pub control: Control,
    pub state: Vmsa,
    host_save_area: Pages<1>,
    port_map: Pages<3>,
    msr_map: Pages<2>,
}

/// Repeats an instruction for each register that VMRUN does not switch, with its `.Lplace` in the VMCB.
macro_rules! each_register {
    ($instruction:literal) => {
        concat!(
            ".set .Lplace, {rcx}\n.irp name, rcx, rdx, rbx\n",
            $instruction,
            "\n.set .Lplace, .Lplace + 8\n.endr\n",
            ".set .Lplace, {rbp}\n.irp name, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15\n",
            $instruction,
            "\n.set .Lplace, .Lplace + 8\n.endr",
        )
    };
}

#[unsafe(naked)]
unsafe extern "sysv64" fn vmrun(vmcb: *mut Vmcb) {
    naked_asm!(
        ".irp name, rbx, rbp, r12, r13, r14, r15\npush \\name\n.endr",
        "mov rax, rdi",
        each_register!("mov \\name, [rax + .Lplace]"),
        "vmrun rax",
        each_register!("mov [rax + .Lplace], \\name"),
        ".irp name, r15, r14, r13, r12, rbp, rbx\npop \\name\n.endr",
        "ret",
        rcx = const offset_of!(Vmcb, state.rcx),
        rbp = const offset_of!(Vmcb, state.rbp),
    )
}

impl Vmcb {
    /// Call once on each CPU. Every port is intercepted, and every MSR but `free_msrs`.
    pub fn new(free_msrs: impl Iterator<Item = u32>) -> &'static mut Self {
        let vmcb = Box::leak(Box::new(Self::new_zeroed()));
        vmcb.port_map.0.as_mut_bytes().fill(0xff);
        let msr_map = vmcb.msr_map.0.as_mut_bytes();
        msr_map.fill(0xff);
        for msr in free_msrs {
            let index = (msr & 0x1fff) as usize + if msr >= 0xc000_0000 { 0x2000 } else { 0 };
            msr_map[index / 4] &= !(3 << (index % 4 * 2));
        }
        vmcb.control.port_map = &raw const vmcb.port_map as u64;
        vmcb.control.msr_map = &raw const vmcb.msr_map as u64;
        vmcb.control.asid = 1;
        vmcb.control.nested_paging = 1;
        // SAFETY: the page is never freed or otherwise used, and heap addresses are physical.
        unsafe { Msr::new(MSR_HOST_SAVE_AREA).write(&raw mut vmcb.host_save_area as u64) };
        vmcb
    }

    /// Runs the guest until its next exit. The CPU keeps the registers of [`Self::load_rest`] meanwhile.
    ///
    /// With `interruptible`, a physical interrupt that is kept from the guest can end the run.
    pub fn run(&mut self, interruptible: bool) {
        if interruptible {
            // With GIF clear, L0 itself takes no interrupt.
            interrupts::enable();
        }
        // SAFETY: heap addresses are physical, the nested tables let the guest write none of L0's memory, and
        // VMRUN restores all state that L0 uses.
        unsafe { vmrun(self) };
        interrupts::disable();
    }

    /// Brings FS, GS, TR, LDTR and the system call MSRs in `state` up to date.
    pub fn save_segments(&mut self) {
        // SAFETY: the instruction writes only this VMCB.
        unsafe { asm!("vmsave rax", in("rax") self, options(nostack)) };
    }

    /// Puts into the CPU what VMRUN does not switch.
    pub fn load_rest(&mut self) {
        fpu::load(&self.state);
        GuestMsr::PAT.write(self.state.g_pat);
        GuestMsr::TSC_AUX.write(self.state.tsc_aux.into());
        // SAFETY: L0 uses no segment base, task register or system call.
        unsafe { asm!("vmload rax", in("rax") self, options(nostack)) };
    }

    /// The inverse of [`Self::load_rest`].
    pub fn save_rest(&mut self) {
        self.save_segments();
        fpu::save(&mut self.state);
        self.state.g_pat = GuestMsr::PAT.read().unwrap_or_default();
        self.state.tsc_aux = GuestMsr::TSC_AUX.read().unwrap_or_default() as u32;
    }
}
