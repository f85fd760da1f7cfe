//! What the referee upholds, by name. A breach is a panic whose message starts with that name.

use std::fmt;

/// The ten rules of docs/internals/page-ownership.md, in order, and then what a launch promises.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "see `name`")]
pub enum Rule {
    OneBackingPage,
    ZeroedFirst,
    ChangeOfOwner,
    Flush,
    StoppedVcpu,
    LeavesZeroed,
    VmplReuse,
    CallersOwn,
    CopiedOnce,
    NothingStops,
    Launch,
}

impl Rule {
    /// In order.
    pub const ALL: [Self; 11] = [
        Self::OneBackingPage,
        Self::ZeroedFirst,
        Self::ChangeOfOwner,
        Self::Flush,
        Self::StoppedVcpu,
        Self::LeavesZeroed,
        Self::VmplReuse,
        Self::CallersOwn,
        Self::CopiedOnce,
        Self::NothingStops,
        Self::Launch,
    ];

    /// As a property of the state check is named.
    pub const fn name(self) -> &'static str {
        match self {
            Self::OneBackingPage => "rule 1, one backing page per address",
            Self::ZeroedFirst => "rule 2, a newly validated page is zeroed",
            Self::ChangeOfOwner => "rule 3, a change of owner clears every mask",
            Self::Flush => "rule 4, no stale translation outlives its owner",
            Self::StoppedVcpu => "rule 5, a vCPU is stopped first and answered once",
            Self::LeavesZeroed => "rule 6, a page leaves a guest only zeroed",
            Self::VmplReuse => "rule 7, a VMPL is reused only when it is closed",
            Self::CallersOwn => "rule 8, a caller acts only on its own",
            Self::CopiedOnce => "rule 9, requests are copied once and checked",
            Self::NothingStops => "rule 10, nothing stops the SVSM",
            Self::Launch => "a guest is what was launched",
        }
    }

    /// The rule that a panic breaks. One that is not the referee's has stopped the SVSM.
    pub fn of_panic(message: &str) -> Self {
        Self::ALL.into_iter().find(|rule| message.starts_with(rule.name())).unwrap_or(Self::NothingStops)
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// `assert!`, in the name of a rule.
macro_rules! uphold {
    ($rule:expr, $holds:expr, $($breach:tt)+) => {
        assert!($holds, "{}: {}", $rule, format_args!($($breach)+))
    };
}
pub(crate) use uphold;
