//! SET_ACCESS and TRAP_VCPU: how L1 confines a guest whose policy allows debugging.

use super::transfer::for_each_span;
use super::{Guest, Levels, Phase, bad_context};
use crate::error::{PageError, require};
use crate::pages::{Memory, page_at};
use crate::state::Cpu;
use crate::vcpu::{self, Call, SaveArea, VcpuFlags};
use snp_abi::Gpa;
use snp_abi::passthrough::PageAccess;
use snp_abi::report::GuestPolicy;
use snp_abi::svsm::SvsmStatus;

fn with_debugged_guest(
    cpu: Cpu<'_>,
    context: Gpa,
    action: impl FnOnce(&mut Memory<'_>, &mut Levels, &mut Guest) -> Result<(), SvsmStatus>,
) -> Result<(), SvsmStatus> {
    cpu.with_guest(page_at(context).map_err(bad_context)?, |memory, levels, guest| {
        let open = guest.phase == Phase::RUNNING && guest.identity.policy.contains(GuestPolicy::DEBUG);
        require(open, SvsmStatus::INVALID_REQUEST)?;
        action(memory, levels, guest)
    })
    .map_err(bad_context)?
}

pub fn set_access(cpu: Cpu<'_>, call: &mut Call) -> Result<(), SvsmStatus> {
    let access = PageAccess::new(call.rdx & PageAccess::MASK).ok_or(SvsmStatus::INVALID_PARAMETER)?;
    let context = Gpa(call.rcx);
    call.rdx &= !PageAccess::MASK;
    let result = with_debugged_guest(cpu, context, |memory, levels, guest| {
        let resident = levels.get(guest.vmpl()).is_some_and(|level| level.is_open_to(context.frame()));
        for_each_span(memory, call, |memory, span| {
            memory.narrow(cpu.l1(), guest.owner(), span, access, resident)?;
            Ok(span)
        })
    });
    call.rdx |= access as u64;
    result
}

pub fn trap_vcpu(cpu: Cpu<'_>, call: &Call) -> Result<(), SvsmStatus> {
    with_debugged_guest(cpu, Gpa(call.rcx), |memory, _, guest| {
        let vcpu = *vcpu::find(&mut guest.vcpus, Gpa(call.rdx))?;
        // Rule 5: a vCPU that is neither claimed nor acquired is stopped, and stays so while the lock is held.
        require(!vcpu.flags.intersects(VcpuFlags::CLAIMED | VcpuFlags::ACQUIRED), SvsmStatus::FAIL_INUSE)?;
        memory.check_vmsa(guest.owner(), vcpu.vmsa.frame())?;
        Ok(SaveArea::new(cpu.platform, vcpu.vmsa.frame()).trap_user_mode().map_err(PageError::from)?)
    })
}
