//! vCPUs that L1 enters by itself, through the host's nested run.
//!
//! An acquired vCPU keeps EFER.SVME set between calls, and so keeps its guest resident. Its flag is set
//! before SVME is, and cleared only after a stop has succeeded.

use super::Phase;
use super::claim::Claim;
use super::levels::RETIRED;
use crate::state::Cpu;
use crate::vcpu::{Call, VcpuFlags};
use snp_abi::Frame;
use snp_abi::svsm::SvsmStatus;

pub fn acquire(cpu: Cpu<'_>, call: &Call) -> Result<(), SvsmStatus> {
    let claim = Claim::new(cpu, call, false)?;
    claim.with_guest(|_, _, flags| {
        // The guest finds an open host call still pending, as if the host had never run the SVSM.
        flags.remove(VcpuFlags::IN_HOST_CALL);
        flags.insert(VcpuFlags::ACQUIRED);
        Ok(())
    })?;
    claim.start().inspect_err(|_| _ = claim.set_flag(VcpuFlags::ACQUIRED, false))
}

pub fn serve(cpu: Cpu<'_>, call: &Call) -> Result<(), SvsmStatus> {
    let claim = Claim::new(cpu, call, true)?;
    claim.stop()?;
    let served = claim.pending().and_then(|call| call.map_or(Ok(()), |call| claim.serve(call)));
    claim.start().and(served)
}

pub fn release(cpu: Cpu<'_>, call: &Call) -> Result<(), SvsmStatus> {
    stop_for_good(&Claim::new(cpu, call, true)?)
}

fn stop_for_good(claim: &Claim<'_>) -> Result<(), SvsmStatus> {
    claim.stop()?;
    claim.set_flag(VcpuFlags::ACQUIRED, false)
}

/// Releases one acquired vCPU of a guest that is being decommissioned.
pub fn release_any(cpu: Cpu<'_>, context: Frame) -> Result<(), SvsmStatus> {
    let claim = Claim::of(cpu, context, |_, levels, guest, _| {
        let vcpu = guest.acquired_vcpu().filter(|_| guest.phase == Phase::ENDING);
        if vcpu.is_some() {
            // With no other call in progress, a claim that the vCPU still bears is nobody's.
            levels.get(guest.vmpl()).ok_or(RETIRED)?.enter_alone()?;
        }
        Ok(vcpu)
    })?;
    claim.as_ref().map_or(Ok(()), stop_for_good)
}
