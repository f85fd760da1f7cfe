//! How the other CPUs are started, and the loop in which each serves L1.

use crate::cpu::{Cpu, CpuPages, require_restricted_injection};
use crate::hw::entry;
use crate::hw::ghcb::Ghcb;
use crate::hw::memory::{Memory, Stack};
use crate::platform::{Hardware, Machine};
use crate::terminate;
use alloc::boxed::Box;
use core::sync::atomic::{AtomicUsize, Ordering};
use snp_abi::ghcb::ApRequest;
use snp_abi::rmp::Adjustment;
use snp_abi::termination::Termination;
use snp_abi::{Frame, PageSize, Permissions, Vmpl};
use spin::Once;
use svsm_ext::{Next, Svsm};
use zerocopy::IntoBytes;

static SVSM: Once<Svsm> = Once::new();

/// How many CPUs besides the boot CPU are ready to serve.
static STARTED: AtomicUsize = AtomicUsize::new(0);

/// A CPU that is yet to be started.
pub struct Secondary {
    machine: &'static Machine,
    apic_id: u32,
    pages: CpuPages,
    stack: Stack,
    vmsa: Frame,
}

pub fn prepare(memory: &mut Memory, machine: &'static Machine, apic_id: u32) -> &'static Secondary {
    let pages = CpuPages::new(memory);
    let stack = memory.take_stack(entry::STACK_PAGES);
    Box::leak(Box::new(Secondary { machine, apic_id, pages, stack, vmsa: memory.take_vmsa() }))
}

/// Shares `svsm` with the other CPUs, and returns once all of them can serve L1.
pub fn start_others(boot: &Hardware, svsm: Svsm, others: &[&'static Secondary]) -> &'static Svsm {
    let svsm = SVSM.call_once(|| svsm);
    let guest = boot.machine.guest;
    for cpu in others {
        let vmsa = entry::secondary_vmsa(secondary_main, *cpu, cpu.stack);
        let as_vmsa = Adjustment { target: Vmpl::Vmpl1, permissions: Permissions::empty(), vmsa: true };
        if guest.write(cpu.vmsa.start(), vmsa.as_bytes()).is_err()
            || guest.rmpadjust(cpu.vmsa, PageSize::Size4K, as_vmsa).is_err()
        {
            terminate(Termination::SVSM_BAD_PAGE, cpu.vmsa);
        }
        let target = ApRequest::CREATE.exit_info(cpu.apic_id, Vmpl::Vmpl0);
        if boot.cpu.ghcb.create_ap(target, cpu.vmsa, vmsa.sev_features).is_err() {
            terminate(Termination::SVSM_HOST_REFUSED, format_args!("AP Creation for CPU {}", cpu.apic_id));
        }
    }
    while STARTED.load(Ordering::Acquire) < others.len() {
        core::hint::spin_loop();
    }
    svsm
}

extern "C" fn secondary_main(this: &'static Secondary) -> ! {
    let ghcb = Ghcb::register(this.pages.ghcb);
    require_restricted_injection();
    let cpu = Cpu::new(this.apic_id, ghcb, this.pages, this.machine.features);
    STARTED.fetch_add(1, Ordering::Release);
    serve(&Hardware { machine: this.machine, cpu }, SVSM.wait())
}

pub fn serve(hardware: &Hardware, svsm: &Svsm) -> ! {
    let cpu = &hardware.cpu;
    loop {
        let next = svsm.serve(hardware);
        cpu.acknowledge_events();
        if next == Next::Idle || cpu.run(hardware.machine.l1_vmpl).is_err() {
            x86_64::instructions::hlt();
        }
    }
}
