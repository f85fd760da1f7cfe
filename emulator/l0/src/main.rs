//! L0: a hypervisor for plain AMD-V that presents SEV-SNP to one guest that knows nothing of it. It is QEMU's firmware.
//!
//! The guest drives QEMU's devices itself, through the GHCB. docs/internals/emulator.md describes the rest.

#![no_std]
#![no_main]

extern crate alloc;

#[macro_use]
mod hw;

mod amd_sp;
mod blank;
mod clock;
mod cpuid;
mod launch;
mod madt;
mod memory;
mod peers;
mod place;
mod plane_apic;
mod throttle;
mod vcpu;

use emulator::abi::CpuStatus;
use emulator::abi::ending::Cause;
use launch::Guest;
use spin::Once;

/// The guest, which the first caller launches.
fn launched() -> &'static Guest {
    static GUEST: Once<Guest> = Once::new();
    GUEST.call_once(Guest::launch)
}

/// Runs once on each CPU, when all have started.
fn main(guest: &'static Guest, index: usize, status: &'static mut CpuStatus) -> ! {
    if index == 0 {
        madt::renumber(&guest.memory.read());
    }
    clock::route_alarm(index);
    vcpu::Vcpu::new(index, guest, status).run()
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    hw::log::end(Cause::Emulator, None, format_args!("internal error in the emulator: {info}"))
}
