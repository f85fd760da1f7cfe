//! An OCI runtime with runc's command line, which runs each container as a nested guest.
//!
//! `create` has `nsvsm container build` make an app of the bundle, and leaves a process behind that has the
//! container's standard streams. On `start` that process becomes `nsvsm container run`. So the engine's monitor sees
//! one process that behaves like the workload.

#![deny(missing_docs)]

mod annotations;
mod config;
mod create;
mod gate;
mod mounts;
mod network;
mod plan;
mod privileges;
mod process;
mod refusals;
mod store;

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, Subcommand, ValueEnum};
use serde_json::{Value, json};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use store::{Container, Id, Status};

/// The newest version of the runtime specification whose settings are all either honoured, refused or harmless.
const OCI_VERSION: &str = "1.2.0";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
}

/// An OCI runtime for podman and containerd in L1. It runs each container as an attested nested guest.
#[derive(Parser)]
#[command(name = "nsvsm-oci", version)]
struct Arguments {
    /// Where the containers' state is kept.
    #[arg(long, value_name = "FOLDER", default_value = "/run/nsvsm-oci")]
    root: PathBuf,
    /// Where receipts go, each in a folder of its own.
    #[arg(long, value_name = "FOLDER", default_value = "/var/lib/nsvsm-oci/receipts")]
    receipts: PathBuf,
    /// Appends errors to this file too.
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// The form of that file.
    #[arg(long, value_enum, default_value = "text")]
    log_format: Format,
    /// Has no effect: limits set the guest's size, and no cgroup is made.
    #[arg(long)]
    systemd_cgroup: bool,
    /// Has no effect.
    #[arg(long)]
    debug: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Builds an app from a bundle, ready to start.
    Create(create::Arguments),
    /// Launches the guest of a created container.
    Start { id: Id },
    /// Prints a container's state as JSON.
    State { id: Id },
    /// Sends a signal to the workload.
    Kill {
        /// Has no effect: KILL ends the whole guest, and other signals go to its first process.
        #[arg(short, long)]
        all: bool,
        id: Id,
        /// HUP, INT, QUIT, KILL, USR1, USR2 or TERM, by name or number.
        #[arg(default_value = "TERM")]
        signal: String,
    },
    /// Removes a stopped container and its app. Its receipt stays.
    Delete {
        /// Ends its guest first, and succeeds if there is no such container.
        #[arg(short, long)]
        force: bool,
        id: Id,
    },
    /// Lists the container's process in L1 as JSON. Those in the guest cannot be seen.
    Ps {
        /// The only one there is.
        #[arg(short, long, value_parser = ["json"])]
        format: Option<String>,
        id: Id,
    },
    /// Prints what this runtime supports as JSON.
    Features,
    /// The container's process until it is started.
    #[command(hide = true)]
    Hold { gate: PathBuf, command: Vec<OsString> },
    #[command(external_subcommand)]
    Other(Vec<String>),
}

/// Does what this process's arguments say.
pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let Err(error) = run(&arguments) else { return ExitCode::SUCCESS };
    let message = format!("{error:#}").replace(char::is_control, " ");
    let line = format!("error: {message}\n");
    // There is nowhere to report that an error could not be reported.
    let _ = io::stderr().write_all(line.as_bytes());
    if let Some(log) = &arguments.log {
        let line = match arguments.log_format {
            Format::Text => line,
            Format::Json => format!("{}\n", json!({ "level": "error", "msg": message })),
        };
        let _ = File::options()
            .create(true)
            .append(true)
            .open(log)
            .and_then(|mut log| log.write_all(line.as_bytes()));
    }
    ExitCode::FAILURE
}

fn run(arguments: &Arguments) -> Result<()> {
    let root = &arguments.root;
    match &arguments.command {
        Command::Create(options) => create::create(options, root, &arguments.receipts),
        Command::Start { id } => {
            let container = Container::open(root, id)?;
            container.lock()?;
            let process = container.process()?.filter(|_| container.gate().exists());
            gate::open(&container.gate(), &process.context("only a created container can be started")?)
        }
        Command::State { id } => {
            let container = Container::open(root, id)?;
            print(json!({
                "ociVersion": OCI_VERSION,
                "id": id.as_str(),
                "status": container.status()?,
                "pid": container.process()?.map_or(0, |process| process.pid),
                "bundle": container.record.bundle,
                "annotations": container.record.annotations,
            }))
        }
        Command::Kill { id, signal, .. } => {
            let signal = process::signal(signal)?;
            // containerd knows these words.
            Container::open(root, id)?.process()?.context("container not running")?.send(signal)
        }
        Command::Delete { force: true, id } if !Container::exists(root, id) => Ok(()),
        Command::Delete { force, id } => {
            let container = Container::open(root, id)?;
            let is_idle = matches!(container.status()?, Status::Created | Status::Stopped);
            ensure!(*force || is_idle, "the container has not stopped; kill it, or add --force");
            container.remove()
        }
        Command::Ps { id, .. } => {
            print(Container::open(root, id)?.process()?.iter().map(|process| process.pid).collect())
        }
        Command::Features => print(json!({
            "ociVersionMin": "1.0.0",
            "ociVersionMax": OCI_VERSION,
            "hooks": [],
            "mountOptions": [],
            "linux": { "namespaces": ["cgroup", "ipc", "mount", "network", "pid", "uts"] },
        })),
        Command::Hold { gate, command } => gate::hold(gate, command),
        Command::Other(words) => match words[0].as_str() {
            "exec" => bail!("exec is not possible: L1 can start nothing in an attested guest"),
            "checkpoint" | "restore" => {
                bail!("a checkpoint is not possible: L1 cannot read a guest's memory")
            }
            "pause" | "resume" => bail!("a guest cannot be paused"),
            "update" => bail!("a guest's size is fixed when its container is created"),
            word => bail!("there is no command {word:?}; see --help"),
        },
    }
}

fn print(value: Value) -> Result<()> {
    Ok(writeln!(io::stdout(), "{value:#}")?)
}
