//! The privileged side: launches the proxy kernel, sets its RMP masks and runs its vCPU.
//!
//! It sees none of the program's system calls, and takes only numbers from the kernel.

use crate::clock::{self, Calibration};
use crate::launch::{self, unexpected};
use crate::sys::{self, Mapping};
use crate::worker::{self, Job};
use crate::{Forwarding, Kernel, Options, Policy, Program, Purpose, inherited};
use anyhow::{Context, Result, ensure};
use confine_kernel::shared::{HOST_CALL_BYTES, Message, state};
use confine_kernel::{MAX_WATCHES, NEVER, PAGE, POOL_STEP, SHARED, Start, Watch, host_call, signal_bit};
use nested_guest_abi::{HostCall, Reply};
use nested_host::{Error, Exit, Guest, Vcpu, sandbox};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{self, Pid, Signal, WaitOptions};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use sha2::{Digest, Sha256};
use snp_abi::Gpa;
use snp_abi::passthrough::PageAccess;
use snp_abi::report::AttestationReport;
use std::io::{Read, Write};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use zerocopy::{FromZeros, IntoBytes};

/// What a shell reports for a process that Linux has killed.
const KILLED: u8 = 128 + libc::SIGKILL as u8;

const STOPPING: [Signal; 4] = [Signal::STOP, Signal::TSTP, Signal::TTIN, Signal::TTOU];
/// While the program cannot run to handle one of these, it ends the program.
const ENDING: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];

/// How a run ended, and what it cost.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finished {
    /// The program's, or 128 and the signal that ended it.
    pub status: u8,
    /// The one that was used.
    pub forwarding: Forwarding,
    /// Whether L1 entered the program by nested run, rather than through the SVSM.
    pub nested_run: bool,
    /// How often the proxy kernel left its VMPL to call L1.
    pub host_calls: u64,
    /// How often a time slice ended, or the SVSM validated pages.
    pub other_exits: u64,
    /// How far the pool grew, in bytes.
    pub pool: u64,
}

/// What the HOST_DATA of a confined program's report is.
pub fn host_data(program: &Program, policy: &Policy) -> [u8; 32] {
    Sha256::digest([program.sha256(), policy.sha256()].as_flattened()).into()
}

/// Runs the program on the descriptors that this process has inherited. Refusals and traces go to standard error.
///
/// This is for the rest of a process's life: it must have one thread, which is left bound to one CPU, with the signals blocked that
/// went to the program, and with none of its descriptors but standard error.
pub fn run(
    kernel: &Kernel,
    program: Program,
    policy: Policy,
    options: &Options,
    mut on_report: impl FnMut(&AttestationReport) -> Result<()>,
) -> Result<Finished> {
    ensure!(policy.purpose == Purpose::Run, "the policy was read only to be measured");
    let calibration = Calibration::start();
    let mut start = start(&program, options)?;
    let host_data = options.nonce.map(|_| host_data(&program, &policy)).unwrap_or_default();
    let (guest, window) = launch::launch(kernel, options, host_data)?;
    let mut vcpu = guest.boot_vcpu();
    launch::boot(&guest, &mut vcpu, options.nonce.as_ref(), &mut on_report)?;

    let pool = window.start + SHARED.end;
    start.memory = window.end - pool;
    let shared = guest.open_memory(Gpa(window.start + SHARED.start)..Gpa(pool))?;
    let shared = Mapping::new(shared).context("cannot map the guest's slots")?;
    let streams = inherited::take_streams()?;
    let signals = sys::signal_file(inherited::RELAYED).context("cannot take over the signals")?;
    let (doorbell, far_end) = UnixStream::pair()?;
    let kept = streams.iter().map(|(_, stream)| stream.as_raw_fd()).chain([far_end.as_raw_fd()]).collect();
    let cpus = divide_cpus(start.ring != 0)?;
    let job = Job::new(program, policy, &mut start, streams, cpus)?;
    let work = move |shared: Mapping| worker::serve(shared.leak(), Box::leak(Box::new(far_end)), job);
    let (worker, shared) = sandbox::fork(kept, shared, work).context("cannot start the worker")?;
    let worker = Worker(Some(worker));

    vcpu.reply(Reply::OK.0, start.as_bytes())?;
    let forwarding = if start.ring != 0 { Forwarding::Ring } else { Forwarding::Switch };
    let mut supervisor = Supervisor {
        guest: &guest,
        shared,
        worker,
        doorbell,
        signals,
        calibration,
        pool: pool..pool,
        end: window.end,
        finished: Finished {
            status: 0,
            forwarding,
            nested_run: nested_host::guests_are_contained()?,
            host_calls: 0,
            other_exits: 0,
            pool: 0,
        },
    };
    let status = supervisor.run(&mut vcpu)?;
    let finished =
        Finished { status, pool: supervisor.pool.end - supervisor.pool.start, ..supervisor.finished.clone() };
    drop(supervisor);
    guest.destroy()?;
    Ok(finished)
}

