//! Files that are slow to fetch or build, kept in a [`Cache`] outside the checkout.

#![deny(missing_docs)]

mod apt;
mod cache;
mod firmware;
pub mod ldd;
mod pinned;
mod progress;
mod scratch;
mod seal;
pub mod tool;

pub use apt::{Apt, local_release, local_suite, unpack_deb};
pub use cache::{Cache, Key, variable};
pub use firmware::{bare_metal_elf, source_root};
pub use pinned::PinnedSource;
pub use progress::step;
pub use scratch::Scratch;
pub use seal::sha256;
