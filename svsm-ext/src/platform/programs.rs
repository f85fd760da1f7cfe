//! The TPM and the variable store, wherever the SVSM that links this crate runs them.

use super::Unavailable;
use snp_abi::program::{Operation, Role};

/// Two programs that are not trusted: their replies are bytes for L1, and never become a manifest as they are.
pub trait Programs {
    /// Gives a program the first `size` bytes of `message`, and overwrites them with its reply, whose size is the
    /// result. It returns only once any change to the program's state is stored. A program that has failed, or whose
    /// reply does not fit, is unavailable.
    fn call(
        &self,
        role: Role,
        operation: Operation,
        message: &mut [u8],
        size: usize,
    ) -> Result<usize, Unavailable>;
}
