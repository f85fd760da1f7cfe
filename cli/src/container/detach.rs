//! `--detach`: the command runs itself again in the background, and speaks for that process until the workload starts.

use crate::failure::{Outcome, exit_with};
use anyhow::Context;
use std::env;
use std::fs::File;
use std::io::{self, Read, Write};
use std::process::{Command, Stdio};

const MARK: &str = "NSVSM_DETACHED";

/// In the background process, this also leaves the terminal's session.
pub fn is_child() -> bool {
    env::var_os(MARK).is_some() && rustix::process::setsid().is_ok()
}

pub fn start() -> Outcome {
    let mut command = Command::new(vm::this_program()?);
    command.args(env::args_os().skip(1)).env(MARK, "1").stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().context("cannot start the supervisor")?;
    io::copy(child.stderr.as_mut().context("it has no standard error")?, &mut io::stderr())?;
    let mut announcement = Vec::new();
    child.stdout.as_mut().context("it has no standard output")?.read_to_end(&mut announcement)?;
    if announcement.is_empty() {
        return exit_with(child.wait()?.code().context("the supervisor was killed")? as u8);
    }
    Ok(io::stdout().write_all(&announcement)?)
}

/// Has the first process print `announcement` and end.
pub fn release(announcement: &str) {
    // If that process has gone, nobody waits for this one.
    let _ = writeln!(io::stdout(), "{announcement}");
    if let Ok(null) = File::options().write(true).open("/dev/null") {
        let _ = rustix::stdio::dup2_stdout(&null).and(rustix::stdio::dup2_stderr(&null));
    }
}
