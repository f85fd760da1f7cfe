//! `nsvsm image diff`.

use super::LaunchOptions;
use crate::failure::{Outcome, exit_with};
use clap::Args;
use std::io::{self, Write};
use std::path::PathBuf;

#[derive(Args)]
pub struct Arguments {
    /// An IGVM file or a plain OVMF, or - for standard input.
    first: PathBuf,
    /// The file to compare it with.
    second: PathBuf,
    #[command(flatten)]
    launch: LaunchOptions,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let [first, second] = arguments.launch.pair([&arguments.first, &arguments.second])?;
    let difference = first.first_difference(&second);
    let mut out = io::stdout();
    match &difference {
        None => writeln!(out, "The launch digests are equal: {}", hex::encode(first.measure()))?,
        Some(difference) => {
            writeln!(out, "first   {}", hex::encode(first.measure()))?;
            writeln!(out, "second  {}", hex::encode(second.measure()))?;
            writeln!(out, "They part at {difference}")?;
        }
    }
    let same_policy = first.policy == second.policy;
    if !same_policy {
        let a = first.policy.0;
        let b = second.policy.0;
        writeln!(out, "The policies, which are not part of the digest, differ: {a:#x} and {b:#x}")?;
    }
    exit_with(difference.is_some() || !same_policy)
}
