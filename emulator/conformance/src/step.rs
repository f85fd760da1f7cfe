//! One step of a program: what it must give, and what it gave.

use std::panic::Location;
use zerocopy::FromBytes;

/// What a step leaves at the address in R14.
#[derive(Clone, Copy, Debug, PartialEq, FromBytes)]
#[repr(C)]
pub struct Outcome {
    /// What the step gave.
    pub rax: u64,
    rdx: u64,
    /// Zero only if the step never ran.
    flags: u64,
    error: u64,
    vector: u64,
}

impl Outcome {
    /// Whether the step came to its end.
    pub fn is_complete(self) -> bool {
        self.flags != 0
    }

    fn msr(self) -> u64 {
        self.rdx << 32 | self.rax
    }

    fn carry(self) -> bool {
        self.flags & 1 == 1
    }
}

/// An exception handler: notes the vector and error code, and goes on at the address in R15.
pub(crate) fn handler(vector: u8) -> Vec<u8> {
    let pop_error: &[u8] = if matches!(vector, 13 | 14 | 29) { &[0x41, 0x8f, 0x46, 24] } else { &[] };
    [pop_error, &[0x41, 0xc6, 0x46, 32, vector], &[0x4c, 0x89, 0x3c, 0x24], &[0x48, 0xcf]].concat()
}

/// How much of RAX the rule is about. The rest differs between processors that keep it.
#[derive(Clone, Copy)]
enum Concern {
    Bits(u64),
    OtherThan(u64),
}

/// What the emulator must make of some instructions. Only what is expected here enters a comparison of hosts.
pub struct Step {
    place: &'static Location<'static>,
    exception: (u64, u64),
    rax: Option<u64>,
    concern: Concern,
    msr: Option<u64>,
    carry: Option<bool>,
    runs: bool,
}

impl Step {
    #[track_caller]
    pub(crate) fn new() -> Self {
        let place = Location::caller();
        let concern = Concern::Bits(u64::MAX);
        Self { place, exception: (0, 0), rax: None, concern, msr: None, carry: None, runs: true }
    }

    /// The value in RAX.
    pub fn gives(&mut self, rax: impl Into<u64>) -> &mut Self {
        self.rax = Some(rax.into());
        self
    }

    /// Hosts are compared on these bits of RAX alone.
    pub(crate) fn of_which_count(&mut self, bits: u64) {
        self.concern = Concern::Bits(bits);
    }

    /// On another host, any value but this is as good.
    pub(crate) fn in_place_of(&mut self, value: u64) {
        self.concern = Concern::OtherThan(value);
    }

    /// The value in EDX:EAX.
    pub fn answers(&mut self, msr: u64) {
        self.msr = Some(msr);
    }

    /// The carry flag.
    pub fn carry(&mut self, set: bool) {
        self.carry = Some(set);
    }

    /// The exception or interrupt that ends the step.
    pub fn raises(&mut self, vector: u64, error: u64) {
        self.exception = (vector, error);
    }

    /// The run ends first.
    pub fn never_completes(&mut self) {
        self.runs = false;
    }

    /// Panics unless `found` is as expected. Returns whether later steps should have run.
    pub fn check(&self, found: Outcome, ending: &str) -> bool {
        let context = format!("the step at {} left {found:x?}; the VM ended with: {ending}", self.place);
        assert_eq!(found.is_complete(), self.runs, "{context}");
        assert_eq!((found.vector, found.error), self.exception, "{context}");
        assert!(self.rax.is_none_or(|rax| rax == found.rax), "not {:x?}: {context}", self.rax);
        assert!(self.msr.is_none_or(|msr| msr == found.msr()), "not {:x?}: {context}", self.msr);
        assert!(self.carry.is_none_or(|carry| carry == found.carry()), "{context}");
        self.runs
    }

    /// The step's place in the source, and the parts of `found` that count. `None` if there are none.
    pub(crate) fn describe(&self, found: Outcome) -> Option<String> {
        let rax = match self.concern {
            Concern::Bits(bits) => format!("{:#x}", found.rax & bits),
            Concern::OtherThan(value) if found.rax == value => format!("{value:#x}"),
            Concern::OtherThan(value) => format!("not {value:#x}"),
        };
        let parts = [
            (found.vector != 0).then(|| format!("vector {:#x} with error {:#x}", found.vector, found.error)),
            (found.vector == 0 && self.exception.0 != 0).then(|| "no exception".into()),
            self.rax.and(Some(rax)),
            self.msr.map(|_| format!("{:#x}", found.msr())),
            self.carry.map(|_| format!("carry {}", u8::from(found.carry()))),
        ];
        let parts = Vec::from_iter(parts.into_iter().flatten());
        let file = self.place.file().rsplit('/').next()?;
        (!parts.is_empty()).then(|| format!("{file}:{}: {}", self.place.line(), parts.join(", ")))
    }
}
