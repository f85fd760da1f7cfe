//! The nested protocol: the calls with which L1 runs guests. See docs/reference/nested-protocol.md.

pub mod dedicated;
mod nested_run;
mod passthrough;
mod run;
mod transfer;

use crate::amd_sp::{self, keyed};
use crate::gate::Gate;
use crate::guest::Phase;
use crate::state::{Caller, Cpu};
use crate::vcpu::Call;
use snp_abi::Gpa;
use snp_abi::keyed::GuestKind;
use snp_abi::nested::{MAGIC, NestedCall, VERSION};
use snp_abi::svsm::SvsmStatus;

/// A row names the call, its handler, and the kind and phase that the guest RCX must have.
///
/// A guest's host call does not come here: it ends the run that serves it.
pub fn dispatch(cpu: Cpu<'_>, caller: Caller, call: &mut Call) -> Result<(), SvsmStatus> {
    let context = Gpa(call.rcx);
    let running = Gate { cpu, context, kind: GuestKind::VMPL, phases: &[Phase::RUNNING] };
    if let (NestedCall::GUEST_MESSAGE, Caller::Guest(own)) = (NestedCall(call.number), caller) {
        return amd_sp::vmpl::plain_message(Gate { context: own.start(), ..running }, call);
    }
    match NestedCall(call.number) {
        NestedCall::QUERY => {
            call.rcx = MAGIC;
            call.rdx = VERSION.into();
            Ok(())
        }
        _ if caller != Caller::L1 => Err(SvsmStatus::UNSUPPORTED_CALL),
        NestedCall::COMMAND => amd_sp::command(cpu, call),
        NestedCall::TAKE_MEMORY => transfer::take(cpu, call),
        NestedCall::GIVE_MEMORY => transfer::give(Gate::of_any_kind(cpu, context, &[Phase::INIT]), call),
        NestedCall::LAUNCH_MEMORY => transfer::launch(Gate { phases: &[Phase::LAUNCH], ..running }, call),
        NestedCall::ENDORSE => keyed::endorse(Gate { kind: GuestKind::KEYED, ..running }, Gpa(call.rdx)),
        NestedCall::RUN_VCPU => run::run_vcpu(running, call),
        NestedCall::BEGIN_RUN => run::begin_run(running, call),
        NestedCall::END_RUN => run::end_run(running, call),
        NestedCall::ACQUIRE_VCPU => nested_run::acquire(running, call),
        NestedCall::SERVE_VCPU => nested_run::serve(running, call),
        NestedCall::RELEASE_VCPU => nested_run::release(running, call),
        NestedCall::SHARE_MEMORY => transfer::share(running, call, true),
        NestedCall::UNSHARE_MEMORY => transfer::share(running, call, false),
        NestedCall::SET_ACCESS => passthrough::set_access(running, call),
        NestedCall::TRAP_VCPU => passthrough::trap_vcpu(running, call),
        NestedCall::EJECT => dedicated::eject(cpu, call),
        NestedCall::BIND_CPU => dedicated::bind(running, call),
        NestedCall::UNBIND_CPUS => dedicated::unbind(cpu, call),
        _ => Err(SvsmStatus::UNSUPPORTED_CALL),
    }
}
