//! The SVSM's kernel: it starts the CPUs at VMPL0 and gives `svsm-ext` its hardware. See docs/internals/kernel.md.

#![no_std]
#![no_main]

extern crate alloc;

mod boot;
mod clock;
mod console;
mod cpu;
mod disk;
#[allow(unsafe_code)]
mod hw;
mod platform;
mod programs;
mod requests;
mod smp;
mod timer;

use snp_abi::termination::Termination;

/// Entered from the stub, on its page tables and the boot stack.
extern "C" fn start(c_bit: u32) -> ! {
    boot::boot(c_bit)
}

/// Ends the VM, with a line in the log if this CPU can write one yet.
fn terminate(reason: Termination, detail: impl core::fmt::Display) -> ! {
    console::last_words(format_args!("{reason}: {detail}"));
    hw::msr::terminate(reason)
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    terminate(Termination::SVSM_PANIC, info)
}
