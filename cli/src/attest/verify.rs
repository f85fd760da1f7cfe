//! `nsvsm attest verify`.

use super::{emit, load};
use crate::failure::{Failure, Outcome};
use clap::Args;
use nsvsm_attest::{Evidence, Measurement, Policy, Verifier};
use nsvsm_attest::{parse_measurement, parse_report_data, parse_time};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::SystemTime;

#[derive(Args)]
pub struct Arguments {
    /// Evidence, or a report as raw bytes, hex, base64 or Azure's HCL wrapper; - for standard input.
    file: PathBuf,
    /// Certificates to use but not to trust: DER, PEM, or a GHCB certificate table. May be repeated.
    #[arg(long, value_name = "FILE")]
    cert: Vec<PathBuf>,
    /// What each level must be. `nsvsm attest policy` writes one.
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// The launch measurement that the last link must have, on top of the policy.
    #[arg(long, value_name = "HEX", value_parser = parse_measurement)]
    measurement: Option<Measurement>,
    /// The report data or nonce that the last link must have, on top of the policy. Zeros fill 64 bytes.
    #[arg(long, value_name = "HEX", value_parser = parse_report_data)]
    report_data: Option<[u8; 64]>,
    /// A root to trust as well as AMD's, such as the emulator's. May be repeated.
    #[arg(long, value_name = "FILE")]
    trust_root: Vec<PathBuf>,
    /// A revocation list, DER or PEM. May be repeated.
    #[arg(long, value_name = "FILE")]
    crl: Vec<PathBuf>,
    /// Judges dates as of this UTC time, such as 2025-06-01 or 2025-06-01T12:00:00Z [default: now].
    #[arg(long, value_name = "DATE", value_parser = parse_time)]
    at: Option<SystemTime>,
    /// Accepts a last link that allows debugging, which keeps nothing from its host.
    #[arg(long)]
    allow_debug: bool,
    /// Prints the verdict as JSON.
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let evidence = load(&arguments.file, Evidence::parse)?;
    match verifier(arguments)?.verify(&evidence, &policy(arguments)?) {
        Ok(verified) => emit(None, &if arguments.json { verified.to_json() } else { verified.to_string() }),
        Err(refusal) => {
            emit(None, &if arguments.json { refusal.to_json() } else { refusal.to_string() })?;
            Ok(ExitCode::FAILURE)
        }
    }
}

fn verifier(arguments: &Arguments) -> Result<Verifier, Failure> {
    let mut verifier = Verifier::new(arguments.at.unwrap_or_else(SystemTime::now));
    for path in &arguments.trust_root {
        verifier = load(path, |bytes| verifier.trust_root(bytes))?;
    }
    for path in &arguments.cert {
        verifier = load(path, |bytes| verifier.certificates(bytes))?;
    }
    for path in &arguments.crl {
        verifier = load(path, |bytes| verifier.revocation_list(bytes))?;
    }
    Ok(verifier)
}

fn policy(arguments: &Arguments) -> Result<Policy, Failure> {
    let mut policy = match &arguments.policy {
        Some(path) => load(path, Policy::parse)?,
        None => Policy::default(),
    };
    if let Some(measurement) = arguments.measurement {
        policy = policy.expect_measurement(measurement);
    }
    if let Some(data) = arguments.report_data {
        policy = policy.expect_report_data(data);
    }
    Ok(if arguments.allow_debug { policy.allow_debug() } else { policy })
}
