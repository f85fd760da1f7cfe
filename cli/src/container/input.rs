//! A workload's standard input, and what becomes of the part that it leaves unread. A receipt is over all of the
//! input, but a pipe or a terminal may never end.

use container_run::Progress;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

const POLL_PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };

#[derive(Default)]
struct Flags {
    must_end: AtomicBool,
    was_cut: AtomicBool,
    has_ended: AtomicBool,
}

pub struct Input {
    file: File,
    flags: Arc<Flags>,
}

/// Follows an [`Input`] from another thread.
#[derive(Clone)]
pub struct Valve {
    flags: Arc<Flags>,
    may_cut: bool,
}

/// A file is read to its end, and so is a pipe if the receipt is kept. Anything else ends when the workload does.
pub fn open(file: File, keeps_receipt: bool) -> (Input, Valve) {
    let is_whole = file.metadata().is_ok_and(|facts| facts.is_file()) || keeps_receipt && !file.is_terminal();
    let flags = Arc::<Flags>::default();
    (Input { file, flags: flags.clone() }, Valve { flags, may_cut: !is_whole })
}

impl Valve {
    pub fn note(&self, progress: Progress) {
        self.flags.must_end.fetch_or(self.may_cut && progress == Progress::Exited, SeqCst);
    }

    /// Whether the input was ended before its own end.
    pub fn was_cut(&self) -> bool {
        self.flags.was_cut.load(SeqCst)
    }

    /// Whether it has ended in either way.
    pub fn has_ended(&self) -> bool {
        self.flags.has_ended.load(SeqCst)
    }
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = loop {
            if self.flags.must_end.load(SeqCst) {
                self.flags.was_cut.store(true, SeqCst);
                break 0;
            }
            if poll(&mut [PollFd::new(&self.file, PollFlags::IN)], Some(&POLL_PERIOD))? > 0 {
                break self.file.read(buffer)?;
            }
        };
        self.flags.has_ended.fetch_or(length == 0, SeqCst);
        Ok(length)
    }
}