/// All but the address space.
fn start(program: &Program, options: &Options) -> Result<Start> {
    let spare_cpu = sched_getaffinity(None)?.count() > 1;
    let ring = options.forwarding.map_or(spare_cpu, |forwarding| forwarding == Forwarding::Ring);
    ensure!(spare_cpu || !ring, "the ring needs a second CPU: boot L1 with --smp 2");
    let (uid, gid) = options.user.unwrap_or_else(sandbox::unprivileged_user);
    let mut start = Start {
        pid: std::process::id(),
        parent: Pid::as_raw(process::getppid()) as u32,
        group: process::getpgrp().as_raw_pid() as u32,
        uid,
        gid,
        ring: ring.into(),
        trace: options.trace.into(),
        ..Start::new_zeroed()
    };
    inherited::pass_on(&mut start);
    ensure!(
        options.stops.len() + options.counts.len() <= MAX_WATCHES,
        "at most {MAX_WATCHES} addresses can be watched"
    );
    let watches = options.stops.iter().map(|at| (*at, 1)).chain(options.counts.iter().map(|at| (*at, 0)));
    for (place, (address, stop)) in start.watches.iter_mut().zip(watches) {
        *place = Watch { address: program.locate(address), stop };
    }
    Ok(start)
}

/// For the ring, keeps this CPU for the vCPU, which does not yield it, and returns the others.
fn divide_cpus(ring: bool) -> Result<CpuSet> {
    let mut others = sched_getaffinity(None)?;
    let mut own = CpuSet::new();
    let cpu = sched_getcpu();
    own.set(cpu);
    if ring {
        others.unset(cpu);
        sched_setaffinity(None, &own).context("cannot bind the vCPU to a CPU")?;
    }
    Ok(others)
}

/// Killed when dropped.
struct Worker(Option<Pid>);

impl Worker {
    /// The worker ends by itself only to end the program.
    fn status(&mut self) -> Result<u8> {
        let pid = self.0.take().context("the worker has ended")?;
        let status =
            process::waitpid(Some(pid), WaitOptions::empty())?.and_then(|(_, status)| status.exit_status());
        Ok(status.context("the worker was killed")? as u8)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some(pid) = self.0 {
            let _ = process::kill_process(pid, Signal::KILL);
            let _ = self.status();
        }
    }
}

struct Supervisor<'a> {
    guest: &'a Guest,
    shared: Mapping,
    worker: Worker,
    /// A byte in either direction means "look again".
    doorbell: UnixStream,
    signals: OwnedFd,
    calibration: Calibration,
    /// What the kernel has been given so far, and the end of the window.
    pool: Range<u64>,
    end: u64,
    finished: Finished,
}

