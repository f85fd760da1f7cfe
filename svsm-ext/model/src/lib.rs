//! A model of an SEV-SNP machine that runs the real `svsm-ext` in an ordinary process.
//!
//! [`Hardware`] is the RMP, a nested page table that the host may change at will, and a TLB that forgets
//! nothing until it is flushed. [`Vm`] boots the SVSM on it, and [`L1`] and [`GuestCpu`] make calls. The
//! referee knows who owns what from the calls alone, never from the SVSM's records, and panics as soon as
//! an instruction lets one party reach another's memory. [`explore`], [`search`] and [`states`] drive all of them.

#![deny(missing_docs)]

mod call;
mod channel;
mod dedication;
pub mod explore;
mod guest;
mod hardware;
mod keyed;
mod rules;
pub mod search;
mod signing;
pub mod states;
mod vm;

pub use call::{Refusal, Registers};
pub use channel::Channel;
pub use guest::Guest;
pub use hardware::{Answer, Hardware, Party};
pub use keyed::KeyedGuest;
pub use rules::Rule;
pub use signing::Signing;
pub use vm::*;

use snp_abi::{Frame, Gpa};

/// The model names pages by their numbers.
pub const fn address(page: u64) -> Gpa {
    Gpa(page << 12)
}

/// The page with this number.
pub const fn frame(page: u64) -> Frame {
    address(page).frame()
}

/// Where each page holds a word of its owner's data.
pub const fn data_word(page: u64) -> Gpa {
    Gpa(address(page).0 + 0xff0)
}

/// Where a page holds the mark of the party whose secret it is.
pub const fn secret_word(page: u64) -> Gpa {
    Gpa(address(page).0 + hardware::SECRET_OFFSET as u64)
}
