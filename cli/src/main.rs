//! `nsvsm`: the one command of nested-svsm, outside the VM and inside it.

mod attest;
mod bench;
mod boot;
mod broker;
mod confine;
mod container;
mod demo;
mod doctor;
mod document;
mod export;
mod failure;
mod files;
mod guest;
mod image;
mod listen;
mod progress;
mod qemu;
mod run;
mod selftest;
#[cfg(test)]
mod tests;

use clap::{Parser, Subcommand};
use failure::{Failure, Outcome};
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

/// Boots, launches and verifies nested confidential guests on AMD SEV-SNP.
///
/// Exit codes: 0 success, 1 refused or failed, 2 unreadable input or wrong usage.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Runs a container as a nested guest, and verifies the receipt that says what it computed.
    Run(Box<run::Arguments>),
    /// Builds, runs and manages containers, one step at a time.
    #[command(subcommand)]
    Container(container::Command),
    /// Boots the SVSM on the emulator, launches a nested guest and verifies its evidence.
    Demo(demo::Arguments),
    /// Collects, shows and verifies attestation evidence.
    #[command(subcommand)]
    Attest(Box<attest::Command>),
    /// Keeps secrets, releases them to verified guests, and verifies evidence for other services.
    #[command(subcommand)]
    Broker(Box<broker::Command>),
    /// Runs, lists and stops nested guests. For use inside L1.
    #[command(subcommand)]
    Guest(guest::Command),
    /// Runs an untrusted program at a lower VMPL. For use inside L1.
    Confine(Box<confine::Arguments>),
    /// Boots the outer VM, to a console or to run one command in it.
    Boot(Box<boot::Arguments>),
    /// Tries the SVSM's rules against a dishonest L1, guest and hypervisor, on the emulator.
    Selftest(selftest::Arguments),
    /// Measures what SEV-SNP, the SVSM and nesting cost.
    #[command(subcommand)]
    Bench(Box<bench::Command>),
    /// Works with IGVM images.
    #[command(subcommand)]
    Image(image::Command),
    /// Runs an SEV-SNP command line for QEMU on the emulator.
    #[command(disable_help_flag = true)]
    Qemu {
        /// As qemu-system-x86_64 takes them, and --loader qemu|file.
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Checks what this machine lacks for the emulator and for hardware.
    Doctor(doctor::Arguments),
    /// Writes the files that scripts/package installs beside this program.
    #[command(hide = true)]
    Export(export::Arguments),
    /// Writes a file for a VMM that has given up its privileges.
    #[command(hide = true)]
    Transcribe { file: PathBuf },
}

fn run(command: Command) -> Outcome {
    match command {
        Command::Transcribe { file } => files::transcribe(&file),
        Command::Attest(command) => attest::run(*command),
        Command::Bench(command) => bench::run(*command),
        Command::Broker(command) => broker::run(*command),
        Command::Guest(command) => guest::run(command),
        Command::Boot(arguments) => boot::run(*arguments),
        Command::Confine(arguments) => confine::run(&arguments),
        Command::Container(command) => container::run(command),
        Command::Run(arguments) => run::run(*arguments),
        Command::Demo(arguments) => demo::run(arguments),
        Command::Export(arguments) => export::run(&arguments),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Qemu { arguments } => qemu::run(&arguments),
        Command::Selftest(arguments) => selftest::run(arguments),
        Command::Image(command) => image::run(command),
    }
}

fn main() -> ExitCode {
    let outcome = qemu::run_as_link().unwrap_or_else(|| run(Cli::parse().command));
    outcome.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}
