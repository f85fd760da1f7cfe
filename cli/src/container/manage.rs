//! `nsvsm container list`, `logs`, `stop` and `remove`.

use super::supervise::{KILL_REQUEST, STOP_REQUEST};
use crate::document::Format;
use crate::failure::{Outcome, for_each};
use anyhow::{Context, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use clap::Args;
use container_abi::Initdata;
use container_run::records::{self, LOG_FILES, Phase, RECEIPT_FILE, State, parse_name};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde_json::{Value, json};
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

const POLL_PERIOD: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Logs {
    /// As `nsvsm container list` shows it.
    #[arg(value_parser = parse_name)]
    name: String,
    /// Goes on until the container has ended.
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
pub struct Stop {
    /// As `nsvsm container list` shows them.
    #[arg(value_name = "NAME", required = true, value_parser = parse_name)]
    names: Vec<String>,
    /// Ends the guest if its workload has not stopped after this long.
    #[arg(short, long, value_name = "SECONDS", default_value_t = 10)]
    timeout: u32,
    #[command(flatten)]
    format: Format,
}

fn identity(state: &State) -> String {
    hex::encode(Initdata::hash(&state.initdata))
}

pub fn receipt(state: &State) -> Option<PathBuf> {
    Some(state.folder().join(RECEIPT_FILE)).filter(|path| path.exists())
}

pub fn to_json(state: &State) -> Value {
    let State { name, phase, pid, detached, app, kind, memory, cpus, ports, status, message, .. } = state;
    json!({
        "version": 1, "name": name, "state": phase, "pid": state.is_live().then_some(pid), "detached": detached,
        "app": app, "identity": identity(state), "kind": kind, "memory": memory, "cpus": cpus, "ports": ports,
        "status": status, "message": message, "receipt": receipt(state),
    })
}

pub fn print_table(out: &mut impl Write, states: &[State]) -> io::Result<()> {
    let width = states.iter().map(|state| state.name.len()).fold(4, usize::max);
    writeln!(out, "{:<width$}  STATE       IDENTITY      KIND    MEMORY  CPUS  PORTS", "NAME")?;
    for state @ State { name, kind, cpus, .. } in states {
        let phase = match state.phase {
            Phase::Starting => "starting".into(),
            Phase::Running => "running".into(),
            Phase::Exited => format!("exited {}", state.status.unwrap_or_default()),
            Phase::Lost => "lost".into(),
        };
        let identity = &identity(state)[..12];
        let mib = state.memory >> 20;
        let row =
            format!("{name:<width$}  {phase:<10}  {identity}  {:<5}  {mib:>6}M  {cpus:>4}", kind.name());
        writeln!(out, "{}", format!("{row}  {}", state.ports.join(" ")).trim_end())?;
    }
    Ok(())
}

pub fn list(format: &Format) -> Outcome {
    let states = records::list()?;
    if format.json {
        let facts = json!({ "version": 1, "containers": Vec::from_iter(states.iter().map(to_json)) });
        return Ok(writeln!(io::stdout(), "{facts:#}")?);
    }
    Ok(print_table(&mut io::stdout(), &states)?)
}

pub fn logs(Logs { name, follow, format }: &Logs) -> Outcome {
    let mut state = records::find(name)?;
    let folder = state.detached.then(|| state.folder());
    let folder =
        folder.with_context(|| format!("{name} is not detached, so its output went to whoever ran it"))?;
    let mut logs = [File::open(folder.join(LOG_FILES[0]))?, File::open(folder.join(LOG_FILES[1]))?];
    let sinks: [&mut dyn Write; 2] = [&mut io::stdout(), &mut io::stderr()];
    let mut buffer = vec![0; 48 << 10];
    loop {
        for (index, log) in logs.iter_mut().enumerate() {
            while let length @ 1.. = log.read(&mut buffer)? {
                let bytes = &buffer[..length];
                if format.json {
                    let line =
                        json!({ "version": 1, "stream": LOG_FILES[index], "base64": STANDARD.encode(bytes) });
                    writeln!(sinks[0], "{line}")?;
                } else {
                    sinks[index].write_all(bytes)?;
                }
            }
        }
        sinks[0].flush()?;
        if !follow || !state.is_live() {
            return Ok(());
        }
        thread::sleep(POLL_PERIOD);
        state = records::find(name)?;
    }
}

pub fn remove(names: &[String]) -> Outcome {
    for_each(names, |name| records::remove(name))
}

pub fn stop(Stop { names, timeout, format }: &Stop) -> Outcome {
    for_each(names, |name| {
        let state = records::find(name)?;
        // One that ran in the foreground leaves no record.
        let latest = || records::find(name).ok().filter(|latest| latest.pid == state.pid);
        let is_live = || latest().is_some_and(|latest| latest.is_live());
        let pid = Pid::from_raw(state.pid.try_into()?).context("its record has no process")?;
        let supervisor = pidfd_open(pid, PidfdFlags::empty());
        for (signal, seconds) in [(STOP_REQUEST, *timeout), (KILL_REQUEST, 30), (Signal::KILL, 30)] {
            // While it lives, no other process can have had its number.
            if let Some(supervisor) = supervisor.as_ref().ok().filter(|_| is_live()) {
                // It fails only if the supervisor has just ended.
                let _ = pidfd_send_signal(supervisor, signal);
            }
            let deadline = Instant::now() + Duration::from_secs(seconds.into());
            while is_live() && Instant::now() < deadline {
                thread::sleep(POLL_PERIOD);
            }
        }
        ensure!(!is_live(), "{name} does not stop");
        if format.json {
            writeln!(
                io::stdout(),
                "{}",
                to_json(&latest().unwrap_or(State { phase: Phase::Exited, ..state }))
            )?;
        }
        Ok(())
    })
}
