//! Runs a built app as a nested guest, from L1. See docs/internals/containers.md.
//!
//! This is the *supervisor*. It starts `nsvsm` again as the guest's VMM, and speaks to the guest's init through
//! that VMM's vsock device. It is no more trusted than the rest of L1.

#![deny(missing_docs)]

mod app;
mod broker;
mod handle;
mod network;
mod outcome;
mod ports;
pub mod records;
pub mod relay;
mod supervisor;
mod vmm;

pub use app::{App, Kind};
pub use broker::Address;
pub use handle::Handle;
pub use outcome::{Failure, Finished, Progress};
pub use ports::Publish;
pub use supervisor::{Streams, Supervisor};
pub use vmm::Settings;
