//! One CPU's hold on a nested guest's vCPU. The guest stays resident for as long as it lasts.

use super::levels::RETIRED;
use super::{Guest, Levels, Phase, bad_context};
use crate::error::{PageError, require};
use crate::pages::{Memory, Owner, page_at};
use crate::protocol;
use crate::state::{Caller, Cpu};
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
    /// Claims the vCPU whose VMSA is at RDX, of the guest RCX. It must be acquired, or not, as stated.
    pub fn new(cpu: Cpu<'a>, call: &Call, acquired: bool) -> Result<Self, SvsmStatus> {
        let claim =
            Self::of(cpu, page_at(Gpa(call.rcx)).map_err(bad_context)?, |memory, levels, guest, context| {
                require(guest.phase == Phase::RUNNING, SvsmStatus::INVALID_REQUEST)?;
                let level = levels.get(guest.vmpl()).ok_or(RETIRED)?;
                let slot = vcpu::find(&mut guest.vcpus, Gpa(call.rdx))?;
                if acquired {
                    require(slot.flags.contains(VcpuFlags::ACQUIRED), SvsmStatus::INVALID_REQUEST)?;
                    require(!slot.flags.contains(VcpuFlags::CLAIMED), SvsmStatus::BUSY)?;
                } else {
                    require(
                        !slot.flags.intersects(VcpuFlags::CLAIMED | VcpuFlags::ACQUIRED),
                        SvsmStatus::FAIL_INUSE,
                    )?;
                }
                level.enter(memory, context, &guest.window)?;
                slot.flags.insert(VcpuFlags::CLAIMED);
                Ok(Some(*slot))
            });
        claim?.ok_or(SvsmStatus::INVALID_PARAMETER)
    }

    /// Claims the vCPU that `choose` returns, for which it has entered the guest's level.
    pub fn of(
        cpu: Cpu<'a>,
        context: Frame,
        choose: impl FnOnce(&mut Memory<'_>, &mut Levels, &mut Guest, Frame) -> Result<Option<Vcpu>, SvsmStatus>,
    ) -> Result<Option<Self>, SvsmStatus> {
        let chosen = cpu.with_guest(context, |memory, levels, guest| {
            choose(memory, levels, guest, context).map(|vcpu| (vcpu, guest.owner().vmpl))
        });
        let (vcpu, vmpl) = chosen.map_err(bad_context)??;
        Ok(vcpu.map(|vcpu| Self { cpu, vcpu, vmpl, context, fate: Cell::new(Fate::Released) }))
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

    pub fn pending(&self) -> Result<Option<Call>, SvsmStatus> {
        self.with_guest(|memory, owner, _| Ok(Call::pending(self.cpu.platform, memory, owner, self.vcpu)))
    }

    pub fn serve(&self, mut call: Call) -> Result<(), SvsmStatus> {
        let result = protocol::dispatch(self.cpu, Caller::Guest(self.context), &mut call);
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

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let fate = self.fate.get();
        if fate == Fate::Released {
            // If the host hides the context now, this vCPU stays claimed.
            let _ = self.set_flag(VcpuFlags::CLAIMED, false);
        }
        self.cpu.with_levels(|_, levels| {
            levels.get(Some(self.vmpl)).map(|level| level.leave(fate != Fate::Runaway))
        });
    }
}
