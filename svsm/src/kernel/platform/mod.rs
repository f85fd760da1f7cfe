//! The hardware as `svsm-ext` asks for it.

mod nested_snp;

pub use nested_snp::CallPages;

use crate::cpu::Cpu;
use crate::hw::guest::GuestMemory;
use crate::hw::instructions;
use crate::programs::Programs;
use crate::requests::Requests;
use crate::timer::TIME_SLICE;
use snp_abi::ghcb::{ApRequest, HypervisorFeatures, PageOperation};
use snp_abi::message::KeyRequest;
use snp_abi::program::{Operation, Role};
use snp_abi::report::AttestationReport;
use snp_abi::rmp::Adjustment;
use snp_abi::vmsa::SevFeatures;
use snp_abi::{Frame, Gpa, PageSize, Vmpl};
use svsm_ext::{Fault, NestedSnp, Platform, RmpError, Unavailable};

/// What all CPUs share.
pub struct Machine {
    pub guest: GuestMemory,
    pub features: HypervisorFeatures,
    pub l1_vmpl: Vmpl,
    /// Whether the CPU needs the mitigation for CVE-2024-36331.
    pub evict_caches: bool,
    pub requests: Requests,
    /// `None` unless the host offers nested SNP.
    pub nested_snp: Option<CallPages>,
    /// `None` unless the image has a TPM.
    pub programs: Option<Programs>,
}

/// The machine as one CPU sees it.
pub struct Hardware {
    pub machine: &'static Machine,
    pub cpu: Cpu,
}

impl Platform for Hardware {
    fn apic_id(&self) -> u32 {
        self.cpu.apic_id
    }

    fn read(&self, address: Gpa, bytes: &mut [u8]) -> Result<(), Fault> {
        self.machine.guest.read(address, bytes)
    }

    fn write(&self, address: Gpa, bytes: &[u8]) -> Result<(), Fault> {
        self.machine.guest.write(address, bytes)
    }

    fn zero(&self, frame: Frame, size: PageSize) -> Result<(), Fault> {
        self.machine.guest.zero(frame, size, self.machine.evict_caches)
    }

    fn pvalidate(&self, frame: Frame, size: PageSize, validate: bool) -> Result<bool, RmpError> {
        self.machine.guest.pvalidate(frame, size, validate)
    }

    fn rmpadjust(&self, frame: Frame, size: PageSize, adjustment: Adjustment) -> Result<(), RmpError> {
        self.machine.guest.rmpadjust(frame, size, adjustment)
    }

    fn flush(&self) {
        instructions::flush_all_tlbs();
    }

    fn change_page_state(&self, frame: Frame, size: PageSize, to: PageOperation) -> Result<(), Unavailable> {
        self.cpu.ghcb.change_page_state(frame, size, to)
    }

    fn set_svme(&self, vmsa: Frame, enabled: bool) -> Result<(), Fault> {
        self.machine.guest.set_svme(vmsa, enabled)
    }

    fn attach_vmsa(&self, vmsa: Frame, vmpl: Vmpl, features: SevFeatures) -> Result<(), Unavailable> {
        self.cpu.ghcb.create_ap(ApRequest::CREATE_ON_INIT.exit_info(self.cpu.apic_id, vmpl), vmsa, features)
    }

    fn replace_vmsa(
        &self,
        apic_id: u32,
        vmsa: Frame,
        plane: Vmpl,
        features: SevFeatures,
    ) -> Result<(), Unavailable> {
        self.cpu.ghcb.create_ap(ApRequest::CREATE.exit_info(apic_id, plane), vmsa, features)
    }

    fn run_guest(&self, vmpl: Vmpl) -> Result<(), Unavailable> {
        self.cpu.acknowledge_events();
        self.cpu.timer.set(TIME_SLICE)?;
        let result = self.cpu.run(vmpl);
        // Stopping the timer costs an exit, and an interrupt most likely means that it has run out. One that is
        // left running only enters VMPL0 once for nothing.
        if !self.cpu.is_interrupted() {
            let _ = self.cpu.timer.set(0);
        }
        result
    }

    fn random(&self, bytes: &mut [u8]) -> Result<(), Unavailable> {
        for part in bytes.chunks_mut(size_of::<u64>()) {
            part.copy_from_slice(&instructions::random().ok_or(Unavailable)?.to_le_bytes()[..part.len()]);
        }
        Ok(())
    }

    fn report(
        &self,
        report_data: &[u8; 64],
        certificates: &mut [u8],
    ) -> Result<AttestationReport, Unavailable> {
        self.machine
            .requests
            .with(self.cpu.ghcb, |channel, link| channel.report(link, report_data, certificates))
    }

    fn derived_key(&self, request: &KeyRequest) -> Result<[u8; 32], Unavailable> {
        self.machine.requests.with(self.cpu.ghcb, |channel, link| channel.derived_key(link, request))
    }

    fn nested_snp(&self) -> Option<&dyn NestedSnp> {
        self.machine.nested_snp.is_some().then_some(self)
    }

    fn programs(&self) -> Option<&dyn svsm_ext::Programs> {
        self.machine.programs.is_some().then_some(self)
    }
}

impl svsm_ext::Programs for Hardware {
    fn call(
        &self,
        role: Role,
        operation: Operation,
        message: &mut [u8],
        size: usize,
    ) -> Result<usize, Unavailable> {
        self.machine
            .programs
            .as_ref()
            .ok_or(Unavailable)?
            .call(self, &self.cpu, role, operation, message, size)
    }
}
