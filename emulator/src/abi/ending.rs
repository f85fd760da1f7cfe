//! Why L0 ended a VM.

use snp_abi::Gpa;
use snp_abi::termination::Termination;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The kinds of end that a program may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The guest never ran.
    RefusedLaunch,
    /// The guest asked for it.
    Termination(Termination),
    /// A vCPU was stuck on an access to this page.
    RmpViolation(Gpa),
    /// Also a #VC with no handler.
    TripleFault,
    /// The guest told the host that it cannot handle a #VC.
    UnhandledVc,
    /// Nothing is left to wake a vCPU.
    Halted,
    /// The guest broke a rule of the GHCB protocol, of VMSAs or of planes.
    BrokenRule,
    /// A fault or a limit of L0's own.
    Emulator,
}

/// Where a vCPU was.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Position {
    /// Its index, not its APIC id.
    pub vcpu: u32,
    /// That of the VMSA that ran.
    pub vmpl: u32,
    /// The guest's.
    pub rip: u64,
}

/// All zeros until L0 ends the VM.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct EndRecord {
    cause: [u64; 2],
    has_position: u64,
    position: Position,
    /// For a person, as UTF-8 padded with zeros.
    pub text: [u8; 1024],
}

impl EndRecord {
    /// Cuts off a text that is too long.
    pub fn new(cause: Cause, position: Option<Position>, text: &[u8]) -> Self {
        let cause = match cause {
            Cause::RefusedLaunch => [1, 0],
            Cause::Termination(reason) => [2, reason.to_msr() >> 12],
            Cause::RmpViolation(page) => [3, page.0],
            Cause::TripleFault => [4, 0],
            Cause::UnhandledVc => [5, 0],
            Cause::Halted => [6, 0],
            Cause::BrokenRule => [7, 0],
            Cause::Emulator => [8, 0],
        };
        Self {
            cause,
            has_position: position.is_some().into(),
            position: position.unwrap_or_default(),
            text: core::array::from_fn(|index| text.get(index).copied().unwrap_or(0)),
        }
    }

    /// `None` unless L0 has ended the VM.
    pub fn cause(&self) -> Option<Cause> {
        Some(match self.cause {
            [0, _] => return None,
            [1, _] => Cause::RefusedLaunch,
            [2, reason] => Cause::Termination(Termination::from_bits(reason)),
            [3, page] => Cause::RmpViolation(Gpa(page)),
            [4, _] => Cause::TripleFault,
            [5, _] => Cause::UnhandledVc,
            [6, _] => Cause::Halted,
            [7, _] => Cause::BrokenRule,
            _ => Cause::Emulator,
        })
    }

    /// That of the vCPU that ended it, if one did.
    pub fn position(&self) -> Option<Position> {
        (self.has_position != 0).then_some(self.position)
    }
}
