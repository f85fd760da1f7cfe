//! Everything that touches the machine, behind safe functions.

#![allow(unsafe_code)]

#[macro_use]
pub mod log;

pub mod cpu;
mod fpu;
mod heap;
pub mod launcher;
pub mod mmio;
pub mod physical;
mod start;
pub mod svm;
pub mod topology;
