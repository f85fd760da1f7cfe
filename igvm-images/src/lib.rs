//! Launch images for SEV-SNP: bytes in, bytes out.
//!
//! A [`Plan`] is the ordered list of pages that a launch adds to a guest. The builders make one, IGVM
//! files store one, loaders walk one, and [`Plan::measure`] predicts the digest that the AMD-SP reports.

#![forbid(unsafe_code)]
#![deny(missing_docs)]

mod cpu_signature;
mod diff;
mod error;
mod executable;
mod explain;
mod fields;
mod guest;
mod identity;
mod igvm;
mod kernel_hashes;
mod kvm;
mod linux;
mod loader;
mod nested;
mod ovmf;
mod ovmf_launch;
mod page_table;
mod parameters;
mod plan;
mod programs;
mod role;
mod signer;
mod svsm;

pub use cpu_signature::CpuSignature;
pub use diff::{Change, Difference, Structure};
pub use error::Error;
pub use executable::Executable;
pub use explain::{Cause, Explanation, Found, Launch, Reported};
pub use guest::GuestImage;
pub use identity::{Identity, IdentityError};
pub use igvm::{FileInfo, ZeroPages};
pub use kernel_hashes::KernelHashes;
pub use kvm::VmsaPlacement;
pub use linux::*;
pub use loader::{Launches, Loader};
pub use ovmf_launch::{OvmfLaunch, VmmType, check_ovmf};
pub use plan::{DEFAULT_POLICY, IdBlock, Plan, PlannedPage};
pub use programs::{Programs, SecureBootKeys};
pub use role::Role;
pub use signer::{OwnerKey, Signer};
pub use svsm::SvsmImage;

/// The largest IGVM file: the format stores sizes in 32 bits.
pub const MAX_FILE_SIZE: u64 = u32::MAX as u64;

/// The most pages that an image may launch: 4 GiB.
pub const MAX_PAGES: usize = 1 << 20;

/// A header of 16 bytes makes the loader fill whole pages. IGVM has a dozen kinds of parameter.
const MAX_PARAMETERS: usize = 256;

/// Whether `file` starts as an IGVM file does. Four bytes tell.
pub fn is_igvm(file: &[u8]) -> bool {
    file.starts_with(&igvm_defs::IGVM_MAGIC_VALUE.to_le_bytes())
}
