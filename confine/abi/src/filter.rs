//! The policy's rules, in the form that both the kernel and the host apply.

use crate::calls::{Argument, Arguments, Call};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MAX_RULES: usize = 1024;

/// Allow, kill, or else the errno of a denial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Verdict(pub u32);

impl Verdict {
    pub const ALLOW: Self = Self(0);
    pub const KILL: Self = Self(u32::MAX);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Rule {
    /// A system call, or [`Self::ANY_CALL`].
    pub number: u32,
    pub verdict: Verdict,
    /// 1 if the rule also names paths, which only the host can resolve.
    pub has_paths: u64,
    /// Each argument, under its mask, must equal its value.
    pub masks: Arguments,
    pub values: Arguments,
}

impl Rule {
    pub const ANY_CALL: u32 = u32::MAX;

    pub const fn new(number: u32, verdict: Verdict) -> Self {
        Self { number, verdict, has_paths: 0, masks: [0; 6], values: [0; 6] }
    }

    /// The arguments must be [normalized](crate::calls::Call::normalize).
    pub fn matches(&self, number: u32, arguments: &Arguments) -> bool {
        (self.number == number || self.number == Self::ANY_CALL)
            && (0..arguments.len()).all(|index| arguments[index] & self.masks[index] == self.values[index])
    }
}

/// The verdict of the first rule that matches. One that depends on a path is left to the host.
pub fn screen(rules: &[Rule], number: u32, arguments: &Arguments) -> Verdict {
    let takes_path =
        || Call::find(number, arguments).is_some_and(|call| call.arguments.contains(&Argument::Path));
    let rule =
        rules.iter().find(|rule| rule.matches(number, arguments) && (rule.has_paths == 0 || takes_path()));
    rule.filter(|rule| rule.has_paths == 0).map_or(Verdict::ALLOW, |rule| rule.verdict)
}
