//! `nsvsm run`: from a container image to a verified receipt.

mod proof;
mod secrets;
mod tap;

use crate::boot::{self, Profile};
use crate::container::input::{self, Valve};
use crate::container::options::{AppOptions, RunOptions};
use crate::container::supervise;
use crate::failure::{OrBadInput, Outcome, bad_input, exit_with};
use crate::files::{self, Log, Output};
use crate::progress::say;
use anyhow::{Context, anyhow};
use artifacts::Scratch;
use broker::Store;
use clap::Args;
use container_abi::Statement;
use container_run::{Finished, Kind, Progress, Settings, Streams};
use igvm_images::Plan;
use proof::{LOG_FILE, Proof, Subject};
use secrets::OwnBroker;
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
    /// Releases each --secret NAME=FILE even with --stdin, through which L1 can ask the workload anything.
    #[arg(long, requires = "stdin")]
    allow_stdin: bool,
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
    let mut settings = arguments.options.settings()?;
    let own_broker = OwnBroker::prepare(&arguments.app, subject.source(), is_in_l1)?;
    if own_broker.is_some() && settings.broker.is_some() {
        return bad_input("an app has one broker: give either --secret NAME=FILE or --broker");
    } else if own_broker.is_some() && arguments.out.as_deref().is_some_and(Store::is_in) {
        return bad_input("the folder for the output is a broker's, whose audit log this run would replace");
    } else if own_broker.is_some() && arguments.app.stdin && !arguments.allow_stdin {
        return bad_input(
            "with --stdin, L1 can ask the workload anything. If no input can make it reveal a secret, add --allow-stdin",
        );
    }
    let secrets = arguments
        .app
        .secrets(subject.source(), own_broker.as_ref().map(|own| own.keys.hash()).transpose()?)?;
    if let Some(broker) = &settings.broker {
        broker.connect().context("the app's broker does not answer")?;
    }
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
    let proof =
        Proof::write(folder, subject, (&arguments.app, &settings.publish, secrets), &svsm, root, quiet)?;
    let app = &proof.app;
    if let Some(own) = own_broker {
        let audit = folder.join(Store::AUDIT_FILE);
        Output::new(&audit)?.clear()?;
        let policy = if arguments.allow_stdin { proof.policy()?.allow_stdin() } else { proof.policy()? };
        settings.broker = Some(own.start(&policy, proof.verifier()?, Some(audit))?);
    }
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
    let shows_output = app.initdata.description().shows_output();
    say(
        quiet || shows_output,
        "note: a workload with secrets shows no output without --logs, since L1 would read it",
    );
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
        let deed = if shows_output { "turned this input into this output," } else { "ended" };
        say(quiet, &format!("Verified{how}: this app {deed} with status {status}."));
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
