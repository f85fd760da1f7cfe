//! Everything that touches the machine, behind safe functions.

#![allow(unsafe_code)]

pub mod cpu;
mod fpu;
mod heap;
pub mod physical;
pub mod start;
pub mod svm;
pub mod topology;
