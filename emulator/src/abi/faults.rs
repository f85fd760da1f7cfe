//! What an awkward or dishonest host does by itself. See docs/guide/awkward-hosts.md.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// One way to be awkward or dishonest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// Gives the guest only 4 KiB entries in the RMP. It takes no chances: any odds turn it on.
    SmallPages,
    /// Answers a guest request with "busy". Those that a [`Throttle`](super::Throttle) holds back count too.
    Busy,
    /// Returns from a list of page state changes before its end.
    PartialPageStates,
    /// Enters VMPL0 although nobody has asked for it.
    SpuriousEntries,
    /// Neither announces nor serves the withheld features. It has no odds.
    MissingFeature,
    /// Answers a page state change with an error.
    RefusedPageStates,
    /// Swaps the pages behind two validated addresses, and leaves the RMP as it is.
    SwappedPages,
    /// Takes a validated page away and assigns it again, so that it is not validated.
    ReplacedPages,
}

impl Fault {
    /// In the order of their numbers.
    pub const ALL: [Self; 8] = [
        Self::SmallPages,
        Self::Busy,
        Self::PartialPageStates,
        Self::SpuriousEntries,
        Self::MissingFeature,
        Self::RefusedPageStates,
        Self::SwappedPages,
        Self::ReplacedPages,
    ];

    /// As on the command line, in the trace and in a result.
    pub const fn name(self) -> &'static str {
        match self {
            Self::SmallPages => "small-pages",
            Self::Busy => "busy",
            Self::PartialPageStates => "partial-page-states",
            Self::SpuriousEntries => "spurious-entries",
            Self::MissingFeature => "missing-feature",
            Self::RefusedPageStates => "refused-page-states",
            Self::SwappedPages => "swapped-pages",
            Self::ReplacedPages => "replaced-pages",
        }
    }
}

/// How often the host commits each fault. By default, never.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Faults {
    /// Decides on which occasions, and on which pages.
    pub seed: u64,
    odds: [u32; Fault::ALL.len()],
}

impl Faults {
    /// Has the host take one in `odds` of its occasions for `fault`, or with 0 none.
    pub fn set(&mut self, fault: Fault, odds: u32) {
        self.odds[fault as usize] = odds;
    }

    /// What [`Self::set`] was given.
    pub fn odds(&self, fault: Fault) -> u32 {
        self.odds[fault as usize]
    }
}
