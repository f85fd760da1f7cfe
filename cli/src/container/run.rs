//! `nsvsm container run`.

use super::options::RunOptions;
use super::{detach, input, manage, supervise};
use crate::failure::{OrBadInput, Outcome};
use crate::files::{self, Output};
use anyhow::Context;
use clap::Args;
use container_run::records::{LOG_FILES, Phase, RECEIPT_FILE, parse_name};
use container_run::{App, Progress, Streams};
use std::fs::File;
use std::io::IsTerminal;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

#[derive(Args)]
pub struct Arguments {
    /// The folder that `nsvsm container build` wrote.
    app: PathBuf,
    /// What `list`, `logs` and `stop` call it [default: random].
    #[arg(long, value_parser = parse_name)]
    name: Option<String>,
    /// Prints its name once the workload has started, and leaves it running. Its output goes to `logs`.
    #[arg(short, long)]
    detach: bool,
    /// With --detach, prints JSON.
    #[arg(long, requires = "detach")]
    json: bool,
    /// Writes the receipt, if the run comes to its own end.
    #[arg(long, value_name = "FILE")]
    receipt: Option<PathBuf>,
    #[command(flatten)]
    options: RunOptions,
}

pub fn run(arguments: &Arguments) -> Outcome {
    supervise::as_docker_does(if arguments.detach && !detach::is_child() {
        detach::start()
    } else {
        serve(arguments)
    })
}

fn serve(Arguments { app: folder, name, detach, json, receipt, options }: &Arguments) -> Outcome {
    let receipt_file = receipt.as_deref().map(Output::new).transpose()?;
    let app = App::open(folder).or_cannot("run", folder)?;
    let settings = options.settings()?;
    settings.check(&app).or_bad_input()?;
    App::FILES.iter().try_for_each(|name| files::protect(&folder.join(name)))?;
    let [mut input, mut output, mut errors] = supervise::standard_files()?;
    files::protect_stream(&input)?;
    nested_host::platform_status().context("outside L1, `nsvsm run` boots one for the app")?;

    let signals = supervise::catch_signals()?;
    let mut record = supervise::record(&app, &settings, name.as_deref(), *detach)?;
    receipt_file.as_ref().map(Output::clear).transpose()?;
    if *detach {
        let log = |name| {
            File::options().append(true).create(true).mode(0o600).open(record.state().folder().join(name))
        };
        output = log(LOG_FILES[0])?;
        errors = log(LOG_FILES[1])?;
        if input.is_terminal() {
            input = File::open("/dev/null")?;
        }
    }
    let (input, valve) = input::open(input, receipt.is_some() || *detach);
    let streams = Streams { input: Box::new(input), outputs: [Box::new(output), Box::new(errors)] };
    let mut ending =
        supervise::supervise(&app, &settings, &mut record, streams, signals, |progress, state| {
            if *detach && progress == Progress::Started {
                detach::release(&if *json {
                    format!("{:#}", manage::to_json(state))
                } else {
                    state.name.clone()
                });
            }
            valve.note(progress);
        });

    if let Some(text) = ending.as_ref().ok().and_then(|finished| finished.receipt.as_deref().ok()) {
        let kept = detach.then(|| record.save(RECEIPT_FILE, text.as_bytes()));
        let written = receipt_file.map(|file| file.write(text.as_bytes()));
        if let Some(error) = kept.into_iter().chain(written).find_map(Result::err) {
            ending = Err(error.into());
        }
    }
    let (status, message) = supervise::verdict(&ending);
    record.update(|state| {
        state.phase = Phase::Exited;
        state.status = Some(status);
        state.message = message;
    })?;
    supervise::conclude(&ending, receipt.is_some())
}
