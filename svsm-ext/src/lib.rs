//! Everything that the SVSM does on behalf of a guest: page ownership, the core, attestation, vTPM and UEFI
//! protocols, and the virtual AMD-SP that launches nested guests. The hardware is behind [`Platform`].
//!
//! The boot CPU describes the machine with [`Boot`], which yields the [`Svsm`] that all CPUs share:
//!
//! ```text
//! let mut boot = Boot::new(&platform, &config)?;
//! boot.grant_launched(firmware)?;      // and every other launch page that is L1's
//! boot.grant_zeroed(scratch)?;         // pages that L1 expects valid, but the image does not hold
//! let svsm = boot.finish(vmsa_frame, &vmsa, calling_area)?;
//! // AP Creation for `vmsa_frame`, then on every CPU:
//! loop {
//!     match svsm.serve(&platform) {
//!         Next::RunL1 => run_vmpl(config.l1_vmpl),
//!         Next::Idle => halt(),
//!     }
//! }
//! ```
//!
//! Page records take 8 KiB of heap for each GiB of RAM, and at most 4 MiB more for 2 MiB ranges whose pages
//! differ. A failed allocation fails the call that needed it.

#![no_std]
#![forbid(unsafe_code)]
#![deny(missing_docs)]
#![deny(
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unreachable,
    clippy::unwrap_used
)]

extern crate alloc;

mod amd_sp;
mod boot;
mod chip;
mod claim;
mod error;
mod gate;
mod guest;
mod pages;
mod parking;
mod platform;
mod protocol;
mod seats;
mod serve;
#[cfg(feature = "snapshot")]
mod snapshot;
mod state;
mod vcpu;
mod window;

pub use boot::{Boot, BootError, Config};
pub use platform::{
    Fault, MAX_CERTIFICATES, NestedSnp, Platform, Programs, Request, RmpError, Service, Unavailable,
};
pub use serve::Next;
#[cfg(feature = "snapshot")]
pub use snapshot::Snapshot;
pub use state::Svsm;
