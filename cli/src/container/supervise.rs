//! What every way of running an app in L1 shares: its record, its signals, and the command's exit.

use crate::failure::{Failure, Outcome, exit_with};
use crate::progress::say;
use anyhow::Result;
use container_abi::Description;
use container_abi::protocol::FAILED;
use container_run::records::{Phase, Record, State};
use container_run::{App, Finished, Handle, Progress, Settings, Streams, Supervisor};
use rustix::process::Signal;
use signal_hook::iterator::Signals;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::{self, Receiver};
use std::{process, thread};

/// What `container stop` sends a supervisor: first for the app's stop signal, and then for the guest's end.
pub const STOP_REQUEST: Signal = Signal::POWER;
pub const KILL_REQUEST: Signal = Signal::ALARM;

pub type Ending = Result<Finished, container_run::Failure>;

/// From here on, the signals that a workload takes no longer end this process.
pub fn catch_signals() -> io::Result<Receiver<u8>> {
    let facts = std::fs::read_to_string("/proc/self/status")?;
    let ignored = facts.lines().find_map(|line| text::hex_number(line.strip_prefix("SigIgn:")?).ok());
    // Under nohup, a hang-up must not reach the workload.
    let spared = [Some(Signal::KILL), ignored.filter(|mask| mask & 1 == 1).map(|_| Signal::HUP)];
    let passed = Description::SIGNALS.map(i32::from).into_iter();
    let passed = passed.filter(|&number| !spared.contains(&Signal::from_named_raw(number)));
    let mut signals = Signals::new(passed.chain([STOP_REQUEST, KILL_REQUEST].map(Signal::as_raw)))?;
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || signals.forever().try_for_each(|number| sender.send(number as u8)));
    Ok(receiver)
}

/// This process's own, with no buffers.
pub fn standard_files() -> io::Result<[File; 3]> {
    let own = |stream: BorrowedFd<'_>| stream.try_clone_to_owned().map(File::from);
    Ok([own(io::stdin().as_fd())?, own(io::stdout().as_fd())?, own(io::stderr().as_fd())?])
}

/// Reserves `name`, or one that is made up.
pub fn record(app: &App, settings: &Settings, name: Option<&str>, detached: bool) -> Result<Record> {
    let pid = process::id();
    let made_up = || nsvsm_attest::request::random_nonce().map(|random| hex::encode(&random[..6]));
    Record::create(State {
        version: State::VERSION,
        name: name.map_or_else(made_up, |name| Ok(name.into()))?,
        phase: Phase::Starting,
        pid,
        detached,
        app: std::path::absolute(&app.folder)?.display().to_string(),
        initdata: app.initdata.text().into(),
        kind: app.kind,
        memory: settings.memory,
        cpus: settings.cpus,
        ports: settings.publish.iter().map(ToString::to_string).collect(),
        status: None,
        message: None,
    })
}

/// Runs the app in this L1.
pub fn supervise(
    app: &App,
    settings: &Settings,
    record: &mut Record,
    streams: Streams,
    signals: Receiver<u8>,
    mut report: impl FnMut(Progress, &State),
) -> Ending {
    let supervisor = Supervisor::start(&vm::this_program()?, app, settings, &record.state().folder())?;
    let handle = supervisor.handle();
    let stop_signal = app.initdata.description().process.stop_signal;
    thread::spawn(move || signals.iter().for_each(|number| pass_on(&handle, number, stop_signal)));
    supervisor.run(streams, |progress| {
        if progress == Progress::Started
            && let Err(error) = record.update(|state| state.phase = Phase::Running)
        {
            Failure::from(error).report();
        }
        report(progress, record.state());
    })
}

fn pass_on(handle: &Handle, number: u8, stop_signal: u8) {
    match Signal::from_named_raw(number.into()) {
        Some(STOP_REQUEST) => handle.signal(stop_signal),
        Some(KILL_REQUEST) => handle.kill(),
        _ => handle.signal(number),
    }
}

/// The command's status, and what it has to say. A workload that L1 could have led astray must not pass for a success.
pub fn verdict(ending: &Ending) -> (u8, Option<String>) {
    match ending {
        Ok(Finished { status, receipt: Ok(_), .. }) => (*status, None),
        Ok(Finished { status, receipt: Err(reason), interrupted }) => {
            let status = if *status == 0 && !interrupted { FAILED } else { *status };
            (status, Some(format!("the run has no receipt: {reason}")))
        }
        Err(failure) => (failure.status, Some(failure.message.clone())),
    }
}

/// Ends the command. Of a workload that was interrupted on purpose it says nothing, unless a receipt was wanted.
pub fn conclude(ending: &Ending, keeps_receipt: bool) -> Outcome {
    let (status, message) = verdict(ending);
    let is_expected = ending.as_ref().is_ok_and(|finished| finished.interrupted);
    if let Some(message) = message.filter(|_| keeps_receipt || !is_expected) {
        say(false, &format!("{}: {message}", if is_expected { "note" } else { "error" }));
    }
    exit_with(status)
}

/// Keeps a failure of the command itself apart from the workload's own statuses.
pub fn as_docker_does(outcome: Outcome) -> Outcome {
    match outcome {
        Err(failure @ Failure::Failed(_)) => {
            failure.report();
            exit_with(FAILED)
        }
        outcome => outcome,
    }
}
