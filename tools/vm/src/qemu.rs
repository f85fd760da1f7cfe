//! A QEMU process that cannot outlive its owner.

use anyhow::{Context, Result, ensure};
use artifacts::tool;
use rustix::process::{Pid, Signal, kill_process};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{env, thread};

const PROGRAM: &str = "qemu-system-x86_64";
pub const POLL_PERIOD: Duration = Duration::from_millis(20);

/// How long QEMU gets to flush its disks and restore the terminal.
const GRACE: Duration = Duration::from_secs(5);

/// `$NSVSM_QEMU`, else the QEMU on the path. A link to this program that has QEMU's name there is passed over.
pub fn default_qemu() -> PathBuf {
    let behind_link = || places(PROGRAM.as_ref()).find(|path| !is_this_program(path));
    let behind_link = || is_this_program(PROGRAM.as_ref()).then(behind_link)?;
    artifacts::variable("NSVSM_QEMU").or_else(behind_link).unwrap_or_else(|| PROGRAM.into())
}

/// [`default_qemu`] for `nsvsm qemu`, which must not start itself without end.
pub fn real_qemu() -> Result<PathBuf> {
    let program = default_qemu();
    ensure!(
        !is_this_program(&program),
        "{} is nsvsm itself: name a real QEMU in $NSVSM_QEMU",
        program.display()
    );
    Ok(program)
}

/// The files that a command of this name could be, in the order in which they are tried.
fn places(command: &Path) -> impl Iterator<Item = PathBuf> {
    let folders = if command.iter().count() > 1 { None } else { env::var_os("PATH") };
    let places =
        Vec::from_iter(env::split_paths(&folders.unwrap_or_default()).map(|folder| folder.join(command)));
    places.into_iter().filter(|path| path.is_file())
}

fn is_this_program(command: &Path) -> bool {
    let file = places(command).next().and_then(|path| path.canonicalize().ok());
    file.is_some() && file == env::current_exe().ok()
}

/// The major and minor version of a QEMU.
pub fn version(program: &Path) -> Result<(u32, u32)> {
    let text = tool::output(Command::new(program).arg("-version"))?;
    let version = text.split_whitespace().skip_while(|word| *word != "version").nth(1);
    let mut numbers = version.unwrap_or_default().split('.').map(|number| number.parse().ok());
    numbers.next().flatten().zip(numbers.next().flatten()).context("its version is unknown")
}

/// A command for `program` that the kernel ends when the calling thread does, even by SIGKILL.
pub fn command(program: &Path) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "TERM", "--"]).arg(program);
    command
}

pub struct Process(Child);

impl Process {
    pub fn start(command: &mut Command) -> Result<Self> {
        Ok(Self(command.spawn().context("cannot start setpriv, which is part of util-linux")?))
    }

    pub fn ended(&mut self) -> Result<Option<ExitStatus>> {
        self.0.try_wait().context("cannot wait for QEMU")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let deadline = Instant::now() + GRACE;
        // Until it is waited for, the process keeps its id. Each call fails only if it has ended.
        if let Ok(None) = self.ended() {
            let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
        }
        while matches!(self.ended(), Ok(None)) && Instant::now() < deadline {
            thread::sleep(POLL_PERIOD);
        }
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
