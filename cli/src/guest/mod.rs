//! `nsvsm guest`: nested guests, from inside L1.

mod dump;
mod init;
mod list;
pub mod run;

use crate::document::Format;
use crate::failure::{Outcome, for_each};
use clap::Subcommand;
use std::io::{self, Write};

#[derive(Subcommand)]
pub enum Command {
    /// Launches a guest, prints what it prints, and exits with its status.
    Run(Box<run::Arguments>),
    /// Prints the registers or the memory of a guest whose policy allows debugging.
    Dump(dump::Arguments),
    /// Lists the running guests.
    List(Format),
    /// Prints what the virtual AMD-SP says about itself, and how much of the pool is free.
    Status,
    /// Tears guests down by ending their VMMs.
    Stop {
        /// As `nsvsm guest list` shows them.
        #[arg(value_name = "PID", required = true)]
        pids: Vec<u32>,
    },
    #[command(subcommand, hide = true)]
    Init(init::Command),
}

pub fn run(command: Command) -> Outcome {
    match command {
        Command::Run(arguments) => run::run(&arguments, false),
        Command::Dump(arguments) => dump::run(&arguments),
        Command::Init(command) => init::run(command),
        Command::List(format) => list::run(&format),
        Command::Status => status(),
        Command::Stop { pids } => for_each(&pids, |pid| Ok(nested_host::stop(*pid)?)),
    }
}

fn status() -> Outcome {
    let status = nested_host::platform_status()?;
    let mut out = io::stdout().lock();
    writeln!(out, "Firmware ABI  {}.{}", status.api_major, status.api_minor)?;
    writeln!(out, "Guests        {}", status.guest_count)?;
    Ok(writeln!(out, "Pool          {}", nested_host::pool_status()?)?)
}
