//! Prepares QEMU for a guest, and reads back what happened.

mod dimm;
mod identity;
mod machine;
mod slots;
mod stand_in;
mod status;

use igvm_images::CpuSignature;
use test_ca::Model;

pub use crate::abi::Throttle;
pub use crate::abi::faults::{Fault, Faults};
pub use machine::{DIMM_FILE, Launch, Machine, Options, with_path};
pub use slots::ram;
pub use status::{Ending, ExitCounts, Status};

/// The most vCPUs of a guest.
pub const MAX_VCPUS: u32 = crate::abi::MAX_CPUS as u32;
/// The least RAM of a guest, in bytes.
pub const MIN_MEMORY: u64 = 64 << 20;
/// The most RAM of a guest, in bytes.
pub const MAX_MEMORY: u64 = 256 << 30;
/// The most bytes of [`Options::certificates`]. Linux asks for at most 16 KiB.
pub const MAX_CERTIFICATE_BYTES: u64 = 1 << 20;

/// The chip on which a guest with this CPU model runs.
pub fn chip_model(cpu: CpuSignature) -> Result<&'static Model, Error> {
    Model::hosting(cpu.family(), cpu.model()).ok_or(Error::Cpu(cpu))
}

/// Why a guest cannot be launched.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The number is 0, or above [`MAX_VCPUS`].
    #[error("the emulator runs 1 to {MAX_VCPUS} vCPUs, not {0}")]
    Vcpus(u32),
    /// The size of RAM is out of range, or not aligned.
    #[error("the emulator needs a whole number of 2 MiB pages of memory, from 64 MiB to 256 GiB")]
    Memory,
    /// No chip has this model or can pass for it.
    #[error("the emulator has a Milan, a Genoa and a Turin, and none is of family {}, model {}", .0.family(), .0.model())]
    Cpu(CpuSignature),
    /// [`Launch::chip`] is not the [`chip_model`] of this [`Options::cpu`].
    #[error("the CPU model {0} runs on another chip")]
    OtherChip(CpuSignature),
    /// [`Options::certificates`] is too long.
    #[error("the emulator takes at most {} MiB of certificates", MAX_CERTIFICATE_BYTES >> 20)]
    Certificates,
    /// KVM or the AMD-SP would refuse this guest policy.
    #[error("the host refuses the guest policy {0:#x}: {1}")]
    Policy(u64, crate::abi::policy::Refusal),
    /// QEMU's loader, KVM or the AMD-SP would refuse the image, for this reason.
    #[error("the image cannot be launched: {0}")]
    Image(String),
    /// [`Launch::hypervisor`] is no ELF file of L0.
    #[error("the emulator's hypervisor cannot be loaded: {0}")]
    Hypervisor(String),
    /// One of the machine's files cannot be written or read.
    #[error("cannot use {}: {cause}", path.display())]
    File {
        /// That file.
        path: std::path::PathBuf,
        /// What the system said.
        cause: std::io::Error,
    },
}

impl Error {
    fn file(path: &std::path::Path) -> impl Fn(std::io::Error) -> Self {
        move |cause| Self::File { path: path.into(), cause }
    }
}
