//! Notices when L1 meddles. A workload may carry on after a failed read or a dead child, and end with status 0 and
//! another result. The kernel logs each such event before the workload can learn of it.

use crate::failure::Failure;
use anyhow::Result;
use container_abi::protocol::FAILED;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags, SeekFrom};
use rustix::io::Errno;
use std::fs;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, PoisonError};

const BAD_ROOT: &str =
    "a block of the root does not match the app's hash: root.img is damaged or was altered";
const BAD_SCRATCH: &str = "a block of the scratch disk is not what the guest wrote there";
const BAD_DISK: &str = "a disk failed, or is full";
const FAULT: &str = "a process died of a fault, which L1 can bring about";
const OVERRUN: &str = "the guest could not keep up with its kernel's log";

#[derive(Debug, PartialEq)]
enum Finding {
    /// The run must end.
    Fatal(&'static str),
    /// It may go on, and gets no receipt.
    Spoils(&'static str),
}

#[derive(Default)]
struct Findings {
    fatal: Option<&'static str>,
    spoiled: Option<&'static str>,
}

pub struct Watch {
    log: OwnedFd,
    findings: Mutex<Findings>,
}

impl Watch {
    /// Watches what the kernel logs from here on.
    pub fn start() -> Result<Self> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let log = rustix::fs::open("/dev/kmsg", flags, Mode::empty())?;
        rustix::fs::seek(&log, SeekFrom::End(0))?;
        Ok(Self { log, findings: Mutex::default() })
    }

    /// Returns only with a reason to end the run.
    pub fn wait(&self) -> Failure {
        loop {
            // If it fails, the log is read once too often.
            let _ = poll(&mut [PollFd::new(&self.log, PollFlags::IN)], None);
            if let Err(failure) = self.check() {
                return failure;
            }
        }
    }

    /// Reads the log to its end, and returns why there must be no receipt, if anything so far rules one out.
    pub fn check(&self) -> Result<Option<&'static str>, Failure> {
        let mut findings = self.findings.lock().unwrap_or_else(PoisonError::into_inner);
        let mut record = [0; 8192];
        loop {
            let finding = match rustix::io::read(&self.log, &mut record) {
                Ok(length) => judge(&String::from_utf8_lossy(&record[..length])),
                Err(Errno::AGAIN) => break,
                Err(Errno::PIPE) => Some(Finding::Spoils(OVERRUN)),
                // A failed read may have used up a record.
                Err(_) => {
                    findings.fatal.get_or_insert(OVERRUN);
                    break;
                }
            };
            match finding {
                Some(Finding::Fatal(reason)) => findings.fatal = findings.fatal.or(Some(reason)),
                Some(Finding::Spoils(reason)) => findings.spoiled = findings.spoiled.or(Some(reason)),
                None => {}
            }
        }
        findings.fatal.map_or(Ok(findings.spoiled), |reason| Err(Failure::new(FAILED, reason)))
    }

    /// Whether nothing so far would rule out a receipt.
    pub fn is_undisturbed(&self) -> bool {
        matches!(self.check(), Ok(None)) && matches!(ran_out_of_memory(), Ok(false))
    }

    /// Rules out a receipt.
    pub fn spoil(&self, reason: &'static str) {
        self.findings.lock().unwrap_or_else(PoisonError::into_inner).spoiled.get_or_insert(reason);
    }
}

/// Whether the kernel has killed any process for want of memory.
pub fn ran_out_of_memory() -> Result<bool> {
    Ok(!fs::read_to_string("/proc/vmstat")?.lines().any(|line| line == "oom_kill 0"))
}

/// The words are Linux 6.12's. A record has its number and time before the first semicolon.
fn judge(record: &str) -> Option<Finding> {
    let (_, text) = record.split_once(';')?;
    let text = text.lines().next()?;
    let has = |words: &[&str]| words.iter().any(|words| text.contains(words));
    if let Some((_, signal)) = text.rsplit_once("potentially unexpected fatal signal ") {
        // ILL, TRAP, BUS, FPE and SEGV.
        ["4.", "5.", "7.", "8.", "11."].contains(&signal).then_some(Finding::Spoils(FAULT))
    } else if has(&["is corrupted"]) {
        Some(Finding::Fatal(BAD_ROOT))
    } else if has(&["INTEGRITY AEAD ERROR"]) {
        Some(Finding::Fatal(BAD_SCRATCH))
    } else {
        has(&["error, dev ", "beyond end of device", "-error on swap-device", "detected capacity change"])
            .then_some(Finding::Fatal(BAD_DISK))
            .filter(|_| !text.contains("capacity change from 0 to"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_l1_can_cause_is_told_from_what_it_cannot() {
        for (text, finding) in [
            ("device-mapper: verity: 254:0: data block 7 is corrupted", Some(Finding::Fatal(BAD_ROOT))),
            ("device-mapper: verity: 254:0: metadata block 9 is corrupted", Some(Finding::Fatal(BAD_ROOT))),
            ("device-mapper: crypt: dm-1: INTEGRITY AEAD ERROR, sector 8", Some(Finding::Fatal(BAD_SCRATCH))),
            ("I/O error, dev vda, sector 8 op 0x0:(READ)", Some(Finding::Fatal(BAD_DISK))),
            ("vda: detected capacity change from 4096 to 8", Some(Finding::Fatal(BAD_DISK))),
            ("dm-0: detected capacity change from 0 to 4096", None),
            ("sh: cc1: potentially unexpected fatal signal 4.\n SUBSYSTEM=x", Some(Finding::Spoils(FAULT))),
            ("a.out: a.out: potentially unexpected fatal signal 6.", None),
            ("erofs: (device dm-0): mounted with root inode @ nid 36.", None),
        ] {
            assert_eq!(judge(&format!("6,412,1830021,-;{text}\n")), finding, "{text}");
        }
    }
}
