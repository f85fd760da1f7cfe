//! The FIFO at which the container's process waits between `create` and `start`.

use crate::process::Process;
use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{CWD, Mode, OFlags, fcntl_setfl, mkfifoat};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::{env, thread};

/// Starts the process that will become `command`. It inherits the standard streams and the namespaces.
pub fn spawn(gate: &Path, command: &[OsString]) -> Result<Child> {
    mkfifoat(CWD, gate, Mode::RUSR | Mode::WUSR)?;
    let mut holder = Command::new(env::current_exe()?);
    Ok(holder.args(["hold", "--"]).arg(gate).args(command).current_dir("/").process_group(0).spawn()?)
}

/// Is that process. With no command it waits until a signal ends it.
pub fn hold(gate: &Path, command: &[OsString]) -> Result<()> {
    // This waits for a reader. The program's start closes the file, which tells the reader that all is well.
    let mut starter = File::options().write(true).open(gate)?;
    let Some((program, arguments)) = command.split_first() else {
        drop(starter);
        loop {
            thread::park();
        }
    };
    let error = Command::new(program).args(arguments).exec();
    let message = format!("cannot run {}: {error}", program.display());
    starter.write_all(message.as_bytes())?;
    Err(anyhow::Error::msg(message))
}

/// Lets the process go on, and waits until it has become its command.
pub fn open(gate: &Path, process: &Process) -> Result<()> {
    // A plain open would wait for ever if the process were killed meanwhile.
    let fifo = rustix::fs::open(gate, OFlags::RDONLY | OFlags::NONBLOCK, Mode::empty())?;
    poll(&mut [PollFd::new(&fifo, PollFlags::IN), process.ending()], None)?;
    fcntl_setfl(&fifo, OFlags::empty())?;
    let complaint = io::read_to_string(File::from(fifo))?;
    fs::remove_file(gate).context("cannot mark the container as started")?;
    ensure!(complaint.is_empty(), "{complaint}");
    Ok(())
}
