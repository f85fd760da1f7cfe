//! The unprivileged process that makes the program's system calls.
//!
//! It believes nothing in a slot, and applies the whole policy itself, so a program that has taken over the
//! proxy kernel can do no more than one that has not.

mod blocking;
mod descriptors;
mod helpers;
mod invoke;
mod judge;
mod mapped;
mod named;
mod notes;
mod open;
mod pending;
mod request;
mod resolve;
mod sandbox;
mod server;
mod staging;
mod stop;
#[cfg(test)]
mod tests;
mod unnamed;
mod waiting;

use crate::inherited::Streams;
use crate::{Policy, Program, sys};
use anyhow::{Context, Result};
use confine_kernel::Start;
use confine_kernel::shared::{Message, Shared, Slot, kind, state};
use helpers::Helpers;
use nested_host::sandbox::{FORBIDDEN_CALL, give_up_privileges};
use notes::Notes;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{self, DumpableBehavior, Resource, Rlimit, Signal, getrlimit, setrlimit};
use rustix::thread::CpuSet;
use server::{Server, Step};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use zerocopy::IntoBytes;

/// How often the ring is scanned in vain before the worker naps between scans.
const SCANS: u32 = 20_000;
/// Each nap ends in a timer interrupt, so they grow longer while the program only computes.
const SHORTEST_NAP: Duration = Duration::from_millis(1);
const LONGEST_NAP: Duration = Duration::from_millis(16);

pub struct Job {
    policy: Policy,
    program: PathBuf,
    /// By handle, from 1.
    files: Vec<Vec<u8>>,
    start: Start,
    streams: Streams,
    cpus: CpuSet,
}

impl Job {
    /// Completes `start` with the program's address space.
    pub fn new(
        program: Program,
        policy: Policy,
        start: &mut Start,
        streams: Streams,
        cpus: CpuSet,
    ) -> Result<Self> {
        let mut random = [0; 16];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        let rules = policy.kernel_rules();
        start.rule_count = rules.len() as u32;
        let path = program.path.clone();
        let mut files = vec![rules.as_bytes().to_vec()];
        files.extend(program.lay_out(start, random));
        Ok(Self { policy, program: path, files, start: *start, streams, cpus })
    }
}

/// Where replies go.
#[derive(Clone, Copy)]
struct Outlet {
    shared: &'static Shared,
    doorbell: &'static UnixStream,
}

impl Outlet {
    fn announce(mut self) {
        self.shared.events.fetch_add(1, SeqCst);
        if self.shared.waiting.load(SeqCst) != 0 {
            let _ = self.doorbell.write(&[0]);
        }
    }

    fn reply(self, slot: &Slot, (message, data): (Message, Vec<u8>)) {
        slot.post(&message, &data, state::DONE);
        self.announce();
    }
}

/// Returns the exit status of a program that it has ended.
pub fn serve(shared: &'static Shared, doorbell: &'static UnixStream, job: Job) -> u8 {
    work(Outlet { shared, doorbell }, job).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        1
    })
}

fn work(mut outlet: Outlet, job: Job) -> Result<u8> {
    rustix::thread::sched_setaffinity(None, &job.cpus).context("cannot bind the worker to its CPUs")?;
    let notes = Notes::new(Box::new(std::io::stderr()), job.start.pid);
    let mut server = Server::new(job.policy, job.program, job.files, job.streams, job.start.memory, notes)?;
    // Beside the program's descriptors, the worker has its own.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })
        .context("cannot raise the limit on open files")?;
    let sites = sandbox::survey(&server.policy);
    give_up_privileges((job.start.uid, job.start.gid)).context("cannot give up the worker's privileges")?;
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // A change of user clears this, so it comes last.
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    server.warn_of_unwritable_trees(job.start.uid);
    sys::allow_interrupts();
    outlet.doorbell.set_nonblocking(true)?;
    let _anchors = sandbox::enter(&server, sites).context("cannot shut the worker in")?;

    let mut helpers = Helpers::new(outlet);
    let slot = &outlet.shared.request;
    let mut scans = 0;
    let mut nap = SHORTEST_NAP;
    loop {
        if slot.state.load(SeqCst) == state::SUBMITTED {
            scans = 0;
            nap = SHORTEST_NAP;
            let message = slot.message();
            if message.kind == kind::INTERRUPT {
                helpers.cancel(message.thread);
                outlet.reply(slot, Default::default());
            } else {
                match server.handle(message, &|data| slot.read(data)) {
                    Step::Kill => return Ok(FORBIDDEN_CALL),
                    Step::Reply(message, data) => outlet.reply(slot, (message, data)),
                    Step::Block(call) => {
                        helpers.make(message.thread, *call)?;
                        slot.state.store(state::BLOCKED, SeqCst);
                        outlet.announce();
                    }
                }
            }
        }
        let cancelling = helpers.interrupt_cancelled();
        let watching = job.start.ring != 0 && outlet.shared.waiting.load(SeqCst) == 0;
        if watching && !cancelling && scans < SCANS {
            scans += 1;
            continue;
        }
        nap = if cancelling { SHORTEST_NAP } else { LONGEST_NAP.min(nap + nap / 16) };
        let timeout = Timespec::try_from(nap)?;
        let mut files = [PollFd::new(outlet.doorbell, PollFlags::IN)];
        if poll(&mut files, (watching || cancelling).then_some(&timeout)) == Ok(1) {
            scans = 0;
            nap = SHORTEST_NAP;
            if outlet.doorbell.read(&mut [0; 64]).is_ok_and(|count| count == 0) {
                return Ok(1);
            }
        }
    }
}
