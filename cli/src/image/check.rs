//! `nsvsm image check`.

use super::digests::Digests;
use super::{Loader, parse_hex};
use crate::failure::{Failure, OrBadInput, Outcome};
use anyhow::Context;
use clap::Args;
use igvm_images::Plan;
use snp_abi::nested::MemoryMapPage;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(Args)]
pub struct Arguments {
    /// The IGVM file, or - for standard input.
    file: PathBuf,
    /// The launch digest that it must have: 96 hex digits, or release, debug or sample for a committed one.
    #[arg(long, value_name = "DIGEST")]
    expect: Option<String>,
    #[command(flatten)]
    loader: Loader,
}

enum Finding {
    Passed(String),
    NotChecked(&'static str),
    Failed(String),
}

pub fn run(arguments: &Arguments) -> Outcome {
    let expected = arguments.expect.as_deref().map(expected_digest).transpose()?;
    let plan = arguments.loader.plan(&arguments.file)?;
    let measurement = hex::encode(plan.measure());
    let mut findings = kvm(&plan);
    findings.extend(id_block(&plan, &measurement));
    findings.push(match expected {
        None => Finding::NotChecked("the launch digest: no --expect"),
        Some(expected) if expected == measurement => {
            Finding::Passed(format!("the launch digest is {expected}"))
        }
        Some(expected) => Finding::Failed(format!("the launch digest is {measurement}, not {expected}")),
    });
    for finding in &findings {
        match finding {
            Finding::Passed(text) => writeln!(io::stdout(), "ok           {text}"),
            Finding::NotChecked(text) => writeln!(io::stdout(), "not checked  {text}"),
            Finding::Failed(text) => writeln!(io::stdout(), "FAILED       {text}"),
        }?;
    }
    let failed = findings.iter().any(|finding| matches!(finding, Finding::Failed(_)));
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn expected_digest(text: &str) -> Result<String, Failure> {
    if let Ok(digest) = parse_hex::<48>(text) {
        return Ok(hex::encode(digest));
    }
    let mut committed = Digests::built_in()?.measurements;
    let names = committed.keys().cloned().collect::<Vec<_>>().join(", ");
    committed
        .remove(text)
        .with_context(|| format!("--expect takes 96 hex digits or one of: {names}"))
        .or_bad_input()
}

fn kvm(plan: &Plan) -> Vec<Finding> {
    if plan.pages.first().is_some_and(|page| page.contents().starts_with(&MemoryMapPage::TAG)) {
        return vec![Finding::NotChecked("KVM's constraints: the SVSM launches this nested guest")];
    }
    match plan.kvm_problems() {
        problems if problems.is_empty() => vec![Finding::Passed("it meets KVM's constraints".into())],
        problems => problems.into_iter().map(Finding::Failed).collect(),
    }
}

fn id_block(plan: &Plan, measurement: &str) -> Vec<Finding> {
    let Some(identity) = plan.identity() else {
        return vec![Finding::NotChecked("the ID block: there is none")];
    };
    let signed = hex::encode(identity.block.measurement);
    vec![
        match identity.verify() {
            Ok(()) => Finding::Passed(format!(
                "the ID block is signed by {}",
                hex::encode(identity.id_key_digest())
            )),
            Err(error) => Finding::Failed(error.to_string()),
        },
        match signed == measurement {
            true => Finding::Passed("the ID block is for this image".into()),
            false => Finding::Failed(format!(
                "the ID block is for {signed}, but the launch digest is {measurement}"
            )),
        },
    ]
}
