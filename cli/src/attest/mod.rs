//! `nsvsm attest`: collecting, reading and verifying evidence.

mod connect;
mod fetch;
mod policy;
mod request;
mod trust;
mod verify;

pub use trust::Trust;

use crate::failure::{Failure, OrBadInput, Outcome};
use crate::files;
use anyhow::Context;
use clap::Subcommand;
use nsvsm_attest::{Evidence, InputError, MAX_INPUT_SIZE, Unverified, unreadable_json};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

#[derive(Subcommand)]
pub enum Command {
    /// Verifies evidence, a container's receipt or a single report, offline.
    Verify(verify::Arguments),
    /// Prints the fields of evidence or of a single report, without verifying anything.
    Show {
        /// Evidence, or a report: bare, or as go-sev-guest, Trustee, Azure and others write it; - for standard input.
        file: PathBuf,
        /// Prints JSON.
        #[arg(long)]
        json: bool,
    },
    /// Writes a policy that expects the given images or app, or what a known-good report is of.
    Policy(policy::Arguments),
    /// Collects the evidence of the guest that it runs in.
    Request(request::Arguments),
    /// Gets a report's certificates and revocation list from AMD's key service.
    Fetch(fetch::Arguments),
    /// Opens a channel that ends inside a verified container, for the standard streams or a local port.
    Connect(connect::Arguments),
}

pub fn run(command: Command) -> Outcome {
    match command {
        Command::Verify(arguments) => explained(verify::run(&arguments), arguments.json),
        Command::Show { file, json } => explained(show(&file, json), json),
        Command::Policy(arguments) => policy::run(&arguments),
        Command::Request(arguments) => request::run(&arguments),
        Command::Fetch(arguments) => fetch::run(&arguments),
        Command::Connect(arguments) => connect::run(&arguments),
    }
}

fn show(file: &Path, json: bool) -> Outcome {
    let evidence = load(file, Evidence::parse)?;
    print(&if json { Unverified::of(&evidence).to_json() } else { Unverified::of(&evidence).to_string() })
}

/// Whoever asked for JSON gets it for unreadable input too.
fn explained(outcome: Outcome, json: bool) -> Outcome {
    if let (Err(Failure::BadInput(error)), true) = (&outcome, json) {
        print(&unreadable_json(&format!("{error:#}")))?;
    }
    outcome
}

/// Reads a file and parses it. An error names the file.
fn load<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T, InputError>) -> Result<T, Failure> {
    let bytes = files::read(path, MAX_INPUT_SIZE as u64)?;
    parse(&bytes).or_cannot("read", path)
}

fn print(text: &str) -> Outcome {
    Ok(io::stdout().write_all(text.as_bytes()).context("cannot write the output")?)
}
