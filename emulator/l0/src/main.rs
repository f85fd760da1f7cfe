//! L0: a hypervisor for plain AMD-V that presents SEV-SNP to one unmodified guest. It is QEMU's firmware.
//!
//! The guest drives QEMU's devices itself, through the GHCB. docs/emulator.md describes the rest.

#![no_std]
#![no_main]

extern crate alloc;

#[macro_use]
mod log;

mod amd_sp;
mod clock;
mod cpuid;
mod hw;
mod launch;
mod memory;
mod peers;
mod vcpu;

use launch::Guest;
use snp_emulator_abi::CpuStatus;
use spin::Once;

static GUEST: Once<Guest> = Once::new();

/// Runs once on each CPU. The others are started only after the first has launched the guest.
fn main(index: usize, status: &'static mut CpuStatus) -> ! {
    let guest = GUEST.call_once(Guest::launch);
    if index == 0 {
        hw::cpu::start_others();
        while !hw::start::all_started() {
            core::hint::spin_loop();
        }
    }
    vcpu::Vcpu::new(index, guest, status).run()
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    end!("internal error in the emulator: {info}")
}
