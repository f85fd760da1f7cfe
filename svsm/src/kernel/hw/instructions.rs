//! Single instructions that have no wrapper in the `x86_64` crate, or one that would run CPUID.

use core::arch::asm;

/// RAX of INVLPGB: match the ASID, global pages included. Hardware fills in the guest's own ASID.
const WHOLE_ASID: u64 = 1 << 2 | 1 << 3;

/// RDRAND can fail for a moment under load.
const RDRAND_ATTEMPTS: usize = 100;

/// Flushes this VM's translations on every CPU and at every VMPL, and waits until that is done.
pub fn flush_all_tlbs() {
    // SAFETY: dropping cached translations changes no memory.
    unsafe { asm!("invlpgb", "tlbsync", in("rax") WHOLE_ASID, in("ecx") 0, in("edx") 0, options(nostack)) }
}

/// The time stamp counter. The host sets its rate and offset, so it serves only to bound a wait for the host.
pub fn tsc() -> u64 {
    // SAFETY: RDTSC only writes its registers.
    unsafe { core::arch::x86_64::_rdtsc() }
}

/// Spins, since a halt would last for ever on a host that does not deliver VMPL0's timer.
pub fn wait(ticks: u64) {
    let begin = tsc();
    while tsc().wrapping_sub(begin) < ticks {
        core::hint::spin_loop();
    }
}

pub fn random() -> Option<u64> {
    (0..RDRAND_ATTEMPTS).find_map(|_| {
        let (value, ready): (u64, u8);
        // SAFETY: RDRAND only writes its register, and every CPU with SEV-SNP has it.
        unsafe { asm!("rdrand {}", "setc {}", out(reg) value, out(reg_byte) ready, options(nomem, nostack)) }
        // Some AMD CPUs have been seen to return only ones, or only zeros, and report success.
        (ready != 0 && value != 0 && value != u64::MAX).then_some(value)
    })
}
