//! Starting the workload, under a *keeper*: the first process of its namespace, which has no privileges and no
//! secrets. Linux spares such a process the signals that it has no handler for, so the workload must be the second.
//! When the keeper ends, so does every process of the workload.

use crate::failure::Failure;
use crate::{confine, sys, system};
use anyhow::{Context, Result, anyhow};
use container_abi::protocol::{self, Event, FAILED, NOT_EXECUTABLE, NOT_FOUND, Order};
use container_abi::{Initdata, Process};
use rustix::process::{self, DumpableBehavior, Pid, Signal, WaitOptions};
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, PipeReader, PipeWriter};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::fchown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode};
use std::thread;

/// The argument that makes this program the keeper.
pub const ROLE: &str = "keep";

/// Init's side.
pub struct Workload {
    keeper: Child,
    link: BufReader<UnixStream>,
}

impl Workload {
    /// Returns once its program runs.
    pub fn start(initdata: &Initdata, input: &PipeReader, outputs: [PipeWriter; 2]) -> Result<Self, Failure> {
        let (orders, far_end) = UnixStream::pair()?;
        let [output, errors] = outputs;
        // Else `/dev/stdout` could not be opened.
        for pipe in [input.as_fd(), output.as_fd(), errors.as_fd()] {
            fchown(pipe, Some(initdata.description().process.user.uid), None)?;
        }
        let mut command = Command::new("/init");
        command.args([ROLE, &format!("/proc/1/fd/{}", input.as_raw_fd())]).env_clear();
        command.stdin(OwnedFd::from(far_end)).stdout(output).stderr(errors);
        let spawner = thread::spawn(move || sys::new_process_namespace().and_then(|()| command.spawn()));
        let keeper = spawner.join().map_err(|_| anyhow!("cannot start a process"))??;
        protocol::send(&orders, &initdata.text())?;
        let mut link = BufReader::new(orders);
        match protocol::receive(&mut link).context("the workload's keeper died")? {
            Event::Started => Ok(Self { keeper, link }),
            Event::Failed { status, message } => Err(Failure { status, message }),
            _ => Err(Failure::new(FAILED, "the workload's keeper is confused")),
        }
    }

    /// Takes [`Order::Signal`]s.
    pub fn orders(&self) -> io::Result<UnixStream> {
        self.link.get_ref().try_clone()
    }

    /// Returns when none of its processes is left, with its status as a shell gives it.
    pub fn wait(mut self) -> Result<u8> {
        self.keeper.wait()?;
        // The keeper's own status could be that of a failure, which L1 can bring about.
        protocol::receive(&mut self.link).ok().context("the workload's keeper died before the workload did")
    }
}

/// Ends whatever is left of the workload.
pub fn kill_all() {
    // This is `kill -1`. It fails only if there is no process.
    let _ = process::kill_process_group(Pid::INIT, Signal::KILL);
}

/// The keeper's side. Its standard input is its link to init.
pub fn keep() -> ExitCode {
    let keep = || -> Result<()> {
        let link = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let mut orders = BufReader::new(link.try_clone()?);
        let initdata = Initdata::parse(protocol::receive(&mut orders)?)?;
        let started = start(&initdata);
        protocol::send(
            &link,
            &started.as_ref().map_or_else(|failure| failure.clone().event(), |_| Event::Started),
        )?;
        let Ok(first) = started else { return Ok(()) };
        // All that init will read from here is the status, which the workload chooses anyway. Images log to /proc/1/fd/1.
        process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
        thread::spawn(move || {
            while let Ok(Order::Signal(number)) = protocol::receive(&mut orders) {
                // It fails only if the process has ended.
                let _ = sys::signal(first, number);
            }
        });
        loop {
            if let Some((_, status)) = process::wait(WaitOptions::empty())?.filter(|(pid, _)| *pid == first) {
                let status = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                return Ok(protocol::send(&link, &status.context("it has no status")?)?);
            }
        }
    };
    if keep().is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn start(initdata: &Initdata) -> Result<Pid, Failure> {
    let input = File::open(std::env::args_os().nth(2).context("the keeper has no input")?)?;
    system::join_workload()?;
    confine::enter(initdata.description())?;
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let Process { args, env, .. } = &initdata.description().process;
    let (program, arguments) = args.split_first().context("there is no program")?;
    let mut command = Command::new(program);
    command.args(arguments).env_clear().envs(env).stdin(input).process_group(0);
    command.spawn().map(|child| Pid::from_child(&child)).map_err(|error| match error.kind() {
        ErrorKind::NotFound => Failure::new(
            NOT_FOUND,
            format!("the entry point {program:?} is not in the image, or the loader or interpreter that it names is not"),
        ),
        _ => Failure::new(NOT_EXECUTABLE, format!("cannot run the entry point {program:?}: {error}")),
    })
}
