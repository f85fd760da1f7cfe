//! The one way in which commands read and write the user's files.
//!
//! Every file that is read or written is noted for the life of the process, so that no output can replace an input
//! or another output, whatever they are called and whichever comes first.

mod claims;
mod disk;
mod input;
mod log;
mod output;
mod scribe;
mod secrets;
mod state;

pub use claims::{protect, protect_stream, refuse_input};
pub use disk::DiskOption;
pub use input::{copy_to, read, read_image, read_to_replace, sha256};
pub use log::{Log, Relay};
pub use output::{Output, folder, write_all};
pub use scribe::{Scribe, transcribe};
pub use secrets::{read_key, read_secret};
pub use state::StateFile;

use std::path::Path;

/// Whether `path` stands for standard input or output.
pub fn is_standard(path: &Path) -> bool {
    path == Path::new("-")
}
