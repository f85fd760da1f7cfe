//! Tiny guests that each ask a host about one rule of SEV-SNP, and say on the serial port what they were answered.
//!
//! The emulator's tests hold it to the answers that each [`Case`] expects. `nsvsm selftest --hardware` compares a real
//! host's answers with the emulator's.

#![deny(missing_docs)]

mod cases;
mod guest;
pub mod layout;
mod program;
mod report;
mod requests;
mod step;

pub use cases::{CASES, Case};
pub use guest::Guest;
pub use program::{Flag, Program, header};
pub use report::Report;
pub use step::{Outcome, Step};
