//! What `keyed` guests need from the SVSM that links this crate, and it from its host.

use super::Unavailable;
use snp_abi::Gpa;
use snp_abi::firmware::{Command, Status};
use snp_abi::nested_snp::Call;

/// The host's nested SNP extension. See docs/reference/host-contract.md. Nothing that it answers is trusted.
pub trait NestedSnp {
    /// Makes at most [`MAX_CALLS`](snp_abi::nested_snp::MAX_CALLS) RMP updates in order, until one fails.
    /// Returns how many succeeded, and leaves the status of the next in its place.
    fn update_rmp(&self, calls: &mut [Call]) -> Result<usize, Unavailable>;

    /// The addresses of two shared pages, which a command's buffer may name.
    fn exchange_pages(&self) -> [Gpa; 2];

    /// Runs a command on the real AMD-SP. Each of `exchange` is copied to the start of its exchange page
    /// before, and back after. All lengths are multiples of 8. The platform serializes commands.
    fn command(
        &self,
        command: Command,
        buffer: &[u8],
        exchange: [&mut [u8]; 2],
    ) -> Result<Status, Unavailable>;
}
