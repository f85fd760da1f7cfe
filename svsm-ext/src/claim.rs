//! One CPU's hold on a nested guest's vCPU. The guest stays resident for as long as it lasts.

use crate::error::{PageError, require};
use crate::gate::Gate;
use crate::guest::Phase;
use crate::pages::{Memory, Owner};
use crate::parking::RETIRED;
use crate::state::{Caller, Cpu, Handler};
use crate::vcpu::{self, Call, Vcpu, VcpuFlags};
use core::cell::Cell;
use snp_abi::svsm::SvsmStatus;
use snp_abi::{Frame, Gpa, Vmpl};

/// What becomes of the vCPU when the claim is dropped.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Released,
    /// It has deleted itself, or has half a result in its registers and must never run again.
    Gone,
    /// It could not be stopped.
    Runaway,
}

/// Dropping this takes the lock.
pub struct Claim<'a> {
    pub cpu: Cpu<'a>,
    /// As it was when claimed.
    pub vcpu: Vcpu,
    pub vmpl: Vmpl,
    context: Frame,
    fate: Cell<Fate>,
}

impl<'a> Claim<'a> {
    /// Claims the vCPU whose VMSA is at `vmsa`. It must be acquired, or not, as stated.
    pub fn new(gate: Gate<'a>, vmsa: Gpa, acquired: bool) -> Result<Self, SvsmStatus> {
        let chosen = gate.enter(|memory, vmpls, guest| {
            let spare = vmpls.get(guest.vmpl()).ok_or(RETIRED)?;
            let slot = vcpu::find(&mut guest.vcpus, vmsa)?;
            if acquired {
                require(slot.flags.contains(VcpuFlags::ACQUIRED), SvsmStatus::INVALID_REQUEST)?;
                require(!slot.flags.contains(VcpuFlags::CLAIMED), SvsmStatus::BUSY)?;
            } else {
                require(!slot.flags.intersects(VcpuFlags::IN_USE), SvsmStatus::FAIL_INUSE)?;
            }
            spare.enter(memory, gate.context.frame(), &guest.window)?;
            slot.flags.insert(VcpuFlags::CLAIMED);
            Ok((*slot, guest.owner().vmpl))
        });
        chosen.map(|chosen| Self::entered(gate, chosen))
    }

    /// For a vCPU whose VMPL has been entered. Call it outside the lock.
    fn entered(gate: Gate<'a>, (vcpu, vmpl): (Vcpu, Vmpl)) -> Self {
        Self { cpu: gate.cpu, vcpu, vmpl, context: gate.context.frame(), fate: Cell::new(Fate::Released) }
    }

    pub fn with_guest<R>(
        &self,
        action: impl FnOnce(&Memory<'_>, Owner<'_>, &mut VcpuFlags) -> Result<R, SvsmStatus>,
    ) -> Result<R, SvsmStatus> {
        self.cpu.with_caller(Caller::Guest(self.context), |memory, domain| {
            action(memory, domain.owner, &mut vcpu::find(domain.vcpus, self.vcpu.vmsa)?.flags)
        })
    }

    pub fn set_flag(&self, flag: VcpuFlags, value: bool) -> Result<(), SvsmStatus> {
        self.with_guest(|_, _, flags| {
            flags.set(flag, value);
            Ok(())
        })
    }

    /// Lets the host run the vCPU, unless it is gone.
    pub fn start(&self) -> Result<(), SvsmStatus> {
        if self.fate.get() == Fate::Released {
            self.cpu.platform.set_svme(self.vcpu.vmsa.frame(), true).map_err(PageError::from)?;
        }
        Ok(())
    }

    /// Rule 5. This waits for as long as the host keeps the vCPU running.
    pub fn stop(&self) -> Result<(), SvsmStatus> {
        self.cpu.platform.set_svme(self.vcpu.vmsa.frame(), false).map_err(|_| {
            self.fate.set(Fate::Runaway);
            RETIRED
        })
    }

    /// Leaves the vCPU runnable after the claim has ended.
    pub fn acquire(&self) -> Result<(), SvsmStatus> {
        self.with_guest(|_, _, flags| {
            // The guest finds an open host call still pending, as if the host had never run the SVSM.
            flags.remove(VcpuFlags::IN_HOST_CALL);
            flags.insert(VcpuFlags::ACQUIRED);
            Ok(())
        })?;
        self.start().inspect_err(|_| _ = self.set_flag(VcpuFlags::ACQUIRED, false))
    }

    /// Stops an acquired vCPU for good.
    pub fn release(&self) -> Result<(), SvsmStatus> {
        self.stop()?;
        self.set_flag(VcpuFlags::ACQUIRED, false)
    }

    pub fn pending(&self) -> Result<Option<Call>, SvsmStatus> {
        self.with_guest(|memory, owner, _| Ok(Call::pending(self.cpu.platform, memory, owner, self.vcpu)))
    }

    /// Serves an acquired vCPU's pending call, if it has one.
    pub fn answer(&self, dispatch: Handler) -> Result<(), SvsmStatus> {
        self.stop()?;
        let served = self.pending().and_then(|call| call.map_or(Ok(()), |call| self.serve(call, dispatch)));
        self.start().and(served)
    }

    pub fn is_gone(&self) -> bool {
        self.fate.get() != Fate::Released
    }

    pub fn serve(&self, mut call: Call, dispatch: Handler) -> Result<(), SvsmStatus> {
        let result = dispatch(self.cpu, Caller::Guest(self.context), &mut call);
        if call.caller_deleted {
            self.fate.set(Fate::Gone);
            return Ok(());
        }
        self.complete(&call, result)
    }

    pub fn complete(&self, call: &Call, result: Result<(), SvsmStatus>) -> Result<(), SvsmStatus> {
        self.with_guest(|memory, owner, flags| {
            flags.remove(VcpuFlags::IN_HOST_CALL);
            Ok(call.complete(self.cpu.platform, memory, owner, result)?)
        })
        .inspect_err(|_| self.fate.set(Fate::Gone))
    }
}

/// Releases one acquired vCPU of a guest that is being decommissioned.
pub fn release_any(gate: Gate<'_>) -> Result<(), SvsmStatus> {
    let chosen = gate.enter(|_, vmpls, guest| {
        let Some(vcpu) = guest.acquired_vcpu().filter(|_| guest.phase == Phase::ENDING) else {
            return Ok::<_, SvsmStatus>(None);
        };
        // With no other call in progress, a claim that the vCPU still bears is nobody's.
        vmpls.get(guest.vmpl()).ok_or(RETIRED)?.enter_alone()?;
        Ok(Some((vcpu, guest.owner().vmpl)))
    })?;
    chosen.map_or(Ok(()), |chosen| Claim::entered(gate, chosen).release())
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let fate = self.fate.get();
        if fate == Fate::Released {
            // If the host hides the context now, this vCPU stays claimed.
            let _ = self.set_flag(VcpuFlags::CLAIMED, false);
        }
        self.cpu.with_vmpls(|_, vmpls| {
            vmpls.get(Some(self.vmpl)).map(|spare| spare.leave(fate != Fate::Runaway))
        });
    }
}
