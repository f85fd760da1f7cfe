//! `nsvsm attest verify`.

use super::{Trust, load, print};
use crate::failure::{Failure, OrBadInput, Outcome, bad_input, exit_with};
use crate::files;
use anyhow::Context;
use clap::Args;
use container_abi::{Digester, Stream};
use nsvsm_attest::{Evidence, Policy, parse_report_data, parse_time};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

#[derive(Args)]
pub struct Arguments {
    /// Evidence, or a report: bare, or as go-sev-guest, Trustee, Azure and others write it; - for standard input.
    file: PathBuf,
    /// What each level must be: a policy file or a CoRIM. `nsvsm attest policy` writes one.
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// The launch measurement that the last link must have, on top of the policy.
    #[arg(long, value_name = "HEX")]
    measurement: Option<String>,
    /// The challenge that the last link must answer, on top of the policy. Zeros fill 64 bytes.
    #[arg(long, value_name = "HEX")]
    report_data: Option<String>,
    /// Demands a container's receipt, with this file as the run's standard input.
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// Demands a receipt, with this file as the run's standard output.
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Demands a receipt, with this file as the run's standard error.
    #[arg(long, value_name = "FILE")]
    errors: Option<PathBuf>,
    /// Demands a receipt, with this exit status. Without this option a receipt must have the status 0.
    #[arg(long, value_name = "N")]
    status: Option<String>,
    #[command(flatten)]
    trust: Trust,
    /// Judges dates as of this UTC time, such as 2025-06-01 or 2025-06-01T12:00:00Z [default: now].
    #[arg(long, value_name = "DATE")]
    at: Option<String>,
    /// Accepts a last link that allows debugging, which keeps nothing from whoever launched it.
    #[arg(long)]
    allow_debug: bool,
    /// Waives the need for an identity: the last link may be any software, though never any SVSM or container guest.
    #[arg(long)]
    any_measurement: bool,
    /// Waives the need for a container's identity: it may be anybody's app.
    #[arg(long)]
    any_host_data: bool,
    /// Waives the need for a challenge: the evidence may be a replay.
    #[arg(long)]
    any_challenge: bool,
    /// Waives the TCB floors from AMD's bulletins: the firmware may have known flaws.
    #[arg(long)]
    any_tcb: bool,
    /// Prints the verdict as JSON, even if an input cannot be read.
    #[arg(long)]
    pub json: bool,
}

impl Arguments {
    fn files(&self) -> impl Iterator<Item = &PathBuf> {
        let optional = [&self.policy, &self.input, &self.output, &self.errors].into_iter().flatten();
        optional.chain(self.trust.files()).chain([&self.file])
    }
}

pub fn run(arguments: &Arguments) -> Outcome {
    if arguments.files().filter(|path| files::is_standard(path)).count() > 1 {
        return bad_input("only one file can be -, since standard input is read once");
    }
    let evidence = load(&arguments.file, Evidence::parse)?;
    let now = value("--at", &arguments.at, parse_time)?.unwrap_or_else(SystemTime::now);
    match arguments.trust.verifier(now)?.verify(&evidence, &policy(arguments)?) {
        Ok(verified) => print(&if arguments.json { verified.to_json() } else { verified.to_string() }),
        Err(refusal) => {
            print(&if arguments.json { refusal.to_json() } else { refusal.to_string() })?;
            exit_with(1)
        }
    }
}

fn policy(arguments: &Arguments) -> Result<Policy, Failure> {
    let mut policy = match &arguments.policy {
        Some(path) => load(path, Policy::parse)?,
        None => Policy::default(),
    };
    if let Some(measurement) = value("--measurement", &arguments.measurement, text::hex)? {
        policy = policy.expect_measurement(measurement);
    }
    if let Some(data) = value("--report-data", &arguments.report_data, parse_report_data)? {
        policy = policy.expect_report_data(data);
    }
    if let Some(status) = value("--status", &arguments.status, parse_status)? {
        policy = policy.expect_status(status);
    }
    // These come last, so that no other mistake waits for a large file.
    if let Some(path) = &arguments.input {
        policy = policy.expect_input(stream(path)?);
    }
    if let Some(path) = &arguments.output {
        policy = policy.expect_output(stream(path)?);
    }
    if let Some(path) = &arguments.errors {
        policy = policy.expect_errors(stream(path)?);
    }
    let waivers = [
        arguments.allow_debug.then_some(Policy::allow_debug as fn(Policy) -> Policy),
        arguments.any_measurement.then_some(Policy::any_measurement),
        arguments.any_host_data.then_some(Policy::any_host_data),
        arguments.any_challenge.then_some(Policy::any_challenge),
        arguments.any_tcb.then_some(Policy::any_tcb),
    ];
    Ok(waivers.into_iter().flatten().fold(policy, |policy, waive| waive(policy)))
}

fn stream(path: &Path) -> Result<Stream, Failure> {
    let mut digester = Digester::default();
    files::copy_to(path, &mut digester)?;
    Ok(digester.finish())
}

fn parse_status(text: &str) -> anyhow::Result<u8> {
    text.parse().ok().context("expected an exit status from 0 to 255")
}

/// Reads an option here and not in clap, so that `--json` can report a bad value.
fn value<T, E: Into<anyhow::Error>>(
    option: &str,
    text: &Option<String>,
    parse: fn(&str) -> Result<T, E>,
) -> Result<Option<T>, Failure> {
    text.as_deref()
        .map(parse)
        .transpose()
        .map_err(|error| error.into().context(format!("cannot read {option}")))
        .or_bad_input()
}
