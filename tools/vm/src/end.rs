//! How a VM ended, as a value. docs/reference/boot-result.md has its JSON.

use emulator::abi::ending::Cause;
use serde::{Serialize, Serializer};
use snp_abi::termination::Termination;

/// The ends that a pipeline may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "outcome", rename_all = "kebab-case")]
pub enum End {
    /// A job ran to its end.
    CommandExited {
        /// As a shell gives it.
        status: u8,
    },
    /// Or it rebooted.
    PoweredOff,
    /// The guest asked its host to end it.
    TerminationRequest {
        /// Says whose code it is.
        set: u8,
        /// Within that set.
        code: u8,
        /// What the two mean, if that is known.
        reason: Option<&'static str>,
    },
    /// Linux said so on its console, or the SVSM in a termination request.
    Panic {
        /// `linux` or `svsm`.
        component: &'static str,
    },
    /// A vCPU was stuck on an access that the RMP forbids.
    RmpViolation {
        /// That of the page.
        #[serde(serialize_with = "hex")]
        address: u64,
    },
    /// Also a #VC with no handler.
    TripleFault,
    /// The guest told the host that it cannot handle a #VC.
    UnhandledVc,
    /// Nothing is left to wake a vCPU.
    Halted,
    /// The guest broke a rule of the GHCB protocol, of VMSAs or of planes.
    BrokenRule,
    /// The loader, KVM or the AMD-SP would not launch the image.
    LaunchRefused,
    /// The session's time ran out.
    TimedOut,
    /// On hardware, KVM gave up on the VM.
    KvmStopped,
    /// QEMU exited with an error, or was killed.
    QemuFailed,
    /// This process got a signal to end.
    Interrupted,
    /// A failure of this program or of the emulator, which says nothing about the guest.
    Error,
}

impl From<Cause> for End {
    fn from(cause: Cause) -> Self {
        match cause {
            Cause::RefusedLaunch => Self::LaunchRefused,
            Cause::Termination(Termination::SVSM_PANIC) => Self::Panic { component: "svsm" },
            Cause::Termination(request) => {
                Self::TerminationRequest { set: request.set, code: request.code, reason: request.meaning() }
            }
            Cause::RmpViolation(page) => Self::RmpViolation { address: page.0 },
            Cause::TripleFault => Self::TripleFault,
            Cause::UnhandledVc => Self::UnhandledVc,
            Cause::Halted => Self::Halted,
            Cause::BrokenRule => Self::BrokenRule,
            Cause::Emulator => Self::Error,
        }
    }
}

impl End {
    /// With the words for a person.
    pub fn with(self, message: impl Into<String>) -> Ended {
        Ended { end: self, position: None, message: message.into(), quote: String::new() }
    }
}

/// An end, and all that is known of it. A VM that ends badly gives one as its error.
#[derive(Clone, Debug, Serialize, thiserror::Error)]
#[error("{message}{quote}")]
pub struct Ended {
    /// Its kind.
    #[serde(flatten)]
    pub end: End,
    #[serde(flatten)]
    position: Option<Position>,
    message: String,
    /// The end of the console.
    #[serde(skip)]
    quote: String,
}

#[derive(Clone, Debug, Serialize)]
struct Position {
    vcpu: u32,
    vmpl: u32,
    #[serde(serialize_with = "hex")]
    rip: u64,
}

/// Many readers of JSON would round so large a number.
fn hex<S: Serializer>(number: &u64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{number:#x}"))
}

impl Ended {
    /// What any error of a launch or a run amounts to.
    pub fn of(error: &anyhow::Error) -> Self {
        error.downcast_ref().cloned().unwrap_or_else(|| {
            let is_refusal =
                matches!(error.downcast_ref(), Some(emulator::Error::Policy(..) | emulator::Error::Image(_)));
            if is_refusal { End::LaunchRefused } else { End::Error }.with(format!("{error:#}"))
        })
    }

    pub(crate) fn quoting(self, quote: String) -> Self {
        Self { quote, ..self }
    }
}

impl From<emulator::Ending> for Ended {
    fn from(ending: emulator::Ending) -> Self {
        let position = ending.position.map(|at| Position { vcpu: at.vcpu, vmpl: at.vmpl, rip: at.rip });
        Self {
            position,
            ..End::from(ending.cause).with(format!("the emulator ended the VM: {}", ending.text))
        }
    }
}