impl Supervisor<'_> {
    fn run(&mut self, vcpu: &mut Vcpu<'_>) -> Result<u8> {
        self.doorbell.set_nonblocking(true)?;
        let mut has_waited = false;
        loop {
            self.calibration.renew(&self.shared, clock::now());
            let ended = match vcpu.run() {
                Ok(Exit::HostCall { code, data }) => return Err(unexpected(code, data)),
                Ok(Exit::Waiting) => {
                    if !std::mem::replace(&mut has_waited, true) {
                        eprintln!(
                            "confine: a Linux guest has taken the program's VMPL, so it waits until that one ends"
                        );
                    }
                    self.ending_signal()?
                }
                Ok(_) if self.shared.host_call.state.load(SeqCst) == state::SUBMITTED => self.answer()?,
                Ok(_) => self.preempt(vcpu)?,
                Err(Error::Contained(what)) => {
                    eprintln!("confine: killed: the program or its kernel {what}");
                    Some(KILLED)
                }
                Err(error) => return Err(error.into()),
            };
            if let Some(status) = ended {
                return Ok(status);
            }
        }
    }

    /// After a time slice. This and the next two return the program's status if it has ended.
    fn preempt(&mut self, vcpu: &Vcpu<'_>) -> Result<Option<u8>> {
        self.finished.other_exits += 1;
        if !self.listen(Some(Duration::ZERO))? {
            return self.worker.status().map(Some);
        }
        let has_news = self.shared.events.load(SeqCst) != self.shared.seen.load(SeqCst);
        if has_news || clock::now() >= self.shared.deadline.load(SeqCst) {
            vcpu.trap()?;
        }
        Ok(None)
    }

    fn ending_signal(&mut self) -> Result<Option<u8>> {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        let ending = sys::signal_file(ENDING.iter().map(|signal| signal_bit(signal.as_raw() as u32)).sum())?;
        Ok(rustix::io::read(ending, &mut info)
            .ok()
            .filter(|_| !sys::was_ignored(info[0].into()))
            .map(|_| 128 + info[0]))
    }

    fn answer(&mut self) -> Result<Option<u8>> {
        self.finished.host_calls += 1;
        let Message { number, lengths: [length, ..], .. } = self.shared.host_call.message();
        let code = u64::from(number);
        let mut data = vec![0; HOST_CALL_BYTES.min(length as usize)];
        self.shared.host_call.read(&mut data);
        let words: Vec<_> = data.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
        match (code, words.as_slice(), data.as_slice()) {
            (_, _, &[status]) if HostCall(code) == HostCall::EXIT => return Ok(Some(status)),
            (host_call::START, [], _) => {}
            (host_call::WAIT, &[seen, deadline], _) => {
                if !self.wait(seen, deadline)? {
                    return self.worker.status().map(Some);
                }
            }
            (host_call::GROW, [], _) if self.pool.end == self.end => {
                let size = (self.pool.end - self.pool.start) >> 20;
                eprintln!("confine: killed: the program needs more than its {size} MiB; raise --memory");
                return Ok(Some(KILLED));
            }
            (host_call::GROW, [], _) => self.pool.end += POOL_STEP,
            (host_call::MAKE_CODE, ..) => self.set_access(words, PageAccess::UserCode)?,
            (host_call::MAKE_DATA, ..) => self.set_access(words, PageAccess::Data)?,
            (host_call::STOP, &[number], _) => {
                let signal = STOPPING.into_iter().find(|signal| signal.as_raw() as u64 == number);
                let signal = signal.ok_or_else(|| unexpected(code, &data))?;
                let mask = sys::mask(libc::SIG_UNBLOCK, signal_bit(number as u32));
                process::kill_process(process::getpid(), signal)?;
                sys::mask(libc::SIG_SETMASK, mask);
            }
            _ => return Err(unexpected(code, &data)),
        }
        self.shared.host_call.post(&Message::default(), self.pool.end.as_bytes(), state::DONE);
        Ok(None)
    }

    /// The kernel gets no mask that is writable and executable, and no say over its own pages.
    fn set_access(&self, mut pages: Vec<u64>, access: PageAccess) -> Result<()> {
        ensure!(
            pages.iter().all(|page| self.pool.contains(page)),
            "the proxy kernel named a page outside its pool"
        );
        pages.sort_unstable();
        for run in pages.chunk_by(|low, high| low + PAGE == *high) {
            self.guest.set_access(Gpa(run[0])..Gpa(run[0] + run.len() as u64 * PAGE), access)?;
        }
        Ok(())
    }

    /// A full socket has rung already, and a closed one is noticed by [`Self::listen`].
    fn ring(&mut self) {
        let _ = self.doorbell.write(&[0]);
    }

    /// Returns whether the worker still lives.
    fn wait(&mut self, seen: u64, deadline: u64) -> Result<bool> {
        self.shared.waiting.store(1, SeqCst);
        self.ring();
        while self.shared.events.load(SeqCst) == seen {
            let left =
                (deadline != NEVER).then(|| Duration::from_nanos(deadline.saturating_sub(clock::now())));
            if !self.listen(left)? {
                return Ok(false);
            }
            if left == Some(Duration::ZERO) {
                break;
            }
        }
        self.shared.waiting.store(0, SeqCst);
        if self.finished.forwarding == Forwarding::Ring {
            self.ring();
        }
        Ok(true)
    }

    /// Waits for the doorbell or a signal, and passes the signal on. Returns whether the worker still lives.
    fn listen(&mut self, timeout: Option<Duration>) -> Result<bool> {
        let wanted = if self.shared.signal.is_full() { PollFlags::empty() } else { PollFlags::IN };
        let mut files = [PollFd::new(&self.doorbell, PollFlags::IN), PollFd::new(&self.signals, wanted)];
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        rustix::io::retry_on_intr(|| poll(&mut files, timeout.as_ref()))?;
        let [rung, signalled] = files.map(|file| !file.revents().is_empty());
        let mut info = [0u32; size_of::<libc::signalfd_siginfo>() / 4];
        if signalled && rustix::io::read(&self.signals, info.as_mut_bytes()).is_ok() {
            let [number, _, code, pid, uid, ..] = info;
            let pair = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low);
            // `ssi_ptr` is at byte 48.
            self.shared.signal.put([number.into(), code.into(), pair(pid, uid), pair(info[12], info[13])]);
            self.shared.events.fetch_add(1, SeqCst);
        }
        Ok(!rung || self.doorbell.read(info.as_mut_bytes()).is_ok_and(|count| count > 0))
    }
}
