//! Why a guest could not be launched or served.

use crate::pool::Pool;
use rustix::io::Errno;
use snp_abi::Gpa;
use snp_abi::firmware::Status;
use snp_abi::svsm::SvsmStatus;
use std::io;
use std::ops::Range;

/// Each says what happened, and what the user can do about it.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "a variant's message is its sentence")]
#[non_exhaustive]
pub enum Error {
    #[error(
        "there is no /dev/nested-svsm: nested guests run only inside L1, the VM that `nsvsm boot` starts, \
         with the nested_svsm driver loaded"
    )]
    NoDriver,
    #[error("no permission to open /dev/nested-svsm, which is root's by default")]
    NotPermitted,
    #[error("this machine is not an SEV-SNP guest under an SVSM")]
    NoSvsm,
    #[error("this machine's SVSM does not offer the nested protocol")]
    NoNestedProtocol,
    #[error(
        "this guest needs the host extension \"nested run\", which this host does not offer: boot L1 with \
         `nsvsm boot --host nested`"
    )]
    NoNestedRun,
    #[error(
        "on this host a Linux guest runs on CPUs of its own, and this image lacks the module for that: build it \
         again with this version's stock kernel and initramfs, or boot L1 with `nsvsm boot --host nested`"
    )]
    NotDedicable,
    #[error("L1's SVSM is too old to give a guest CPUs of its own: boot L1 with this version's")]
    NoDedication,
    #[error("on this host a Linux guest takes CPUs from L1, which only root may allow")]
    MayNotDedicate,
    #[error(
        "on this host a Linux guest takes CPUs from L1, which keeps one: the guest needs {wanted}, and L1 can spare \
         {spare}. Give the guest fewer with --cpus, stop another, or boot L1 with more (--smp)"
    )]
    TooFewCpus { wanted: u8, spare: u16 },
    #[error(
        "on this host only another CPU can end a guest's time slice, and L1 has just one online: boot L1 with \
         --smp 2 or more, or stop the Linux guest that has its others"
    )]
    OneCpu,
    #[error(
        "a keyed guest needs the host extension \"nested SNP\", which this host does not offer: boot L1 with \
         `nsvsm boot --host nested`"
    )]
    NoNestedSnp,
    #[error(
        "the guest needs {} MiB{}, and L1's pool has no such room: {pool}. Give the guest less memory, stop \
         another, or boot L1 with more",
        .size >> 20,
        .low.map_or(" in one piece".into(), |low| format!(", {} of them in one piece below 4 GiB", low >> 20))
    )]
    PoolFull { size: u64, low: Option<u64>, pool: Pool },
    #[error("the guest cannot have that machine: {0}")]
    Machine(String),
    #[error(
        "this image is relocatable, and L1's SVSM is too old to move an image: boot L1 with this version's, or \
         build the image without --relocatable"
    )]
    NoRelocation,
    #[error("every spare VMPL already has a Linux guest: stop one of them")]
    NoFreeVmpl,
    #[error("the guest {0}, and nested run stopped it")]
    Contained(String),
    #[error("the guest's policy does not allow debugging, so the SVSM keeps L1 out")]
    NotDebuggable,
    #[error("this is a debug image, and the SVSM launches it only under a policy that allows debugging")]
    DebugImage,
    #[error(transparent)]
    Igvm(#[from] igvm_images::Error),
    #[error("not the image of a nested guest: {0}")]
    Image(String),
    #[error(
        "the guest's memory at {}..{} is not set aside for guests: build the image with another base, or \
         boot L1 with memmap={:#x}%{}-1+0x4e53",
        .0.start, .0.end, .0.end.0 - .0.start.0, .0.start
    )]
    OutsidePool(Range<Gpa>),
    #[error(
        "another guest has memory in {}..{}: stop it, or build the image with another base or relocatable",
        .0.start, .0.end
    )]
    WindowInUse(Range<Gpa>),
    #[error("cannot {action}: the SVSM answered {status}")]
    Svsm { action: &'static str, status: SvsmStatus },
    #[error("cannot {action}: the virtual AMD-SP answered {status}")]
    Firmware { action: &'static str, status: Status },
    #[error("cannot {action}")]
    Io { action: &'static str, source: io::Error },
    #[error("the reply to a host call is longer than a run page holds")]
    ReplyTooLong,
    #[error("the SVSM reported an exit that this version does not understand: {0}")]
    UnknownExit(u32),
    #[error(transparent)]
    Listener(io::Error),
    #[error("the guest halted all of its vCPUs without exiting")]
    Halted,
    #[error("process {0} hosts no guest")]
    NoSuchGuest(u32),
}

impl Error {
    pub(crate) fn io<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::Io { action, source: source.into() }
    }

    /// What the driver answered, unless the refusal was the firmware's.
    pub(crate) fn errno(&self) -> Option<Errno> {
        match self {
            Self::Io { source, .. } => Errno::from_io_error(source),
            _ => None,
        }
    }

    /// Names the cause, for the ioctls that need nested run, a spare VMPL or a second CPU.
    pub(crate) fn of_vmpl(self) -> Self {
        match self.errno() {
            Some(Errno::OPNOTSUPP) => Self::NoNestedRun,
            Some(Errno::BUSY) => Self::NoFreeVmpl,
            Some(Errno::NXIO) => Self::OneCpu,
            _ => self,
        }
    }
}
