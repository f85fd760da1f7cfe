//! The parts of the SVSM kernel that touch no hardware, so that they are tested natively.

#![no_std]
#![forbid(unsafe_code)]
#![deny(missing_docs)]

extern crate alloc;

pub mod channel;
pub mod handover;
pub mod machine;
pub mod state;
