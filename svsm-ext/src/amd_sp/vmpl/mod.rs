//! `vmpl` guests: their pages stay in the VM, and the SVSM itself measures them and signs their reports.

mod cpuid;
mod id_block;
mod keys;
mod launch;
mod map;
mod messages;
mod policy;
mod update;

pub use messages::plain_message;
pub use update::add_pages;

use super::Outcome;
use super::kind::Kind;
use crate::error::PageError;
use crate::gate::Gate;
use crate::guest::{Guest, Phase};
use crate::pages::{Memory, Span};
use crate::state::Cpu;
use snp_abi::firmware::*;

pub struct VmplKind;

impl Kind for VmplKind {
    fn give(&self, _: Cpu<'_>, memory: &mut Memory<'_>, span: Span) -> Result<(), PageError> {
        memory.give(span)
    }

    fn end(&self, _: Cpu<'_>, memory: &mut Memory<'_>, guest: &mut Guest) -> Outcome {
        Ok(memory.walk(&guest.window, &mut guest.released, |memory, span| match memory.release(span) {
            Err(PageError::NoMemory) => Err(PageError::NoMemory.into()),
            // A lost page stays lost. If it may be open to the VMPL, parking has retired that.
            _ => Ok(()),
        })?)
    }

    fn is_reachable(&self) -> bool {
        true
    }

    fn start(&self, gate: Gate<'_>, command: &LaunchStart, wish: u64) -> Outcome {
        launch::start(gate, command, wish)
    }

    fn update(&self, gate: Gate<'_>, command: &LaunchUpdate) -> Outcome {
        update::update(gate, command)
    }

    fn finish(&self, gate: Gate<'_>, command: &LaunchFinish) -> Outcome {
        launch::finish(gate, command)
    }

    fn status(&self, gate: Gate<'_>) -> Outcome<GuestStatus> {
        gate.enter(|_, _, guest| {
            Ok(GuestStatus {
                policy: guest.identity.policy,
                // The VMPL is what keeps this kind of guest apart.
                asid: guest.identity.vmpl,
                state: match guest.phase {
                    Phase::INIT => GuestState::INIT,
                    Phase::RUNNING => GuestState::RUNNING,
                    _ => GuestState::LAUNCH,
                },
                vcek_disabled: guest.identity.flags.contains(FinishFlags::VCEK_DISABLED).into(),
                ..GuestStatus::default()
            })
        })
    }

    fn guest_request(&self, gate: Gate<'_>, command: &GuestRequest) -> Outcome {
        messages::guest_request(gate, command)
    }
}
