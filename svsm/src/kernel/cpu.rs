//! One CPU at VMPL0, and what it owns.

use crate::hw::ghcb::Ghcb;
use crate::hw::memory::{Memory, Stack};
use crate::hw::msr;
use crate::hw::shared::Shared;
use crate::hw::switch::Doorbell;
use crate::hw::traps::{self, UserStack};
use crate::terminate;
use crate::timer::Timer;
use snp_abi::Vmpl;
use snp_abi::ghcb::HypervisorFeatures;
use snp_abi::termination::Termination;
use snp_abi::vmsa::SevFeatures;
use svsm_ext::Unavailable;

const DOUBLE_FAULT_STACK_PAGES: u64 = 2;

const X2APIC_EOI: u32 = 0x80b;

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
    pub user_stack: UserStack,
    doorbell: Doorbell,
}

impl Cpu {
    /// Sets up the CPU that this is called on.
    pub fn new(apic_id: u32, ghcb: Ghcb, pages: CpuPages, features: HypervisorFeatures) -> Self {
        let user_stack = traps::init_cpu(pages.double_fault_stack);
        if ghcb.set_doorbell(pages.doorbell).is_err() {
            terminate(Termination::SVSM_HOST_REFUSED, "the #HV doorbell page");
        }
        let timer = Timer::new(ghcb, features);
        Self { apic_id, ghcb, timer, user_stack, doorbell: Doorbell::new(pages.doorbell) }
    }

    /// Runs another VMPL until VMPL0 has control again. An event that is already waiting counts as that.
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
