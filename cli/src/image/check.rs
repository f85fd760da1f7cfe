//! `nsvsm image check`.

use super::{LoaderOptions, build};
use crate::document::{Document, Format, Hex};
use crate::failure::{Failure, OrBadInput, Outcome, exit_with};
use anyhow::Context;
use clap::Args;
use igvm_images::DEFAULT_POLICY;
use serde::Serialize;
use snp_abi::report::GuestPolicy;
use std::fmt;
use std::path::PathBuf;
use vm::Digests;
use vm::image::{Finding, Status, check};

#[derive(Args)]
pub struct Arguments {
    /// The IGVM file, or - for standard input.
    file: PathBuf,
    /// The launch digest that it must have: 96 hex digits, or a committed one such as release, debug or sample.
    #[arg(long, value_name = "DIGEST")]
    expect: Option<String>,
    /// The guest policy that it must have, in hex [default with --expect: the committed one, else 0x30000].
    #[arg(long, value_name = "POLICY", value_parser = build::policy)]
    policy: Option<GuestPolicy>,
    #[command(flatten)]
    loader: LoaderOptions,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Checked {
    passed: bool,
    measurement: String,
    expected_measurement: Option<String>,
    policy: Hex,
    expected_policy: Option<Hex>,
    findings: Vec<Finding>,
}

impl Document for Checked {
    const FORMAT: &str = "nested-svsm-check";
}

pub fn run(arguments: &Arguments) -> Outcome {
    let (digest, policy) = arguments.expect.as_deref().map(expected).transpose()?.unzip();
    let policy = arguments.policy.or(policy);
    let loader = arguments.loader.loader;
    let launches = arguments.loader.launches(&arguments.file)?;
    let plan = launches.plan(loader);
    let findings = check(&launches, loader, digest, policy);
    let checked = Checked {
        passed: findings.iter().all(|finding| finding.status != Status::Failed),
        measurement: hex::encode(plan.measure()),
        expected_measurement: digest.map(hex::encode),
        policy: Hex(plan.policy.0),
        expected_policy: policy.map(|policy| Hex(policy.0)),
        findings,
    };
    arguments.format.print(&checked)?;
    exit_with(!checked.passed)
}

fn expected(text: &str) -> Result<([u8; 48], GuestPolicy), Failure> {
    let committed = Digests::built_in()?;
    let names = committed.names().collect::<Vec<_>>().join(", ");
    let found = text::hex(text).ok().map(|digest| (digest, DEFAULT_POLICY)).or(committed.get(text));
    found.with_context(|| format!("--expect takes 96 hex digits or one of: {names}")).or_bad_input()
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.findings.iter().try_for_each(|Finding { status, message, .. }| {
            let mark = match status {
                Status::Passed => "ok",
                Status::Needs => "host",
                Status::Skipped => "not checked",
                Status::Failed => "FAILED",
            };
            writeln!(f, "{mark:<12} {message}")
        })
    }
}
