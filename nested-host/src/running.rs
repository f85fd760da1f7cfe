//! Finding and stopping the guests of other processes. The driver describes each open file in /proc.

use crate::{Error, device};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use snp_abi::Gpa;
use std::fs;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::Path;

/// How long a process has to end by itself, and then to die.
const GRACE: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };
const TEARDOWN: Timespec = Timespec { tv_sec: 60, tv_nsec: 0 };

/// A guest that some process has launched.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RunningGuest {
    /// The process of its VMM.
    pub pid: u32,
    /// L1's addresses of its memory.
    pub window: Vec<Range<Gpa>>,
    /// That process's arguments.
    pub command: Vec<String>,
}

/// The guests of every process that the caller may inspect, in the order of their windows.
pub fn running_guests() -> Result<Vec<RunningGuest>, Error> {
    if !Path::new(device::PATH).exists() {
        return Err(Error::NoDriver);
    }
    let processes = fs::read_dir("/proc").map_err(Error::io("list the processes in /proc"))?;
    let pids = processes.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut guests: Vec<_> = pids.flat_map(guests_of).collect();
    guests.sort_by_key(|guest| (guest.window[0].start, guest.pid));
    Ok(guests)
}

/// Ends a guest's VMM, and returns when the driver has torn the guest down.
pub fn stop(pid: u32) -> Result<(), Error> {
    let process = pin(pid);
    // Looking after the process is pinned means that a reused id is never signalled.
    let has_guest = running_guests()?.iter().any(|guest| guest.pid == pid);
    let process = process.filter(|_| has_guest).ok_or(Error::NoSuchGuest(pid))?;
    for (signal, patience) in [(Signal::TERM, GRACE), (Signal::KILL, TEARDOWN)] {
        match pidfd_send_signal(&process, signal) {
            Ok(()) | Err(rustix::io::Errno::SRCH) => {}
            Err(errno) => return Err(Error::io("signal the guest's VMM")(errno)),
        }
        let ended = retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&patience)));
        if ended.map_err(Error::io("wait for the guest's VMM"))? > 0 {
            return Ok(());
        }
    }
    Err(Error::io("stop the guest's VMM")(std::io::ErrorKind::TimedOut))
}

pub(crate) fn pin(pid: u32) -> Option<OwnedFd> {
    pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()
}

/// The number and the window of each of a process's guests. One that ends meanwhile, or that is another
/// user's, has none.
pub(crate) fn guest_files(pid: u32) -> Vec<(i32, Vec<Range<Gpa>>)> {
    let files = fs::read_dir(format!("/proc/{pid}/fdinfo")).into_iter().flatten().flatten();
    let describe = |file: fs::DirEntry| {
        Some((file.file_name().to_str()?.parse().ok()?, window(&fs::read_to_string(file.path()).ok()?)?))
    };
    let mut guests: Vec<_> = files.filter_map(describe).collect();
    // A guest's file may be open under several numbers.
    guests.sort_by_key(|(_, window)| window[0].start);
    guests.dedup_by_key(|(_, window)| window[0].start);
    guests
}

fn guests_of(pid: u32) -> Vec<RunningGuest> {
    let windows = guest_files(pid).into_iter().map(|(_, window)| window);
    let command = || {
        let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        String::from_utf8_lossy(&line).split_terminator('\0').map(String::from).collect()
    };
    windows.map(|window| RunningGuest { pid, window, command: command() }).collect()
}

/// L1's addresses of the arenas of a process's guests. Only one on dedicated vCPUs has any.
pub fn arena_of(pid: u32) -> Vec<Range<Gpa>> {
    let fdinfo = |(file, _)| fs::read_to_string(format!("/proc/{pid}/fdinfo/{file}")).ok();
    guest_files(pid)
        .into_iter()
        .filter_map(fdinfo)
        .flat_map(|fdinfo| ranges(&fdinfo, "nsvsm-arena:\t"))
        .collect()
}

pub(crate) fn window(fdinfo: &str) -> Option<Vec<Range<Gpa>>> {
    Some(ranges(fdinfo, "nsvsm-range:\t")).filter(|ranges| !ranges.is_empty())
}

fn ranges(fdinfo: &str, label: &str) -> Vec<Range<Gpa>> {
    pairs(fdinfo, label).map(|(start, size)| Gpa(start)..Gpa(start.saturating_add(size))).collect()
}

/// The two numbers, in the kernel's hex, of each line that starts with `label`.
pub(crate) fn pairs(fdinfo: &str, label: &str) -> impl Iterator<Item = (u64, u64)> {
    fdinfo.lines().filter_map(move |line| {
        let (first, second) = line.strip_prefix(label)?.split_once(' ')?;
        u64::from_str_radix(first, 16).ok().zip(u64::from_str_radix(second, 16).ok())
    })
}
