//! `nsvsm run`: from a container image to a verified receipt.

mod proof;
mod tap;

use crate::boot::{self, Profile};
use crate::container::input::{self, Valve};
use crate::container::options::{AppOptions, RunOptions};
use crate::container::supervise::{self, say};
use crate::failure::{OrBadInput, Outcome, exit_with};
use crate::files::{self, Log, Output};
use anyhow::anyhow;
use artifacts::Scratch;
use clap::Args;
use container_abi::Statement;
use container_run::{Finished, Kind, Progress, Settings, Streams};
use igvm_images::Plan;
use proof::{LOG_FILE, Proof, Subject};
use std::ffi::OsString;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;
use tap::Tally;
use vm::{ContainerVm, Parts};

/// That of a process that SIGPIPE has ended.
const READER_LEFT: u8 = 141;

#[derive(Args)]
pub struct Arguments {
    /// oci-archive:FILE, docker-archive:FILE, an OCI layout, an image in a registry, a folder, one executable, or a
    /// built app.
    source: OsString,
    /// What runs the VM that is booted for the app, unless this is one already [default: standard, or nested for a
    /// keyed app].
    #[arg(long, value_enum, value_name = "PROFILE")]
    host: Option<Profile>,
    /// Keeps the app, the SVSM's image, the policy, the receipt and the emulator's root in this folder.
    #[arg(short, long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Prints no progress, so that standard error is the workload's alone.
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    options: RunOptions,
    #[command(flatten)]
    app: AppOptions,
}

pub fn run(arguments: Arguments) -> Outcome {
    supervise::as_docker_does(perform(&arguments))
}

fn perform(arguments: &Arguments) -> Outcome {
    let &Arguments { quiet, .. } = arguments;
    let is_in_l1 = !matches!(nested_host::platform_status(), Err(nested_host::Error::NoDriver));
    let subject = Subject::find(&arguments.source, &arguments.app, arguments.out.as_deref())?;
    let settings = arguments.options.settings()?;
    settings.publish.iter().try_for_each(|publish| publish.listen().map(drop))?;
    let [input, output, errors] = supervise::standard_files()?;
    [&input, &output].into_iter().try_for_each(files::protect_stream)?;
    let scratch = Scratch::new("app")?;
    let folder = arguments.out.as_deref().unwrap_or(scratch.path());
    let _lock = arguments.out.as_deref().map(files::folder).transpose()?;
    let log = Output::new(&folder.join(LOG_FILE))?;

    let svsm = Parts::outer_image()?;
    let parts = (!is_in_l1).then(boot::open_parts).transpose()?;
    let mut emulator = parts.as_ref().map(|parts| parts.emulator(Plan::from_igvm(&svsm)?)).transpose()?;
    let root = emulator
        .as_ref()
        .map_or_else(Parts::emulator_root, |emulator| Ok(Some(emulator.root_pem().into())))?;
    let proof = Proof::write(folder, subject, (&arguments.app, &settings.publish), &svsm, root, quiet)?;
    let app = &proof.app;
    settings.check(app).or_bad_input()?;
    if let Some(emulator) = &mut emulator {
        emulator.options.nested =
            Profile::is_nested(arguments.host, app.kind == Kind::Keyed).or_bad_input()?;
    }
    if arguments.out.is_some() {
        proof.take_in_app()?;
    }

    let takes_input = app.initdata.description().stdin;
    if !takes_input && input.metadata().is_ok_and(|facts| facts.is_file() && facts.len() > 0) {
        say(quiet, "note: the workload's standard input is empty without --stdin");
    }
    let (input, valve) = input::open(input, arguments.out.is_some());
    let tallies: [Tally; 3] = Default::default();
    let streams =
        Streams { input: tallies[0].tap(input), outputs: [tallies[1].tap(output), tallies[2].tap(errors)] };
    let report = reporter(quiet || !takes_input, valve.clone());
    let signals = supervise::catch_signals()?;
    let ending = match parts.as_ref().zip(emulator) {
        Some((parts, emulator)) => {
            let log = Log::start(log)?;
            say(quiet, "Booting the SVSM, L1 and the container's guest on the emulator");
            ContainerVm { emulator, app, settings: &settings, log: Box::new(&log) }
                .run(parts, streams, signals, report)
        }
        None => {
            say(quiet, "Booting the container's guest");
            let mut record = supervise::record(app, &settings, None, false)?;
            supervise::supervise(app, &settings, &mut record, streams, signals, |progress, _| {
                report(progress)
            })
        }
    };
    if tallies.iter().any(Tally::is_broken) {
        return exit_with(READER_LEFT);
    }
    if let Ok(Finished { status, receipt: Ok(receipt), .. }) = &ending {
        // Before the hash is taken, since more input may still come.
        let has_ended = valve.has_ended();
        let was_cut = valve.was_cut();
        let verified = proof.verify(receipt, |policy| {
            let [input, output, errors] = tallies.each_ref().map(Tally::sum);
            let policy = policy.expect_report_data(settings.challenge).expect_status(*status);
            policy.expect_input(input).expect_output(output).expect_errors(errors)
        })?;
        // L1 could leave input where it is, or have it cut by saying too soon that the workload has ended.
        let ended_first =
            matches!(verified.container(), Some((_, Statement::Receipt(run))) if run.ended_first);
        if takes_input && !(has_ended && (ended_first || !was_cut)) {
            return Err(anyhow!(
                "do not trust this run's output: the workload was given only part of the input"
            )
            .into());
        }
        let how = if proof.is_emulated() { " (emulated)" } else { "" };
        say(
            quiet,
            &format!("Verified{how}: this app turned this input into this output, with status {status}."),
        );
        say(quiet, &advice(&proof, arguments.out.is_some(), &settings, *status));
    }
    supervise::conclude(&ending, arguments.out.is_some())
}

/// Follows the run, and says why it goes on after the workload.
fn reporter(quiet: bool, input: Valve) -> impl Fn(Progress) + Send {
    move |progress| {
        input.note(progress);
        if progress == Progress::Exited {
            let input = input.clone();
            thread::spawn(move || {
                thread::sleep(Duration::from_secs(5));
                say(
                    quiet || input.has_ended(),
                    "The workload has ended. Its receipt waits for the end of the input",
                );
            });
        }
    }
}

fn advice(proof: &Proof, is_kept: bool, settings: &Settings, status: u8) -> String {
    if !is_kept {
        return "To keep the receipt, add --out DIR.".into();
    }
    let length = settings.challenge.iter().rposition(|&byte| byte != 0).unwrap_or(0) + 1;
    let challenge = hex::encode(&settings.challenge[..length]);
    let input = if proof.app.initdata.description().stdin { " --input FILE" } else { "" };
    let status = if status == 0 { String::new() } else { format!(" --status {status}") };
    format!(
        "To verify it again:\n  {} --report-data {challenge}{input} --output FILE{status}",
        proof.command()
    )
}
