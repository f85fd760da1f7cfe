//! Ports, MSRs, and the NMIs by which CPUs wake each other.
//!
//! L0 runs with GIF clear, so an NMI waits until it ends a guest's run or [`sleep`].

use core::arch::{asm, global_asm};
use x86_64::instructions::port::Port;

pub const APIC_BASE: u64 = 0xfee0_0000;
pub const APIC_ICR: u64 = APIC_BASE + 0x300;
pub const DELIVER_NMI: u64 = 0x400;

global_asm!(
    r#"
    .global nmi_handler
nmi_handler:                        // An NMI just before the HLT must end the sleep too.
    cmpq $sleep_halt, (%rsp)
    jne 2f
    incq (%rsp)
    .global interrupt_handler
interrupt_handler:
2:  iretq

    .global sleep_until_nmi
sleep_until_nmi:
    stgi
sleep_halt:
    hlt
    clgi
    ret

    .global protection_fault_handler
protection_fault_handler:           // Skips a failed RDMSR or WRMSR, and clears R8 to say so.
    cmpq $try_rdmsr, 8(%rsp)
    je 2f
    cmpq $try_wrmsr, 8(%rsp)
    jne unexpected_exception
2:  addq $8, %rsp
    addq $2, (%rsp)
    xorl %r8d, %r8d
    iretq

    .global try_rdmsr, try_wrmsr
try_rdmsr:
    rdmsr
    ret
try_wrmsr:
    wrmsr
    ret
    "#,
    options(att_syntax),
);

/// Halts until an NMI comes, or takes the one that is pending.
pub fn sleep() {
    // SAFETY: only the NMI handler can run meanwhile, and it changes no register.
    unsafe { asm!("call sleep_until_nmi") };
}

/// Takes the highest interrupt that the APIC has to offer, and any NMI, and does nothing about either.
pub fn swallow_interrupt() {
    // SAFETY: only those two handlers can run meanwhile, and they change no register.
    unsafe { asm!("stgi", "sti", "nop", "cli", "clgi") };
}

/// Takes the NMI that ended a guest's run.
pub fn acknowledge_nmi() {
    // SAFETY: as for `sleep`.
    unsafe { asm!("stgi", "nop", "clgi") };
}

/// `size` is 1, 2 or 4.
pub fn read_port(port: u16, size: usize) -> u32 {
    // SAFETY: a port access touches no memory. A guest could aim DMA at L0, which is no security boundary.
    unsafe {
        match size {
            1 => Port::<u8>::new(port).read().into(),
            2 => Port::<u16>::new(port).read().into(),
            _ => Port::<u32>::new(port).read(),
        }
    }
}

pub fn write_port(port: u16, size: usize, value: u32) {
    // SAFETY: as for `read_port`.
    unsafe {
        match size {
            1 => Port::new(port).write(value as u8),
            2 => Port::new(port).write(value as u16),
            _ => Port::new(port).write(value),
        }
    }
}

/// An MSR that L0's own execution does not depend on.
#[derive(Clone, Copy)]
pub struct GuestMsr(u32);

impl GuestMsr {
    pub const APIC_BASE: Self = Self(hypervisor::apic::MSR_BASE);
    pub const PAT: Self = Self(0x277);
    pub const TSC_AUX: Self = Self(0xc000_0103);

    /// The TSC, the MTRRs, and the machine check registers.
    pub fn new(number: u32) -> Option<Self> {
        let is_mtrr = matches!(number, 0xfe | 0x200..=0x20f | 0x250 | 0x258 | 0x259 | 0x268..=0x26f | 0x2ff);
        (is_mtrr || matches!(number, 0x10 | 0x179..=0x17b | 0x400..=0x47f)).then_some(Self(number))
    }

    /// `None` if the CPU refuses.
    pub fn read(self) -> Option<u64> {
        let (low, high): (u32, u32);
        let mut done = 1u64;
        // SAFETY: the read has no effect, and the fault handler recovers from a refusal.
        unsafe {
            asm!("call try_rdmsr", in("ecx") self.0, out("eax") low, out("edx") high, inout("r8") done)
        };
        (done != 0).then_some(u64::from(high) << 32 | u64::from(low))
    }

    pub fn write(self, value: u64) -> Option<()> {
        let [low, high] = [value, value >> 32].map(|half| half as u32);
        let mut done = 1u64;
        // SAFETY: L0 does not depend on this MSR, and the fault handler recovers from a refusal.
        unsafe { asm!("call try_wrmsr", in("ecx") self.0, in("eax") low, in("edx") high, inout("r8") done) };
        (done != 0).then_some(())
    }
}

pub fn tsc() -> u64 {
    // SAFETY: RDTSC has no effect.
    unsafe { core::arch::x86_64::_rdtsc() }
}

pub fn random<const N: usize>() -> [u8; N] {
    let generator = x86_64::instructions::random::RdRand::new().expect("QEMU's CPU has RDRAND");
    core::array::from_fn(|_| generator.get_u16().expect("QEMU's RDRAND never runs dry") as u8)
}
