//! `nsvsm attest`: collecting, reading and verifying evidence.

mod fetch;
mod request;
mod verify;

use crate::failure::{Failure, OrBadInput, Outcome};
use crate::files;
use anyhow::Context;
use clap::Subcommand;
use igvm_images::{MAX_FILE_SIZE, Plan};
use nsvsm_attest::{Evidence, InputError, MAX_INPUT_SIZE, MAX_LINKS, Policy, parse_report_data};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

#[derive(Subcommand)]
pub enum Command {
    /// Verifies evidence or a single report, offline.
    Verify(verify::Arguments),
    /// Prints the fields of evidence or of a single report, without verifying anything.
    Show {
        /// Evidence, or a report as raw bytes, hex, base64 or Azure's HCL wrapper; - for standard input.
        file: PathBuf,
        /// Prints JSON.
        #[arg(long)]
        json: bool,
    },
    /// Writes a starting policy that expects the given images.
    Policy {
        /// IGVM files from the hardware down: the SVSM's, then the nested guest's.
        #[arg(value_name = "IMAGE", required = true, num_args = 1..=MAX_LINKS)]
        images: Vec<PathBuf>,
        /// Also expects this nonce, in the anchor and as the last level's report data.
        #[arg(long, value_name = "HEX", value_parser = parse_report_data)]
        nonce: Option<[u8; 64]>,
        /// Where to write the policy [default: standard output].
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Collects the evidence of the guest that it runs in.
    Request(request::Arguments),
    /// Gets a report's certificates and revocation list from AMD's key service.
    Fetch(fetch::Arguments),
}

pub fn run(command: Command) -> Outcome {
    match command {
        Command::Verify(arguments) => verify::run(&arguments),
        Command::Show { file, json } => {
            let evidence = load(&file, Evidence::parse)?;
            emit(None, &if json { evidence.show().to_json() } else { evidence.show().to_string() })
        }
        Command::Policy { images, nonce, output } => {
            let mut plans = images.iter().map(|image| read_plan(image)).collect::<Result<Vec<_>, _>>()?;
            let measurements: Vec<_> = plans.iter().map(Plan::measure).collect();
            let is_keyed = plans.pop().is_some_and(|last| nested_host::Image::from_plan(last).is_err());
            let template = if is_keyed { Policy::keyed_template } else { Policy::template };
            emit(output.as_deref(), &template(&measurements, nonce.as_ref()))
        }
        Command::Request(arguments) => request::run(&arguments),
        Command::Fetch(arguments) => fetch::run(&arguments),
    }
}

fn read_plan(image: &Path) -> Result<Plan, Failure> {
    let plan = Plan::from_igvm(&files::read(image, MAX_FILE_SIZE)?);
    plan.with_context(|| format!("cannot measure {}", image.display())).or_bad_input()
}

/// Reads a file and parses it. An error names the file.
fn load<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T, InputError>) -> Result<T, Failure> {
    let bytes = files::read(path, MAX_INPUT_SIZE as u64)?;
    parse(&bytes).with_context(|| format!("cannot read {}", path.display())).or_bad_input()
}

/// Writes to a file, or to standard output.
fn emit(path: Option<&Path>, text: &str) -> Outcome {
    match path.filter(|&path| path != "-") {
        Some(path) => files::write(path, text.as_bytes())?,
        None => io::stdout().write_all(text.as_bytes()).context("cannot write the output")?,
    }
    Ok(ExitCode::SUCCESS)
}
