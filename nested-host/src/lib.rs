//! Launches nested guests: a library over `/dev/nested-svsm`, for programs in L1. See docs/reference/driver.md.
//!
//! ```no_run
//! use nested_host::{Event, Guest, Image, LaunchOptions};
//!
//! let image = Image::from_igvm(&std::fs::read("guest.igvm")?)?;
//! let guest = Guest::launch(&image, &LaunchOptions::default())?;
//! let status = nested_host::serve(&guest, &[0; 64], |event| {
//!     if let Event::Text(text) = event {
//!         print!("{text}");
//!     }
//!     Ok(())
//! })?;
//! guest.destroy()?;
//! println!("the guest exited with {status}");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![deny(missing_docs)]

mod console;
mod cpuid;
mod dedicated;
mod device;
mod entry;
mod error;
mod exits;
mod guest;
mod image;
mod inspect;
mod keyed;
mod kind;
mod passthrough;
mod pool;
mod running;
pub mod sandbox;
mod serve;
mod vcpu;

pub use console::Decoder as ConsoleDecoder;
pub use dedicated::Arena;
pub use device::RunState;
pub use entry::Entry;
pub use error::Error;
pub use guest::{Guest, LaunchOptions, LaunchedVcpu, find_room, platform_status, pool_status};
pub use image::{Image, KeyedImage};
pub use inspect::Inspector;
pub use keyed::Keyed;
pub use pool::Pool;
pub use running::{RunningGuest, arena_of, running_guests, stop};
pub use serve::{Event, serve};
pub use vcpu::{Exit, Vcpu, guests_are_contained};
