//! `nsvsm container inspect`.

use super::manage;
use crate::document::Format;
use crate::failure::{OrBadInput, Outcome};
use clap::Args;
use container_abi::Initdata;
use container_run::records::{self, State};
use container_run::{App, Kind};
use nsvsm_attest::{describe, describe_json};
use serde_json::json;
use std::io::{self, Write};
use std::path::PathBuf;

#[derive(Args)]
pub struct Arguments {
    /// A built app's folder, or in L1 the name of a container.
    #[arg(value_name = "APP|NAME")]
    subject: PathBuf,
    #[command(flatten)]
    format: Format,
}

pub fn run(Arguments { subject, format }: &Arguments) -> Outcome {
    let name = subject.to_str().and_then(|name| records::parse_name(name).ok());
    if let Some(name) = name.filter(|name| records::exists(name)) {
        let state = records::find(&name)?;
        return print(&Initdata::parse(state.initdata.clone())?, state.kind, Some(&state), format);
    }
    let app = App::open(subject).or_cannot("inspect", subject)?;
    print(&app.initdata, app.kind, None, format)
}

pub fn print(initdata: &Initdata, kind: Kind, state: Option<&State>, format: &Format) -> Outcome {
    let mut out = io::stdout().lock();
    if format.json {
        let container = state.map(manage::to_json);
        let facts =
            json!({ "version": 1, "kind": kind, "app": describe_json(initdata), "container": container });
        return Ok(writeln!(out, "{facts:#}")?);
    }
    if let Some(state) = state {
        manage::print_table(&mut out, std::slice::from_ref(state))?;
        state.message.iter().try_for_each(|message| writeln!(out, "{message}"))?;
        manage::receipt(state)
            .iter()
            .try_for_each(|path| writeln!(out, "Its receipt is {}", path.display()))?;
        writeln!(out)?;
    }
    Ok(write!(out, "An app for a {} guest.\n{}", kind.name(), describe(initdata))?)
}
