//! The privileged side: launches the proxy kernel, sets its RMP masks and runs its vCPU.
//!
//! It sees none of the program's system calls, and takes only numbers from the kernel.

use crate::clock::{self, Calibration};
use crate::sys::{self, Mapping};
use crate::worker::{self, Job};
use crate::{Kernel, Policy, Program};
use anyhow::{Context, Result, anyhow, bail, ensure};
use confine_abi::{
    MAX_WATCHES, NEVER, PAGE, POOL_STEP, SHARED, Start, VERSION, Watch, host_call, signal_bit,
};
use nested_guest_abi::{HostCall, Nonce, POOL, Reply};
use nested_host::{Error, Exit, Guest, LaunchOptions, Vcpu};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{self, Pid, Signal, WaitOptions};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use sha2::{Digest, Sha256};
use snp_abi::Gpa;
use snp_abi::message::Message;
use snp_abi::passthrough::PageAccess;
use snp_abi::report::AttestationReport;
use std::io::{Read, Write};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

const NOBODY: u32 = 65534;

/// The signals that go on to the program.
const RELAYED: [i32; 8] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
    libc::SIGTERM,
    libc::SIGWINCH,
];

/// What a shell reports for a process that Linux killed for want of memory.
const OUT_OF_MEMORY: u8 = 128 + libc::SIGKILL as u8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Forwarding {
    /// Each call leaves the guest's level.
    Switch,
    /// The worker watches the slots from another CPU.
    Ring,
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// By default the ring, if this process may use more than one CPU.
    pub forwarding: Option<Forwarding>,
    /// Where the window starts. By default, the first free place in the stock L1's pool.
    pub base: Option<u64>,
    /// The worker's uid and gid. By default the caller's, or nobody's if that is root.
    pub user: Option<(u32, u32)>,
    pub trace: bool,
    /// The program ends when it reaches one of these addresses.
    pub stops: Vec<u64>,
    /// The hits on each of these are printed at the end.
    pub counts: Vec<u64>,
    /// Asks for a report over this nonce, before the program starts.
    pub nonce: Option<Nonce>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finished {
    /// The program's, or 128 and the signal that ended it.
    pub status: u8,
    pub forwarding: Forwarding,
    /// How often the proxy kernel left its level to call L1.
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

/// Runs the program on this process's standard streams. Refusals and traces go to standard error.
///
/// This is for the rest of a process's life: it must have one thread, which is left bound to one CPU and
/// with the signals blocked that went to the program.
pub fn run(
    kernel: &Kernel,
    program: Program,
    policy: Policy,
    options: &Options,
    mut on_report: impl FnMut(&AttestationReport) -> Result<()>,
) -> Result<Finished> {
    let calibration = Calibration::start();
    let mut start = start(kernel, &program, &policy, options)?;
    let mut launch_options = LaunchOptions::default();
    if options.nonce.is_some() {
        launch_options.host_data = host_data(&program, &policy);
    }
    let (guest, base) = launch(kernel, options.base, &launch_options)?;
    let at = |range: Range<u64>| Gpa(base + range.start)..Gpa(base + range.end);
    guest.set_access(at(0..kernel.memory), PageAccess::Data)?;
    guest.set_access(at(kernel.code.clone()), PageAccess::KernelCode)?;
    let mut vcpu = guest.boot_vcpu();
    boot(&guest, &mut vcpu, options.nonce.as_ref(), &mut on_report)?;

    let shared = Mapping::new(guest.open_memory(at(SHARED))?).context("cannot map the guest's slots")?;
    let signals = sys::signal_file(set_of(RELAYED)).context("cannot take over the signals")?;
    let cpus = divide_cpus(start.ring != 0)?;
    let job = Job::new(program, policy, &mut start, cpus)?;
    let (doorbell, far_end) = UnixStream::pair()?;
    let kept = far_end.as_raw_fd();
    let work = move |shared: Mapping| worker::serve(shared.leak(), Box::leak(Box::new(far_end)), job);
    let (worker, shared) = sys::fork(kept, shared, work).context("cannot start the worker")?;
    let worker = Worker(Some(worker));

    let forwarding = if start.ring != 0 { Forwarding::Ring } else { Forwarding::Switch };
    let mut supervisor = Supervisor {
        guest: &guest,
        shared,
        worker,
        doorbell,
        signals,
        calibration,
        pool: base + SHARED.end..base + SHARED.end,
        end: base + kernel.memory,
        finished: Finished { status: 0, forwarding, host_calls: 0, other_exits: 0, pool: 0 },
    };
    vcpu.reply(Reply::OK.0, start.as_bytes())?;
    let status = supervisor.run(&mut vcpu)?;
    let finished =
        Finished { status, pool: supervisor.pool.end - supervisor.pool.start, ..supervisor.finished.clone() };
    drop(supervisor);
    guest.destroy()?;
    Ok(finished)
}

fn set_of(signals: impl IntoIterator<Item = i32>) -> u64 {
    signals.into_iter().map(|signal| signal_bit(signal as u32)).sum()
}

/// All but the address space.
fn start(kernel: &Kernel, program: &Program, policy: &Policy, options: &Options) -> Result<Start> {
    let spare_cpu = sched_getaffinity(None)?.count() > 1;
    let ring = options.forwarding.map_or(spare_cpu, |forwarding| forwarding == Forwarding::Ring);
    ensure!(spare_cpu || !ring, "the ring needs a second CPU: boot L1 with --smp 2");
    let (uid, gid) = options.user.unwrap_or(match process::geteuid().as_raw() {
        0 => (NOBODY, NOBODY),
        uid => (uid, process::getegid().as_raw()),
    });
    let mut start = Start {
        memory: kernel.memory - SHARED.end,
        pid: std::process::id(),
        parent: Pid::as_raw(process::getppid()) as u32,
        group: process::getpgrp().as_raw_pid() as u32,
        uid,
        gid,
        ring: ring.into(),
        trace: options.trace.into(),
        rule_count: policy.rules.len() as u32,
        ignored: set_of(RELAYED.into_iter().filter(|signal| sys::is_ignored(*signal))),
        ..Start::new_zeroed()
    };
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
    let (mut others, mut own, cpu) = (sched_getaffinity(None)?, CpuSet::new(), sched_getcpu());
    own.set(cpu);
    if ring {
        others.unset(cpu);
        sched_setaffinity(None, &own).context("cannot bind the vCPU to a CPU")?;
    }
    Ok(others)
}

fn launch(kernel: &Kernel, base: Option<u64>, options: &LaunchOptions) -> Result<(Guest, u64)> {
    let mut at = base.unwrap_or(POOL.start);
    loop {
        match Guest::launch(&kernel.image(at)?, options) {
            Err(Error::WindowInUse(_)) if base.is_none() && at + kernel.memory < POOL.end => at += POOL_STEP,
            Err(Error::WindowInUse(_)) => {
                bail!("other guests leave no room for this one: stop one, or ask for less memory")
            }
            result => return Ok((result?, at)),
        }
    }
}

/// Runs the kernel until it is ready for the program. Nothing untrusted has run yet.
fn boot(
    guest: &Guest,
    vcpu: &mut Vcpu<'_>,
    nonce: Option<&Nonce>,
    on_report: &mut dyn FnMut(&AttestationReport) -> Result<()>,
) -> Result<()> {
    loop {
        let Exit::HostCall { code, data } = vcpu.run()? else { continue };
        let reply = match HostCall(code) {
            HostCall::NONCE => nonce.map(|nonce| nonce.to_vec()).unwrap_or_default(),
            HostCall::GUEST_REQUEST => {
                let mut request = Message::default();
                request.as_mut_bytes()[..data.len()].copy_from_slice(data);
                guest.request(&request)?.used_bytes().to_vec()
            }
            HostCall::REPORT => {
                on_report(
                    &AttestationReport::read_from_bytes(data)
                        .ok()
                        .context("the report has the wrong size")?,
                )?;
                Vec::new()
            }
            HostCall(host_call::READY) if data == VERSION.as_bytes() => return Ok(()),
            _ => return Err(unexpected(code, data)),
        };
        vcpu.reply(Reply::OK.0, &reply)?;
    }
}

fn unexpected(code: u64, data: &[u8]) -> anyhow::Error {
    match HostCall(code) {
        HostCall::PRINT => anyhow!("the proxy kernel failed: {}", data.trim_ascii().escape_ascii()),
        _ => anyhow!("the proxy kernel made the call {code:#x}, which this version does not expect"),
    }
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
        loop {
            self.calibration.renew(&self.shared, clock::now());
            let Exit::HostCall { code, data } = vcpu.run()? else {
                self.finished.other_exits += 1;
                if !self.listen(Some(Duration::ZERO))? {
                    return self.worker.status();
                }
                let has_news = self.shared.events.load(SeqCst) != self.shared.seen.load(SeqCst);
                if has_news || clock::now() >= self.shared.deadline.load(SeqCst) {
                    vcpu.trap()?;
                }
                continue;
            };
            self.finished.host_calls += 1;
            let words: Vec<_> = data.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
            match (code, words.as_slice(), data) {
                (_, _, &[status]) if HostCall(code) == HostCall::EXIT => return Ok(status),
                (host_call::WAIT, &[seen, deadline], _) => {
                    if !self.wait(seen, deadline)? {
                        return self.worker.status();
                    }
                }
                (host_call::GROW, [], _) if self.pool.end == self.end => {
                    let size = (self.pool.end - self.pool.start) >> 20;
                    eprintln!("confine: killed: the program needs more than its {size} MiB; raise --memory");
                    return Ok(OUT_OF_MEMORY);
                }
                (host_call::GROW, [], _) => self.pool.end += POOL_STEP,
                (host_call::MAKE_CODE, ..) => self.set_access(words, PageAccess::UserCode)?,
                (host_call::MAKE_DATA, ..) => self.set_access(words, PageAccess::Data)?,
                _ => return Err(unexpected(code, data)),
            }
            vcpu.reply(Reply::OK.0, self.pool.end.as_bytes())?;
        }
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
        let mut files =
            [PollFd::new(&self.doorbell, PollFlags::IN), PollFd::new(&self.signals, PollFlags::IN)];
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        rustix::io::retry_on_intr(|| poll(&mut files, timeout.as_ref()))?;
        let [rung, signalled] = files.map(|file| !file.revents().is_empty());
        let mut bytes = [0; size_of::<libc::signalfd_siginfo>()];
        if signalled && rustix::io::read(&self.signals, &mut bytes).is_ok() {
            self.shared.signals.fetch_or(signal_bit(bytes[0].into()), SeqCst);
            self.shared.events.fetch_add(1, SeqCst);
        }
        Ok(!rung || self.doorbell.read(&mut bytes).is_ok_and(|count| count > 0))
    }
}
