//! `nsvsm container`: the steps of `nsvsm run`, one at a time.

pub mod build;
mod detach;
pub mod input;
mod inspect;
mod manage;
pub mod options;
mod relay;
mod run;
pub mod supervise;

use crate::document::Format;
use crate::failure::Outcome;
use crate::guest;
use clap::Subcommand;
use container_run::Address;
use container_run::records::parse_name;
use rustix::process::{Signal, set_parent_process_death_signal};

#[derive(Subcommand)]
pub enum Command {
    /// Turns an image into an app, and writes the policy for its receipts. Needs no root and no VM.
    Build(Box<build::Arguments>),
    /// Runs a built app, and exits with its status. For use inside L1.
    Run(Box<run::Arguments>),
    /// Prints what an app runs, and all that L1 can feed it or see of it.
    Inspect(inspect::Arguments),
    /// Lists the running containers, and the detached ones that have ended.
    #[command(visible_aliases = ["ls", "ps"])]
    List(Format),
    /// Prints a detached container's standard output and error, each to its own.
    Logs(manage::Logs),
    /// Sends containers their stop signal, and returns when their memory is back.
    Stop(manage::Stop),
    /// Forgets detached containers that have ended, with their logs and receipts.
    #[command(visible_alias = "rm")]
    Remove {
        /// As `nsvsm container list` shows them.
        #[arg(value_name = "NAME", required = true, value_parser = parse_name)]
        names: Vec<String>,
    },
    /// `guest run`, for a supervisor that it must not outlive.
    #[command(hide = true)]
    Vmm(Box<guest::run::Arguments>),
    /// `container run`, for a `nsvsm run` outside the VM.
    #[command(hide = true)]
    Relay(Box<relay::Arguments>),
    /// Joins the standard streams to a broker, for that VM's QEMU.
    #[command(hide = true)]
    Dial { broker: Address },
}

pub fn run(command: Command) -> Outcome {
    match command {
        Command::Build(arguments) => build::run(&arguments),
        Command::Run(arguments) => run::run(&arguments),
        Command::Inspect(arguments) => inspect::run(&arguments),
        Command::List(format) => manage::list(&format),
        Command::Logs(arguments) => manage::logs(&arguments),
        Command::Stop(arguments) => manage::stop(&arguments),
        Command::Remove { names } => manage::remove(&names),
        Command::Vmm(arguments) => {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            guest::run::run(&arguments, true)
        }
        Command::Relay(arguments) => relay::run(&arguments),
        Command::Dial { broker } => relay::dial(&broker),
    }
}
