//! L1's UEFI variables, served to edk2's `VariableSmmRuntimeDxe`. See docs/reference/uefi-variables.md.
//!
//! `virtfw-varstore` holds the variables, their policies and Secure Boot's modes. This crate adds the bounds, the stored
//! form, the image's keys, and those of UEFI's rules that it lacks.

#![no_std]
#![deny(missing_docs)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::indexing_slicing, clippy::panic)]

extern crate alloc;

mod keys;
mod mm;
mod name;
mod quota;
mod saved;
mod signatures;
mod store;

use snp_abi::program::{Mailbox, Operation};
use store::Store;

/// The program's heap. Full stores take about half, and the rest is for a request's copies and for holes.
pub const HEAP: usize = 2 << 20;

/// Why the program gives up. No request of L1's causes any of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The image's argument is malformed or of another version, or its certificates do not fit one variable.
    Argument,
    /// The state is malformed, or of another version.
    State,
    /// The kernel broke the contract of [`snp_abi::program`].
    Contract,
}

/// The program, from before its start.
#[derive(Default)]
pub struct Service(Option<Store>);

impl Service {
    /// One that waits for [`Operation::START`].
    pub const fn new() -> Self {
        Self(None)
    }

    /// Does what the mailbox asks, and leaves the reply there.
    pub fn serve(&mut self, mailbox: &mut Mailbox) -> Result<(), Failure> {
        let message = mailbox.message.get_mut(..mailbox.message_size as usize).ok_or(Failure::Contract)?;
        let store = match (mailbox.operation, &mut self.0) {
            (Operation::START, unstarted @ None) => {
                let state = mailbox.state.get(..mailbox.state_size as usize).ok_or(Failure::Contract)?;
                let keys = keys::of_image(message).ok_or(Failure::Argument)?;
                mailbox.message_size = 0;
                unstarted.insert(Store::start(keys, state).ok_or(Failure::State)?)
            }
            (Operation::REQUEST, Some(store)) => {
                mm::serve(store, message);
                store
            }
            _ => return Err(Failure::Contract),
        };
        let state = store.take_changed_state().unwrap_or_default();
        mailbox.state.get_mut(..state.len()).ok_or(Failure::State)?.copy_from_slice(state);
        mailbox.state_size = state.len() as u32;
        Ok(())
    }
}
