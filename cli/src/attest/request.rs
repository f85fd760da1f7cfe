//! `nsvsm attest request`.

use super::load;
use crate::failure::Outcome;
use crate::files::Output;
use clap::Args;
use nsvsm_attest::request::{self, Interface};
use nsvsm_attest::{Evidence, Link, parse_report_data};
use std::path::PathBuf;

#[derive(Args)]
pub struct Arguments {
    /// The relying party's challenge. Zeros fill 64 bytes [default: random].
    #[arg(long, value_name = "HEX", value_parser = parse_report_data)]
    nonce: Option<[u8; 64]>,
    /// The kernel interface to use [default: configfs if it is mounted].
    #[arg(long, value_name = "INTERFACE")]
    via: Option<Interface>,
    /// In L1: adds a quote of the TPM and the event log, which show what L1 booted.
    #[arg(long, conflicts_with = "via")]
    tpm: bool,
    /// With --tpm: adds them to this evidence of a nested guest or a container, in place of L1's own.
    #[arg(long, value_name = "FILE", requires = "tpm", conflicts_with = "nonce")]
    add_to: Option<PathBuf>,
    /// Where to write the evidence; - is standard output.
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let output = Output::new(&arguments.output)?;
    let mut evidence = match &arguments.add_to {
        Some(path) => load(path, Evidence::parse)?,
        None => request::evidence(&arguments.nonce.map_or_else(request::random_nonce, Ok)?, arguments.via)?,
    };
    if arguments.tpm {
        evidence = request::with_quote(evidence)?;
    }
    let first = &evidence.links()[0];
    if let Link::Report { report, .. } = first {
        eprintln!("note: this is a single report at VMPL{}, with no anchor and no chain", report.vmpl);
    }
    if first.certificates().is_empty() {
        eprintln!("note: the host supplied no certificates; `nsvsm attest fetch` gets them");
    }
    Ok(output.write(evidence.to_json().as_bytes())?)
}
