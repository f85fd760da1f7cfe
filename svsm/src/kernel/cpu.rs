//! One CPU at VMPL0: what it owns, how it is started, and its loop.

use crate::hw::ghcb::Ghcb;
use crate::hw::memory::{Memory, Stack};
use crate::hw::shared::Shared;
use crate::hw::switch::Doorbell;
use crate::hw::{entry, msr, traps};
use crate::platform::{Hardware, Machine};
use crate::terminate;
use crate::timer::Timer;
use alloc::boxed::Box;
use core::sync::atomic::{AtomicUsize, Ordering};
use snp_abi::ghcb::{ApRequest, HypervisorFeatures};
use snp_abi::rmp::Adjustment;
use snp_abi::termination::Termination;
use snp_abi::vmsa::SevFeatures;
use snp_abi::{Frame, PageSize, Permissions, Vmpl};
use spin::Once;
use svsm_ext::{Next, Svsm, Unavailable};
use zerocopy::IntoBytes;

const DOUBLE_FAULT_STACK_PAGES: u64 = 2;

const X2APIC_EOI: u32 = 0x80b;

static SVSM: Once<Svsm> = Once::new();

/// How many CPUs besides the boot CPU are ready to serve.
static STARTED: AtomicUsize = AtomicUsize::new(0);

/// The memory of one CPU, apart from its stack.
#[derive(Clone, Copy)]
pub struct CpuPages {
    pub ghcb: Shared,
    doorbell: Shared,
    double_fault_stack: Stack,
}

impl CpuPages {
    pub fn new(memory: &mut Memory) -> Self {
        Self {
            ghcb: memory.take_shared(1),
            doorbell: memory.take_shared(1),
            double_fault_stack: memory.take_stack(DOUBLE_FAULT_STACK_PAGES),
        }
    }
}

pub struct Cpu {
    pub apic_id: u32,
    pub ghcb: Ghcb,
    pub timer: Timer,
    doorbell: Doorbell,
}

impl Cpu {
    /// Sets up the CPU that this is called on.
    pub fn new(apic_id: u32, ghcb: Ghcb, pages: CpuPages, features: HypervisorFeatures) -> Self {
        traps::init_cpu(pages.double_fault_stack);
        if ghcb.set_doorbell(pages.doorbell).is_err() {
            terminate(Termination::SVSM_HOST_REFUSED, "the #HV doorbell page");
        }
        let timer = Timer::new(ghcb, features)
            .unwrap_or_else(|_| terminate(Termination::SVSM_HOST_REFUSED, "a timer for VMPL0"));
        Self { apic_id, ghcb, timer, doorbell: Doorbell::new(pages.doorbell) }
    }

    /// Runs another level until VMPL0 has control again. An event that is already waiting counts as that.
    pub fn run(&self, vmpl: Vmpl) -> Result<(), Unavailable> {
        self.doorbell.run_vmpl(vmpl)
    }

    /// Whether an interrupt waits to be acknowledged. The host or a guest can make this up.
    pub fn is_interrupted(&self) -> bool {
        self.doorbell.has_interrupt()
    }

    /// Discards what the host has signalled. An event's only purpose here is to give VMPL0 control.
    pub fn acknowledge_events(&self) {
        if self.doorbell.take_events() {
            // A host that refuses this only withholds its own later interrupts.
            let _ = self.ghcb.write_msr(X2APIC_EOI, 0);
        }
    }
}

/// Without it the host could inject any exception or interrupt into the SVSM.
pub fn require_restricted_injection() {
    if !msr::sev_features().contains(SevFeatures::RESTRICTED_INJECTION) {
        terminate(Termination::SVSM_NO_RESTRICTED_INJECTION, "it is off in this VMSA");
    }
}

/// A CPU that is yet to be started.
pub struct Secondary {
    machine: &'static Machine,
    apic_id: u32,
    pages: CpuPages,
    stack: Stack,
    vmsa: Frame,
}

pub fn prepare(memory: &mut Memory, machine: &'static Machine, apic_id: u32) -> &'static Secondary {
    let (pages, stack) = (CpuPages::new(memory), memory.take_stack(entry::STACK_PAGES));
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
        // The host may refuse to run L1 between L1's creating a vCPU and registering it.
        if next == Next::Idle || cpu.run(hardware.machine.l1_vmpl).is_err() {
            x86_64::instructions::hlt();
        }
    }
}
