//! A system call's way: through the filter, then to this kernel or to the host, then back.

use crate::process::Process;
use crate::threads::Wait;
use crate::time::{SECOND, timeval};
use confine_abi::calls::{Arguments, Call};
use confine_abi::filter::{Verdict, screen};
use confine_abi::shared::{Message, kind};
use confine_abi::{MAX_DESCRIPTORS, NEVER, Registers, STACK};
use linux_raw_sys::general::*;
use syscalls::{Errno, Sysno};

const TICK: u64 = SECOND / 100;

pub enum Outcome {
    Done(u64),
    /// With its deadline.
    Wait(Wait, u64),
    /// The thread has ended, or has other registers.
    Gone,
}

/// ERESTARTSYS is an EINTR that SA_RESTART applies to.
pub type Served = Result<Outcome, Errno>;

fn decode(registers: &Registers) -> (u32, Arguments, Option<Call>) {
    let Registers { rax, rdi, rsi, rdx, r10, r8, r9, .. } = *registers;
    let arguments = [rdi, rsi, rdx, r10, r8, r9];
    let call = Call::find(rax as u32, &arguments);
    (rax as u32, call.map_or(arguments, |call| call.normalize(&arguments)), call)
}

impl Process {
    pub fn system_call(&mut self) {
        let (number, arguments, call) = decode(&self.thread().registers);
        let served = match (screen(&self.rules, number, &arguments), call) {
            // C libraries try these, and do without.
            (_, None) if matches!(Sysno::new(number as usize), Some(Sysno::clone3 | Sysno::rseq)) => {
                Err(Errno::ENOSYS)
            }
            (Verdict::ALLOW, Some(call)) if call.forwarded => self.forward(call, arguments),
            (Verdict::ALLOW, Some(call)) => self.serve(call.number, arguments),
            (Verdict::ALLOW, None) => {
                self.report_call(kind::UNSUPPORTED, 0);
                Err(Errno::ENOSYS)
            }
            (verdict, _) => {
                self.report_call(kind::REFUSED, verdict.0.into());
                if verdict == Verdict::KILL {
                    return self.die_of(SIGSYS);
                }
                Err(Errno::new(verdict.0 as i32))
            }
        };
        self.conclude(self.current, served);
    }

    /// Ends a thread's call, or has it wait.
    pub fn conclude(&mut self, index: usize, served: Served) {
        let thread = &mut self.threads[index];
        let result = match served {
            Ok(Outcome::Gone) => return,
            Ok(Outcome::Wait(wait, deadline)) => {
                (thread.wait, thread.deadline) = (Some(wait), deadline);
                return;
            }
            Ok(Outcome::Done(value)) => value as i64,
            Err(Errno::ERESTARTSYS) => {
                thread.restart = Some(thread.registers.rax);
                (-Errno::EINTR.into_raw()).into()
            }
            Err(errno) => (-errno.into_raw()).into(),
        };
        thread.deadline = NEVER;
        if self.is_traced() {
            self.report(index, kind::TRACE, result);
        }
        self.threads[index].registers.rax = result as u64;
    }

    /// Tells the host something about the current call.
    pub fn report_call(&mut self, kind: u32, result: i64) {
        self.report(self.current, kind, result);
    }

    fn report(&mut self, index: usize, kind: u32, result: i64) {
        let (number, arguments, call) = decode(&self.threads[index].registers);
        let thread = self.threads[index].id;
        let mut message = Message { kind, number, thread, arguments, result, ..Message::default() };
        let data = call.map(|call| self.preview(call, &mut message)).unwrap_or_default();
        self.link().ask(&message, &data);
    }

    fn serve(&mut self, number: Sysno, arguments: Arguments) -> Served {
        let [a, b, c, d, ..] = arguments;
        match number {
            Sysno::exit | Sysno::exit_group | Sysno::rt_sigreturn => {
                if self.is_traced() {
                    self.report_call(kind::TRACE, 0);
                }
                match number {
                    Sysno::exit => self.exit_thread(a as u8),
                    Sysno::exit_group => self.ended = Some(a as u8),
                    _ => self.sigreturn(),
                }
                Ok(Outcome::Gone)
            }
            Sysno::futex => self.futex(arguments),
            Sysno::nanosleep => self.sleep(CLOCK_MONOTONIC, 0, a, b),
            Sysno::clock_nanosleep => self.sleep(a as u32, b as u32, c, d),
            Sysno::pause | Sysno::rt_sigsuspend => self.pause(a),
            Sysno::rt_sigtimedwait => self.sigtimedwait(a, b, c),
            _ => self.serve_at_once(number, arguments).map(Outcome::Done),
        }
    }

