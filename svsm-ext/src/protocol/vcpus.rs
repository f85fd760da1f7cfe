//! The core calls that make, move and delete vCPUs. A caller reaches only its own (rule 8).

use super::dedicated;
use crate::error::{PageError, require};
use crate::pages::page_at;
use crate::state::{Caller, Cpu};
use crate::vcpu::{self, Call, SaveArea, Vcpu, VcpuFlags};
use snp_abi::nested::STUB_APIC_ID;
use snp_abi::svsm::{CallingArea, SvsmStatus};
use snp_abi::{Frame, Gpa};
use zerocopy::{FromZeros, IntoBytes};

pub fn remap_calling_area(cpu: Cpu<'_>, caller: Caller, call: &Call) -> Result<(), SvsmStatus> {
    let area = Frame::starting_at(Gpa(call.rcx)).ok_or(SvsmStatus::INVALID_PARAMETER)?;
    cpu.with_caller(caller, |memory, domain| {
        memory.write(domain.owner, area.start(), CallingArea::default().as_bytes())?;
        vcpu::find(domain.vcpus, call.vcpu.vmsa)?.calling_area = area.start();
        Ok(())
    })
}

pub fn create(cpu: Cpu<'_>, caller: Caller, call: &Call) -> Result<(), SvsmStatus> {
    let vmsa = page_at(Gpa(call.rcx))?;
    let calling_area = page_at(Gpa(call.rdx))?;
    let apic_id = call.r8 as u32;
    require(vmsa != calling_area && vcpu::can_hold_vmsa(vmsa), SvsmStatus::INVALID_ADDRESS)?;
    let is_dedicated = call.vcpu.flags.contains(VcpuFlags::DEDICATED);
    let known = match caller {
        Caller::L1 => apic_id == STUB_APIC_ID || cpu.svsm.settings.apic_ids.contains(&apic_id),
        Caller::Guest(context) if is_dedicated => cpu.svsm.seats.lock().get(apic_id)?.is_bound_to(context),
        // Its APIC ids are between it and L1.
        Caller::Guest(_) => true,
    };
    require(known, SvsmStatus::INVALID_PARAMETER)?;

    cpu.with_caller(caller, |memory, domain| {
        require(domain.vcpus.iter().any(Vcpu::is_free), SvsmStatus::INVALID_REQUEST)?;
        memory.check(domain.owner, calling_area)?;
        let page = memory.seize(domain.owner, vmsa)?;
        let area = SaveArea::new(cpu.platform, vmsa);
        let accepted = match area.matches(domain.owner.vmpl, domain.features) {
            Ok(true) => area.prepare(domain.owner).map_err(|fault| PageError::from(fault).into()),
            Ok(false) => Err(SvsmStatus::INVALID_PARAMETER),
            Err(fault) => Err(PageError::from(fault).into()),
        };
        if let Err(status) = accepted {
            memory.restore(domain.owner, page)?;
            return Err(status);
        }
        memory.make_vmsa(domain.owner, page)?;

        vcpu::supersede(domain.vcpus, apic_id);
        let slot = domain.vcpus.iter_mut().find(|vcpu| vcpu.is_free()).ok_or(SvsmStatus::INVALID_REQUEST)?;
        *slot = Vcpu::new(vmsa, calling_area, apic_id);
        Ok(())
    })?;
    // The vCPU exists now, and L1 could run it. A guest that heard of a failure would reuse its stack.
    if let (Caller::Guest(context), true) = (caller, is_dedicated) {
        let _ = dedicated::start(cpu, context, vmsa);
    }
    Ok(())
}

pub fn delete(cpu: Cpu<'_>, caller: Caller, call: &mut Call) -> Result<(), SvsmStatus> {
    let vmsa = Gpa(call.rcx);
    let itself = vmsa == call.vcpu.vmsa;
    cpu.with_caller(caller, |memory, domain| {
        let vcpu = vcpu::find(domain.vcpus, vmsa)?;
        // This refuses L1's boot VMSA, which lies in the SVSM's memory.
        memory.check_vmsa(domain.owner, vmsa.frame()).map_err(|_| SvsmStatus::INVALID_PARAMETER)?;
        if itself { Ok(()) } else { vcpu.claim().map(drop) }
    })?;

    // Rule 5: this waits for as long as the host keeps the vCPU running. If it fails, the claim stays.
    cpu.platform.set_svme(vmsa.frame(), false).map_err(PageError::from)?;

    cpu.with_caller(caller, |memory, domain| {
        vcpu::find(domain.vcpus, vmsa)?.zero();
        call.caller_deleted = itself;
        Ok(memory.unmake_vmsa(domain.owner, vmsa.frame())?)
    })
}
