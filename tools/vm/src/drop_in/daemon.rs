//! `-daemonize`. The real QEMU does that itself, so its pid file and its failures are its own. This process follows it
//! into the background, serves its monitors, and removes its files when it ends.

use super::sys;
use crate::interrupt::Deferral;
use crate::qemu::POLL_PERIOD;
use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use std::fs::{self, File};
use std::io::{self, PipeWriter, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::thread;

/// A process in the background, for which the command that was called still waits.
pub struct Daemon(PipeWriter);

impl Daemon {
    /// Returns in a new process. The old one exits once the VM is up, or else as the new one does.
    pub fn detach() -> Result<Self> {
        let (mut is_up, caller) = io::pipe()?;
        let Some(child) = sys::fork().context("cannot go into the background")? else {
            process::setsid()?;
            // QEMU's own daemon becomes a child of this one.
            process::set_child_subreaper(Some(process::getpid()))?;
            return Ok(Self(caller));
        };
        drop(caller);
        if is_up.read_exact(&mut [0]).is_ok() {
            std::process::exit(0);
        }
        let ended = process::waitpid(Some(child), WaitOptions::empty())?;
        std::process::exit(ended.and_then(|(_, status)| status.exit_status()).unwrap_or(1))
    }

    /// For when QEMU has said that it is up. Lets the caller go on, and waits for the VM's end.
    pub(super) fn outlast(mut self, pid_file: &Path, signals: &Deferral) -> Result<ExitStatus> {
        // The file is gone if the VM has ended already.
        let mut qemu =
            fs::read_to_string(pid_file).ok().and_then(|text| Pid::from_raw(text.trim().parse().ok()?));
        let null = File::options().read(true).write(true).open("/dev/null")?;
        dup2_stdin(&null).and(dup2_stdout(&null)).and(dup2_stderr(&null))?;
        // The caller may have been killed.
        let _ = self.0.write_all(&[0]);
        let mut status = ExitStatus::default();
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Err(Errno::CHILD) => return signals.check().map(|()| status),
                Err(error) => return Err(error).context("cannot wait for QEMU"),
                // The other child is the process between QEMU's two forks.
                Ok(Some((_, ended))) if status.success() => status = ExitStatus::from_raw(ended.as_raw()),
                Ok(_) => thread::sleep(POLL_PERIOD),
            }
            if let Some(qemu) = qemu.take_if(|_| signals.check().is_err()) {
                let _ = process::kill_process(qemu, Signal::TERM);
            }
        }
    }
}
