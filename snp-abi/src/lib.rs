//! Wire formats shared by the firmware, the emulator and the tools.
//!
//! Structures follow AMD's SEV-SNP firmware ABI (56860), the GHCB specification (56421) and the SVSM
//! specification (58019). [`nested`], [`chain`], [`image`], [`program`] and [`state`] are this project's own.
//! Every structure accepts any bytes: unknown values are for the reader to refuse.

#![no_std]
#![forbid(unsafe_code)]
#![deny(missing_docs)]

#[macro_use]
mod macros;

pub mod addr;
pub mod cert_table;
pub mod chain;
pub mod cpuid;
pub mod digest;
pub mod firmware;
pub mod ghcb;
pub mod id_block;
pub mod image;
pub mod keyed;
pub mod message;
pub mod nested;
pub mod nested_run;
pub mod nested_snp;
pub mod passthrough;
pub mod program;
pub mod report;
pub mod rmp;
pub mod sealing;
pub mod secrets;
pub mod state;
pub mod svsm;
pub mod termination;
pub mod tpm;
pub mod uefi;
pub mod vmsa;

pub use addr::{Frame, Gpa, HUGE_PAGE_SIZE, PAGE_SIZE, Page, PageSize};
pub use rmp::{Permissions, Vmpl};