    fn serve_at_once(&mut self, number: Sysno, arguments: Arguments) -> Result<u64, Errno> {
        let [a, b, c, d, ..] = arguments;
        let zero = |()| 0;
        match number {
            Sysno::brk => Ok(self.brk(a)),
            Sysno::mmap => self.mmap(arguments),
            Sysno::munmap => self.munmap(a, b),
            Sysno::mremap => self.mremap(arguments),
            Sysno::mprotect => self.mprotect(a, b, c),
            Sysno::madvise => self.madvise(a, b, c as u32),
            Sysno::msync => self.madvise(a, b, MADV_NORMAL),

            Sysno::clone => self.clone_thread(arguments),
            Sysno::arch_prctl => self.arch_prctl(a as u32, b),
            Sysno::set_tid_address => {
                self.thread().clear_on_exit = a;
                Ok(self.thread().id.into())
            }
            Sysno::sched_yield => {
                self.times.slice_end = 0;
                Ok(0)
            }
            Sysno::sched_getaffinity if b < 8 => Err(Errno::EINVAL),
            Sysno::sched_getaffinity => self.space.write(c, &1u64).map(|()| 8),
            Sysno::getcpu => {
                self.space.write_optional(a, &0u32).and(self.space.write_optional(b, &0u32)).map(zero)
            }

            Sysno::rt_sigaction => self.sigaction(a as u32, b, c),
            Sysno::rt_sigprocmask => self.sigprocmask(a as u32, b, c),
            Sysno::rt_sigpending => {
                self.space.write(a, &(self.signals.pending | self.threads[self.current].pending)).map(zero)
            }
            Sysno::sigaltstack => self.sigaltstack(a, b),
            Sysno::kill => self.send(a as u32, None, b as u32),
            Sysno::tkill => self.send(self.start.pid, Some(a as u32), b as u32),
            Sysno::tgkill => self.send(a as u32, Some(b as u32), c as u32),

            Sysno::clock_gettime => self
                .clock(a as u32)
                .and_then(|time| self.space.write(b, &[time / SECOND, time % SECOND]))
                .map(zero),
            Sysno::clock_getres => self.clock(a as u32).and_then(|_| self.write_time(b, 1)).map(zero),
            Sysno::gettimeofday => {
                let time = timeval(self.clock(CLOCK_REALTIME)?);
                self.space.write_optional(a, &time).and(self.space.write_optional(b, &0u64)).map(zero)
            }
            Sysno::time => {
                let seconds = self.clock(CLOCK_REALTIME)? / SECOND;
                self.space.write_optional(a, &seconds).map(|()| seconds)
            }
            Sysno::alarm => Ok(self.alarm(a as u32)),
            Sysno::getitimer => self.interval_timer(a as u32, 0, b),
            Sysno::setitimer => self.interval_timer(a as u32, b, c),
            Sysno::times => {
                let used = self.clock(CLOCK_PROCESS_CPUTIME_ID)? / TICK;
                self.space.write_optional(a, &[used, 0, 0, 0])?;
                Ok(self.link().now() / TICK)
            }
            Sysno::getrusage => {
                let mut usage = [[0; 2]; 9];
                if a as i32 != RUSAGE_CHILDREN {
                    usage[0] = timeval(self.clock(CLOCK_PROCESS_CPUTIME_ID)?);
                }
                self.space.write(b, &usage).map(zero)
            }
            Sysno::sysinfo => {
                // The uptime, total and free memory, one process, and sizes in bytes.
                let mut info = [0; 14];
                (info[0], info[4], info[5]) =
                    (self.link().now() / SECOND, self.start.memory, self.start.memory);
                (info[10], info[13]) = (1, 1);
                self.space.write(a, &info).map(zero)
            }

            Sysno::getpid => Ok(self.start.pid.into()),
            Sysno::getppid => Ok(self.start.parent.into()),
            Sysno::getpgrp => Ok(self.start.group.into()),
            Sysno::gettid => Ok(self.thread().id.into()),
            Sysno::getuid | Sysno::geteuid => Ok(self.start.uid.into()),
            Sysno::getgid | Sysno::getegid => Ok(self.start.gid.into()),
            Sysno::setuid if a as u32 == self.start.uid => Ok(0),
            Sysno::setgid if a as u32 == self.start.gid => Ok(0),
            Sysno::setuid | Sysno::setgid => Err(Errno::EPERM),
            Sysno::getgroups => Ok(0),
            Sysno::wait4 => Err(Errno::ECHILD),
            Sysno::getrlimit => self.limit(a as u32, b),
            Sysno::prlimit64 if c != 0 => Err(Errno::EPERM),
            Sysno::prlimit64 => self.limit(b as u32, d),
            // Linux's answer to an option that it lacks.
            Sysno::prctl => Err(Errno::EINVAL),
            // set_robust_list. C libraries try it, and then refuse robust mutexes themselves.
            _ => Err(Errno::ENOSYS),
        }
    }

    fn limit(&mut self, resource: u32, to: u64) -> Result<u64, Errno> {
        let limit = match resource {
            RLIMIT_STACK => STACK.end - STACK.start,
            RLIMIT_NOFILE => MAX_DESCRIPTORS as u64,
            RLIMIT_CORE => 0,
            RLIM_NLIMITS.. => return Err(Errno::EINVAL),
            _ => u64::MAX,
        };
        self.space.write_optional(to, &[limit; 2]).map(|()| 0)
    }
}
