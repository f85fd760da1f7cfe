//! Why a report's digest is not the predicted one: a search through the known ways in which launches differ.
//!
//! A digest tells nothing about how near another is, so every combination is tried. That is quick because the
//! pages are hashed once, each kind of VMSA once, and a further vCPU costs one short hash.

mod cause;
mod igvm;
mod ovmf;
mod search;

pub use cause::{Cause, Explanation, Found, Launch};
pub use search::Reported;
