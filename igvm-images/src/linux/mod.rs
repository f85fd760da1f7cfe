//! The image of a Linux guest, `vmpl` or `keyed`. See docs/internals/vmm.md.
//!
//! There is no firmware: the image holds the kernel, the initramfs, the command line and a small loader, which
//! makes the ACPI tables. So the digest covers all the code that runs.

mod command_line;
mod compression;
mod embedded;
mod initramfs;
mod kernel;
mod pages;
mod recipe;

pub use command_line::{Opening, openings};
pub use embedded::CommandLines;
pub use linux_loader::board_tables;
pub use recipe::LinuxImage;
