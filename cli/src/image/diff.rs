//! `nsvsm image diff`.

use super::LaunchOptions;
use super::command_line::{CommandLines, Line};
use super::measure::type_name;
use crate::document::{Document, Format, Hex};
use crate::failure::{Outcome, exit_with};
use clap::Args;
use igvm_images::{Change, Difference, Plan, PlannedPage, Structure};
use serde::Serialize;
use std::fmt;
use std::path::PathBuf;

#[derive(Args)]
pub struct Arguments {
    /// An IGVM file or a plain OVMF, or - for standard input.
    first: PathBuf,
    /// The file to compare it with.
    second: PathBuf,
    #[command(flatten)]
    launch: LaunchOptions,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Comparison {
    /// In both digest and policy.
    equal: bool,
    first: Side,
    second: Side,
    difference: Option<Parting>,
}

impl Document for Comparison {
    const FORMAT: &str = "nested-svsm-diff";
}

#[derive(Serialize)]
struct Side {
    measurement: String,
    policy: Hex,
    #[serde(flatten)]
    lines: CommandLines,
}

#[derive(Serialize)]
struct Parting {
    step: usize,
    pages: [Option<Page>; 2],
    change: Option<Values>,
    message: String,
}

#[derive(Serialize)]
struct Page {
    address: Hex,
    r#type: &'static str,
}

#[derive(Serialize)]
struct Values {
    structure: &'static str,
    field: Option<String>,
    offset: Hex,
    values: [Hex; 2],
    other_bytes: usize,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let [first, second] = arguments.launch.pair([&arguments.first, &arguments.second])?;
    let difference = first.first_difference(&second).map(parting);
    let equal = difference.is_none() && first.policy == second.policy;
    arguments.format.print(&Comparison { equal, first: side(&first), second: side(&second), difference })?;
    exit_with(!equal)
}

fn side(plan: &Plan) -> Side {
    Side {
        measurement: hex::encode(plan.measure()),
        policy: Hex(plan.policy.0),
        lines: CommandLines::of(plan),
    }
}

fn parting(difference: Difference) -> Parting {
    let page = |page: PlannedPage| Page { address: Hex(page.frame.start().0), r#type: type_name(&page) };
    Parting {
        step: difference.step,
        change: difference.change().map(values),
        message: difference.to_string(),
        pages: difference.pages.map(|side| side.map(page)),
    }
}

fn values(Change { structure, field, offset, values, other_bytes }: Change) -> Values {
    let structure = match structure {
        Structure::Vmsa => "vmsa",
        Structure::BootParameters => "boot-parameters",
        Structure::Page => "page",
    };
    Values { structure, field, offset: Hex(offset as u64), values: values.map(Hex), other_bytes }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { first, second, .. } = self;
        match &self.difference {
            None => writeln!(f, "The launch digests are equal: {}", first.measurement)?,
            Some(Parting { message, .. }) => {
                writeln!(f, "first   {}\nsecond  {}", first.measurement, second.measurement)?;
                writeln!(f, "They part at {message}")?;
            }
        }
        let sides = [&first.lines, &second.lines];
        for (which, lines) in [
            ("command lines", sides.map(|side| &side.command_line)),
            ("command lines for dedicated vCPUs", sides.map(|side| &side.dedicated_command_line)),
        ] {
            if lines[0] != lines[1] {
                let [a, b] = lines.map(|line| line.as_ref().map_or("(none)".into(), Line::to_string));
                writeln!(f, "The {which} differ:\nfirst   {a}\nsecond  {b}")?;
            }
        }
        if first.policy != second.policy {
            let [a, b] = [first, second].map(|side| side.policy);
            writeln!(f, "The policies, which are not part of the digest, differ: {a} and {b}")?;
        }
        Ok(())
    }
}
