//! Stand-ins for the TPM and the variable store, which the SVSM does not trust.

use snp_abi::program::{Operation, Role};
use svsm_ext::{Programs, Unavailable};

/// What the SVSM's programs do: the reply to an operation and its message, or `None` if that program has failed.
#[derive(Clone, Copy)]
pub struct Replies(pub fn(Role, Operation, &[u8]) -> Option<Vec<u8>>);

impl Replies {
    /// Each request comes back as it was, and each key is full of its operation's number.
    pub const ECHO: Self = Self(|_, operation, message| {
        Some(match operation {
            Operation::ENDORSEMENT_KEY => vec![operation.0 as u8; 256],
            Operation::QUOTING_KEY => vec![operation.0 as u8; 64],
            _ => message.into(),
        })
    });
}

impl Programs for Replies {
    fn call(
        &self,
        role: Role,
        operation: Operation,
        message: &mut [u8],
        size: usize,
    ) -> Result<usize, Unavailable> {
        let reply = self.0(role, operation, &message[..size]).ok_or(Unavailable)?;
        message.get_mut(..reply.len()).ok_or(Unavailable)?.copy_from_slice(&reply);
        Ok(reply.len())
    }
}
