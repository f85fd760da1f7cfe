//! The first process of the generic guest. It runs the one container that HOST_DATA names, and takes no other
//! command. See docs/internals/containers.md.
//!
//! L1 can make any system call fail, so no failure here may lead to more than a success would.

mod api;
mod attest;
mod confine;
mod failure;
mod link;
mod mapper;
mod network;
mod ports;
mod root;
mod run;
mod scratch;
mod secrets;
mod streams;
mod sys;
mod system;
mod watch;
mod workload;

use rustix::system::{RebootCommand, reboot};
use std::process::{self, ExitCode};

fn main() -> ExitCode {
    // On another machine, what follows would mount over its file systems.
    if process::id() != 1 {
        eprintln!("error: this program is the init of a nested guest, and does nothing anywhere else");
        return ExitCode::from(2);
    }
    if std::env::args_os().nth(1).is_some_and(|role| role == workload::ROLE) {
        return workload::keep();
    }
    // With no link to L1, there is nobody to tell of an error. If init ends, Linux panics.
    if run::run().is_ok() {
        let _ = reboot(RebootCommand::PowerOff);
    }
    ExitCode::FAILURE
}
