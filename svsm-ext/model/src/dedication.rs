//! The calls with which L1 gives whole CPUs to a guest, and takes them back.

use crate::{Event, Guest, GuestCpu, L1, Refusal, Registers, address};
use snp_abi::nested::{NestedCall, STUB_APIC_ID};
use snp_abi::vmsa::Vmsa;
use std::cell::RefCell;

impl L1<'_> {
    /// Makes a stub in `page`, with the next page as its calling area.
    pub fn create_stub(self, page: u64) -> Result<(), Refusal> {
        self.create_vcpu(page, page + 1, STUB_APIC_ID, &Vmsa { vmpl: 1, ..Vmsa::at_reset() })
    }

    /// EJECT, with the stub whose VMSA is that page.
    pub fn eject(self, apic_id: u64, stub: u64, plane: u64) -> Result<(), Refusal> {
        self.call(Registers::nested(NestedCall::EJECT, [apic_id, address(stub).0, plane])).map(drop)
    }

    /// The host enters VMPL0 on this CPU. The guest that the SVSM runs there, if any, does `program` in its first
    /// turn and nothing in the others.
    pub fn run_bound<R>(self, program: impl Fn(GuestCpu<'_>) -> R) -> Option<R> {
        let result = RefCell::new(None);
        let hook = |event: Event<'_>| match event {
            Event::Run(cpu) => _ = result.borrow_mut().get_or_insert_with(|| program(cpu)),
            event => (self.hook)(event),
        };
        L1 { hook: &hook, ..self }.enter_svsm();
        result.into_inner()
    }
}

impl Guest {
    /// BIND_CPU, with the vCPU whose VMSA is the page `index` or with none.
    pub fn bind(&self, l1: L1<'_>, apic_id: u64, index: Option<u64>) -> Result<(), Refusal> {
        let vmsa = index.map_or(0, |index| address(self.page(index)).0);
        l1.call(Registers::nested(NestedCall::BIND_CPU, [address(self.context).0, vmsa, apic_id])).map(drop)
    }

    /// UNBIND_CPUS.
    pub fn unbind(&self, l1: L1<'_>) -> Result<(), Refusal> {
        l1.call(Registers::nested(NestedCall::UNBIND_CPUS, [address(self.context).0, 0, 0])).map(drop)
    }

    /// Acquires the launched vCPU, and binds the CPUs. That vCPU gets the first.
    pub fn dedicate(&self, l1: L1<'_>, apic_ids: &[u32]) -> Result<(), Refusal> {
        self.vcpu_call(l1, NestedCall::ACQUIRE_VCPU, Self::VMSA)?;
        let mut boot = Some(Self::VMSA);
        apic_ids.iter().try_for_each(|&apic_id| self.bind(l1, apic_id.into(), boot.take()))
    }
}
