//! The virtual machine monitor (VMM) of nested guests, for programs in L1. See docs/internals/vmm.md.
//!
//! ```no_run
//! use nested_host::Image;
//! use nested_vmm::{Config, Device, Ending};
//!
//! let image = Image::from_igvm(&std::fs::read("linux.igvm")?)?;
//! let mut config = Config::default();
//! config.devices.push(Device::disk("root.img".as_ref())?);
//! let ending = nested_vmm::run(&image, config, &mut std::io::stdout())?;
//! assert_eq!(ending, Ending::PoweredOff);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! All that the VMM interprets is copied from the guest once and then checked. A request that makes no sense gets the
//! error that its protocol defines, or ends the guest.

#![deny(missing_docs)]

mod arena;
mod backend;
mod certificates;
mod clock;
mod config;
mod console;
mod control;
mod cpu;
mod cpuid;
mod doorbell;
mod ending;
mod input;
mod io_apic;
mod keyed;
mod kind;
mod launch;
mod machine;
pub mod mailbox;
mod memory;
mod reminder;
mod sandbox;
mod sys;
#[cfg(test)]
mod tests;
mod threads;
mod vcpu;
mod virtio;
mod vmpl;

pub use config::{Config, Device};
pub use ending::{Ending, Error};
pub use keyed::{Firmware, run_keyed};
pub use vmpl::run;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A thread that panics ends the guest, so the others need only get as far as noticing.
fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
