//! The entry point: one call of L1's vCPU on this CPU, or all those of the guest that the CPU is bound to.

use crate::state::{Caller, Cpu, Settings};
use crate::vcpu::{self, Call, Vcpu, VcpuFlags};
use crate::{Platform, Svsm, protocol};

/// What a CPU does after [`Svsm::serve`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// Ask the host to run L1's VMPL. L1 registers its own VMSAs with the host, but for the boot VMSA.
    RunL1,
    /// Nobody has a runnable vCPU here. Halt, and serve again when woken.
    Idle,
}

impl Svsm {
    /// Serves the pending call of L1's vCPU on this CPU, if there is one. Call it whenever VMPL0 gains
    /// control: a spurious entry is harmless. Nested guests run inside this call.
    pub fn serve(&self, platform: &dyn Platform) -> Next {
        let cpu = Cpu { svsm: self, platform };
        if protocol::dedicated::serve(cpu) {
            return Next::Idle;
        }
        serve_l1(cpu).map_or(Next::Idle, |()| Next::RunL1)
    }
}

/// `None` if L1 cannot run here.
fn serve_l1(cpu: Cpu<'_>) -> Option<()> {
    let apic_id = cpu.platform.apic_id();
    let (vcpu, is_claimed) = claim_caller(cpu)?;
    // A vCPU that cannot resume stays claimed, and so is never served or deleted.
    let has_called = is_claimed && serve_claimed(cpu, vcpu)?;

    // L1 may have created this CPU's first vCPU and not yet told the host. One that has called has run.
    let has_plane = || cpu.svsm.seats.lock().get(apic_id).is_ok_and(|seat| seat.has_l1_plane);
    let Settings { l1_vmpl, l1_features, .. } = cpu.svsm.settings;
    if !has_called && !has_plane() {
        cpu.platform.attach_vmsa(vcpu.vmsa.frame(), l1_vmpl, l1_features).ok()?;
    }
    cpu.svsm.seats.lock().get(apic_id).map(|seat| seat.has_l1_plane = true).ok()
}

/// L1's vCPU on this CPU, and whether its calling area announces a call, for which it is now claimed.
fn claim_caller(cpu: Cpu<'_>) -> Option<(Vcpu, bool)> {
    let apic_id = cpu.platform.apic_id();
    cpu.with_l1(|memory, l1| {
        let here = |vcpu: &&mut Vcpu| vcpu.apic_id == apic_id && vcpu.flags.contains(VcpuFlags::NEWEST);
        let vcpu = l1.vcpus.iter_mut().find(here)?;
        if !vcpu.flags.contains(VcpuFlags::CLAIMED) && memory.read(l1.owner, vcpu.calling_area) != Ok(1u8) {
            return Some((*vcpu, false));
        }
        vcpu.claim().map(|vcpu| (vcpu, true)).ok()
    })
}

/// Returns whether there really was a call.
fn serve_claimed(cpu: Cpu<'_>, vcpu: Vcpu) -> Option<bool> {
    let Cpu { platform, .. } = cpu;
    platform.set_svme(vcpu.vmsa.frame(), false).ok()?;
    let mut pending = cpu.with_memory(|memory| Call::pending(platform, memory, cpu.l1(), vcpu));
    if let Some(call) = &mut pending {
        let result = protocol::dispatch(cpu, Caller::L1, call);
        if call.caller_deleted {
            return None;
        }
        cpu.with_memory(|memory| call.complete(platform, memory, cpu.l1(), result)).ok()?;
    }
    platform.set_svme(vcpu.vmsa.frame(), true).ok()?;
    cpu.with_l1(|_, l1| vcpu::find(l1.vcpus, vcpu.vmsa).map(|vcpu| vcpu.flags.remove(VcpuFlags::CLAIMED)))
        .ok()?;
    Some(pending.is_some())
}
