//! Collects, reads and writes AMD SEV-SNP evidence, and checks none of it. Programs use it through `nsvsm-attest`.
//!
//! It is a crate of its own for the containers' init, whose digest must not follow the verifier's code. For the same
//! reason, the readers of other programs' forms are behind the feature `forms`.

#![deny(missing_docs)]

pub mod bundle;
mod chain;
#[cfg(feature = "forms")]
pub mod forms;
pub mod input;
pub mod request;

pub use chain::tpm::{ALL_PCRS, PCR_COUNT, Tpm};
pub use chain::{Container, Evidence, Link, LinkKind, MAX_LINKS};
pub use input::{InputError, parse_report_data};
