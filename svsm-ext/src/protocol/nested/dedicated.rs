//! CPUs that L1 gives to one guest, on a host with planes. See docs/internals/dedicated-vcpus.md.
//!
//! A dedicated vCPU is an acquired one, so the rules for stopping and parking are those of nested run. A binding only
//! says whose calls a CPU looks for. The caller is still known by its VMSA (rule 8), wherever the host runs that.

use crate::claim::Claim;
use crate::error::require;
use crate::gate::Gate;
use crate::guest::{Guest, Phase};
use crate::protocol::dispatch;
use crate::seats::Binding;
use crate::state::Cpu;
use crate::vcpu::{self, Call, VcpuFlags};
use snp_abi::keyed::GuestKind;
use snp_abi::nested::STUB_APIC_ID;
use snp_abi::svsm::SvsmStatus;
use snp_abi::{Frame, Gpa, Vmpl};

fn gate(cpu: Cpu<'_>, context: Frame) -> Gate<'_> {
    Gate { cpu, context: context.start(), kind: GuestKind::VMPL, phases: &[Phase::RUNNING] }
}

fn apic_id(register: u64) -> Result<u32, SvsmStatus> {
    u32::try_from(register).or(Err(SvsmStatus::INVALID_PARAMETER))
}

/// L1 could ask the host for this itself, had it a GHCB to spare. A stub runs at L1's VMPL on whichever plane.
pub fn eject(cpu: Cpu<'_>, call: &Call) -> Result<(), SvsmStatus> {
    let settings = &cpu.svsm.settings;
    let target = apic_id(call.rcx)?;
    let plane = Vmpl::new(call.r8).filter(|&plane| plane >= settings.l1_vmpl);
    let plane = plane.ok_or(SvsmStatus::INVALID_PARAMETER)?;
    let is_caller = target == cpu.platform.apic_id() && plane == settings.l1_vmpl;
    require(settings.apic_ids.contains(&target) && !is_caller, SvsmStatus::INVALID_PARAMETER)?;
    let stub = cpu.with_l1(|_, l1| vcpu::find(l1.vcpus, Gpa(call.rdx)).copied())?;
    require(stub.apic_id == STUB_APIC_ID, SvsmStatus::INVALID_PARAMETER)?;
    let replaced = cpu.platform.replace_vmsa(target, stub.vmsa.frame(), plane, settings.l1_features);
    replaced.or(Err(SvsmStatus::PROTOCOL_ERROR))
}

pub fn bind(gate: Gate<'_>, call: &Call) -> Result<(), SvsmStatus> {
    let target = apic_id(call.r8)?;
    require(target != gate.cpu.platform.apic_id(), SvsmStatus::INVALID_PARAMETER)?;
    gate.enter(|_, _, guest| {
        // The seats' lock is only ever taken last, so DECOMMISSION finds every binding.
        let mut seats = gate.cpu.svsm.seats.lock();
        let seat = seats.get(target)?;
        require(seat.binding.is_none(), SvsmStatus::FAIL_INUSE)?;
        if call.rdx != 0 {
            let state = vcpu::find(&mut guest.vcpus, Gpa(call.rdx))?.flags;
            let is_free = state.contains(VcpuFlags::ACQUIRED) && !state.contains(VcpuFlags::DEDICATED);
            require(is_free, SvsmStatus::INVALID_REQUEST)?;
            vcpu::supersede(&mut guest.vcpus, target);
            let vcpu = vcpu::find(&mut guest.vcpus, Gpa(call.rdx))?;
            vcpu.apic_id = target;
            vcpu.flags.insert(VcpuFlags::DEDICATED | VcpuFlags::NEWEST);
        }
        seat.binding = Some(Binding { context: gate.context.frame(), has_plane: false });
        Ok(())
    })
}

/// This needs no context, so L1 gets its CPUs back even if the host hides that page.
pub fn unbind(cpu: Cpu<'_>, call: &Call) -> Result<(), SvsmStatus> {
    let context = Frame::starting_at(Gpa(call.rcx)).ok_or(SvsmStatus::INVALID_PARAMETER)?;
    cpu.svsm.seats.lock().unbind(context);
    Ok(())
}

/// Makes a vCPU runnable that a dedicated one has just created, since the guest has the host enter it directly.
pub fn start(cpu: Cpu<'_>, context: Frame, vmsa: Frame) -> Result<(), SvsmStatus> {
    let claim = Claim::new(gate(cpu, context), vmsa.start(), false)?;
    claim.set_flag(VcpuFlags::DEDICATED, true)?;
    claim.acquire()
}

/// Serves this CPU's guest and runs it, for as long as the CPU is bound. Returns whether it still is: then the guest
/// has no vCPU here that could run.
pub fn serve(cpu: Cpu<'_>) -> bool {
    while let Some(Binding { context, .. }) = binding(cpu) {
        // Not even BUSY is tried again: another's claim may last for ever, and each try takes the lock (rule 10).
        if take_turn(cpu, context).is_err() {
            return binding(cpu).is_some();
        }
    }
    false
}

fn binding(cpu: Cpu<'_>) -> Option<Binding> {
    cpu.svsm.seats.lock().get(cpu.platform.apic_id()).ok()?.binding
}

fn take_turn(cpu: Cpu<'_>, context: Frame) -> Result<(), SvsmStatus> {
    let Cpu { platform, svsm } = cpu;
    let gate = gate(cpu, context);
    let wanted = VcpuFlags::DEDICATED | VcpuFlags::NEWEST;
    let vmsa = gate.enter(|_, _, guest| {
        let here =
            guest.vcpus.iter().find(|it| it.apic_id == platform.apic_id() && it.flags.contains(wanted));
        here.map(|vcpu| vcpu.vmsa).ok_or(SvsmStatus::INVALID_REQUEST)
    })?;
    let claim = Claim::new(gate, vmsa, true)?;
    claim.answer(dispatch)?;
    require(!claim.is_gone(), SvsmStatus::INVALID_REQUEST)?;

    // While the claim lasts the context cannot pass to another guest, so a binding to it is this guest's.
    let vmpl = claim.vmpl;
    let is_own = |binding: &Binding| binding.context == context;
    if !binding(cpu).filter(is_own).ok_or(SvsmStatus::INVALID_REQUEST)?.has_plane {
        platform.attach_vmsa(vmsa.frame(), vmpl, Guest::FEATURES).or(Err(SvsmStatus::PROTOCOL_ERROR))?;
        let mut seats = svsm.seats.lock();
        if let Some(current) = seats.get(platform.apic_id())?.binding.as_mut().filter(|it| is_own(it)) {
            current.has_plane = true;
        }
    }
    drop(claim);
    platform.run_guest(vmpl).or(Err(SvsmStatus::PROTOCOL_ERROR))
}
