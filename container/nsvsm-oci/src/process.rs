//! The container's one process in L1, which is never mistaken for a later one with its number.

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};
use std::fs;
use std::os::fd::OwnedFd;

/// KILL, and those that `nsvsm container run` passes on. Another would act on that program, not on the workload.
const SIGNALS: [(&str, Signal); 7] = [
    ("HUP", Signal::HUP),
    ("INT", Signal::INT),
    ("QUIT", Signal::QUIT),
    ("KILL", Signal::KILL),
    ("USR1", Signal::USR1),
    ("USR2", Signal::USR2),
    ("TERM", Signal::TERM),
];

/// By number, or by name with or without SIG.
pub fn signal(text: &str) -> Result<Signal> {
    let upper = text.to_ascii_uppercase();
    let bare = upper.strip_prefix("SIG").unwrap_or(&upper);
    let found = SIGNALS.iter().find(|(name, signal)| *name == bare || text.parse() == Ok(signal.as_raw()));
    let names = || SIGNALS.map(|(name, _)| name).join(", ");
    Ok(found.with_context(|| format!("signal {text} cannot reach a guest, which takes {}", names()))?.1)
}

/// What is stored of a process.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Birth {
    pid: i32,
    /// In clock ticks since boot.
    time: u64,
}

impl Birth {
    pub fn of(pid: i32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The second field is a name in brackets, which may hold anything. The time is the 22nd.
        let time = String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()?;
        Some(Self { pid, time })
    }

    /// The process, unless it has ended.
    pub fn find(self) -> Result<Option<Process>> {
        let pid = Pid::from_raw(self.pid).context("the container's record names no process")?;
        let handle = match pidfd_open(pid, PidfdFlags::empty()) {
            // The second and third: the number has gone to a thread.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(None),
            handle => handle?,
        };
        let process = Process { pid: self.pid, handle };
        let has_ended = poll(&mut [process.ending()], Some(&Timespec::default()))? > 0;
        Ok((!has_ended && Self::of(self.pid) == Some(self)).then_some(process))
    }
}

/// One that was alive when it was found.
pub struct Process {
    pub pid: i32,
    handle: OwnedFd,
}

impl Process {
    pub fn send(&self, signal: Signal) -> Result<()> {
        match pidfd_send_signal(&self.handle, signal) {
            Err(Errno::SRCH) => Ok(()),
            sent => sent.context("cannot signal the container's process"),
        }
    }

    /// Is ready once the process has ended.
    pub fn ending(&self) -> PollFd<'_> {
        PollFd::new(&self.handle, PollFlags::IN)
    }

    /// Kills it, and waits until it is gone.
    pub fn end(&self) -> Result<()> {
        self.send(Signal::KILL)?;
        poll(&mut [self.ending()], None)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_process_with_the_same_number_is_not_found() {
        let birth = Birth::of(std::process::id() as i32).unwrap();
        assert!(birth.find().unwrap().is_some());
        assert!(Birth { time: birth.time - 1, ..birth }.find().unwrap().is_none());
    }
}
