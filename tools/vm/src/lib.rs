//! The outer VM: the images that it and its guests are made of, the stock L1, and QEMU's life from start to end.

#![deny(missing_docs)]

mod chip;
mod container;
mod demo;
mod digests;
pub mod doctor;
mod drop_in;
mod emulator;
mod end;
mod hardware;
pub mod image;
mod interrupt;
mod l1;
mod linux;
mod log;
mod machine;
mod parts;
mod port;
mod qemu;
mod session;
mod snp_qemu;

pub use ::emulator::{Fault, MAX_CERTIFICATE_BYTES, MAX_MEMORY, MAX_VCPUS, Throttle, chip_model};
pub use chip::ChipFile;
pub use container::ContainerVm;
pub use demo::Demo;
pub use digests::Digests;
pub use drop_in::CommandLine;
pub use emulator::Emulator;
pub use end::{End, Ended};
pub use hardware::{Encryption, Hardware};
pub use interrupt::Deferral;
pub use l1::{ContainerGuest, Job, StockGuest, StockL1};
pub use linux::LinuxRecipe;
pub use machine::{Disk, Host, Machine, VIRTIO, parse_memory};
pub use parts::{Parts, this_program};
pub use qemu::default_qemu;
pub use session::{Boot, Session};
pub use snp_qemu::SnpQemu;
