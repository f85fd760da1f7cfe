//! `nsvsm image`: commands on IGVM files.

mod build;
mod causes;
mod check;
mod command_line;
mod diff;
mod digests;
mod explain;
mod inspect;
mod launch;
mod linux;
mod loader;
mod measure;
mod ovmf;
mod sign;

pub(crate) use launch::LaunchOptions;
pub(crate) use loader::LoaderOptions;
pub(crate) use ovmf::BootOptions;

use crate::failure::Outcome;
use clap::Subcommand;

#[derive(Subcommand)]
pub enum Command {
    /// Builds the SVSM's image from a recipe, a Linux guest's from a job, or a cooperating guest's from its executable.
    Build(build::Arguments),
    /// Shows an IGVM file's platforms, policy, ID block and layout.
    Inspect(inspect::Arguments),
    /// Prints the SEV-SNP launch digest of an IGVM file or a plain OVMF in hex.
    Measure(measure::Arguments),
    /// Names the first page or field in which two launches differ. Exits with 1 if digest or policy does.
    Diff(diff::Arguments),
    /// Makes an ID block for an IGVM file or a plain OVMF, signed with the owner's key.
    Sign(sign::Arguments),
    /// Checks an IGVM file against QEMU's and KVM's constraints, its ID block, and an expected digest and policy.
    Check(check::Arguments),
    /// Builds the shipped images and compares them with the digests in the source tree.
    Digests(digests::Arguments),
}

pub fn run(command: Command) -> Outcome {
    match command {
        Command::Build(arguments) => build::run(&arguments),
        Command::Inspect(arguments) => inspect::run(&arguments),
        Command::Measure(arguments) => measure::run(&arguments),
        Command::Diff(arguments) => diff::run(&arguments),
        Command::Sign(arguments) => sign::run(&arguments),
        Command::Check(arguments) => check::run(&arguments),
        Command::Digests(arguments) => digests::run(&arguments),
    }
}
