//! IGVM files, formats 1 and 2, over the structures of `igvm_defs`.
//!
//! The `igvm` crate's parser panics on some malformed files, so it serves only as the tests' reference.

mod container;
mod edit;
mod info;
pub(crate) mod qemu;
mod read;
mod write;

pub(crate) use edit::with_id_block;
pub use info::FileInfo;
pub use read::ZeroPages;
pub(crate) use read::read;
