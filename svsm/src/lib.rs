//! The parts of the SVSM kernel that touch no hardware, so that they are tested on the host.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod channel;
pub mod handover;
pub mod machine;
