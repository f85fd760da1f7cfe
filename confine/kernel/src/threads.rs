//! Threads: what they wait for, which one runs, and the calls that make, end and wake them.

use crate::dispatch::{Outcome, Served};
use crate::forward::Transfer;
use crate::machine::FloatingPoint;
use crate::process::Process;
use crate::sigframe::AlternateStack;
use confine_abi::calls::Arguments;
use confine_abi::shared::kind;
use confine_abi::{MAX_THREADS, NEVER, Registers, USER};
use core::sync::atomic::Ordering::SeqCst;
use linux_raw_sys::general::*;
use syscalls::Errno;

/// Shorter than the SVSM's, so that a thread's turn is over whenever the SVSM preempts it.
const TIME_SLICE: u64 = 5_000_000;

/// What a thread's system call waits for, besides its deadline and signals.
pub enum Wait {
    /// `left` is where to write the time that remains after a signal.
    Sleep {
        left: u64,
    },
    Futex {
        address: u64,
        bits: u32,
    },
    /// One of `set`, whose description goes to `info`.
    Signal {
        set: u64,
        info: u64,
    },
    Host(Transfer),
}

pub struct Thread {
    pub id: u32,
    /// During a system call, they still hold its number and its arguments.
    pub registers: Registers,
    pub floating_point: FloatingPoint,
    pub fs_base: u64,
    pub wait: Option<Wait>,
    pub deadline: u64,
    pub pending: u64,
    pub blocked: u64,
    /// The mask to go back to after a call that waits under another.
    pub blocked_before: Option<u64>,
    /// The call that a signal interrupted, if SA_RESTART applies to it.
    pub restart: Option<u64>,
    pub alternate_stack: AlternateStack,
    /// Zeroed and woken when the thread ends.
    pub clear_on_exit: u64,
}

impl Thread {
    pub fn new(id: u32, registers: Registers) -> Self {
        Self {
            id,
            registers,
            floating_point: FloatingPoint::initial(),
            fs_base: 0,
            wait: None,
            deadline: NEVER,
            pending: 0,
            blocked: 0,
            blocked_before: None,
            restart: None,
            alternate_stack: AlternateStack::default(),
            clear_on_exit: 0,
        }
    }
}

impl Process {
    /// Makes a thread that can run the current one, and waits if there is none.
    pub fn schedule(&mut self) {
        let shared = self.link().shared;
        loop {
            let seen = shared.events.load(SeqCst);
            let timed = self.threads.len() > 1 || self.next_deadline() != NEVER;
            let now = if timed { self.link().now() } else { 0 };
            self.expire_alarm(now);
            if self.threads.iter().any(|thread| matches!(thread.wait, Some(Wait::Host(_)))) {
                self.resume_transfers();
            }
            self.route_signals(shared.signals.swap(0, SeqCst));
            (0..self.threads.len()).for_each(|index| self.attend(index, now));

            let (count, mut deadline) = (self.threads.len(), self.next_deadline());
            let first = self.current + usize::from(now >= self.times.slice_end);
            let mut ready =
                (first..first + count).map(|at| at % count).filter(|at| self.threads[*at].wait.is_none());
            if let Some(next) = ready.next() {
                if next != self.current || now >= self.times.slice_end {
                    (self.current, self.times.slice_end) = (next, now + TIME_SLICE);
                }
                if ready.next().is_some() {
                    deadline = deadline.min(self.times.slice_end);
                }
                shared.seen.store(seen, SeqCst);
                shared.deadline.store(deadline, SeqCst);
                return self.load_current();
            }
            let before = self.link().now();
            self.link().wait(seen, deadline);
            self.times.idle += self.link().now() - before;
        }
    }

    fn next_deadline(&self) -> u64 {
        self.threads.iter().map(|thread| thread.deadline).fold(self.times.alarm, u64::min)
    }

    fn load_current(&mut self) {
        let (machine, id) = (&mut *self.space.backing.machine, self.threads[self.current].id);
        let previous = core::mem::replace(&mut self.loaded, id);
        if previous != id {
            if let Some(thread) = self.threads.iter_mut().find(|thread| thread.id == previous) {
                machine.save_floating_point(&mut thread.floating_point);
            }
            machine.load_floating_point(&self.threads[self.current].floating_point);
            machine.set_fs_base(self.threads[self.current].fs_base);
        }
    }

    /// Ends a thread's wait, if its time has come.
    fn attend(&mut self, index: usize, now: u64) {
        let thread = &mut self.threads[index];
        let Some(wait) = thread.wait.take() else { return };
        let (signalled, deadline) = (thread.pending & !thread.blocked != 0, thread.deadline);
        let served = match wait {
            Wait::Host(transfer) if signalled => self.interrupt(index, transfer),
            Wait::Signal { set, info } if thread.pending & set != 0 => self.take_signal(index, set, info),
            Wait::Sleep { .. } if now >= deadline => Ok(Outcome::Done(0)),
            Wait::Futex { .. } if now >= deadline => Err(Errno::ETIMEDOUT),
            Wait::Signal { .. } if now >= deadline => Err(Errno::EAGAIN),
            Wait::Sleep { left } if signalled => self.write_time(left, deadline - now).and(Err(Errno::EINTR)),
            Wait::Futex { .. } if signalled && deadline == NEVER => Err(Errno::ERESTARTSYS),
            Wait::Futex { .. } | Wait::Signal { .. } if signalled => Err(Errno::EINTR),
            wait => Ok(Outcome::Wait(wait, deadline)),
        };
        self.conclude(index, served);
    }

    pub fn clone_thread(
        &mut self,
        [flags, stack, parent_id, child_id, tls, _]: Arguments,
    ) -> Result<u64, Errno> {
        const THREAD: u32 = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD;
        let has = |wanted: u32| flags as u32 & wanted == wanted;
        if !has(THREAD) || has(CLONE_VFORK) {
            self.report_call(kind::UNSUPPORTED, 0);
            return Err(Errno::ENOSYS);
        }
        if has(CLONE_SETTLS) && tls >= USER.end {
            return Err(Errno::EPERM);
        }
        let id = self.last_id + 1;
        if self.threads.len() == MAX_THREADS || id > FUTEX_TID_MASK {
            return Err(Errno::EAGAIN);
        }
        self.last_id = id;
        for (flag, address) in [(CLONE_PARENT_SETTID, parent_id), (CLONE_CHILD_SETTID, child_id)] {
            self.space.write_optional(if has(flag) { address } else { 0 }, &id)?;
        }
        let parent = &self.threads[self.current];
        let rsp = if stack == 0 { parent.registers.rsp } else { stack };
        let mut child = Thread {
            fs_base: if has(CLONE_SETTLS) { tls } else { parent.fs_base },
            blocked: parent.blocked,
            clear_on_exit: if has(CLONE_CHILD_CLEARTID) { child_id } else { 0 },
            ..Thread::new(id, Registers { rax: 0, rsp, ..parent.registers })
        };
        self.link().machine.save_floating_point(&mut child.floating_point);
        self.threads.push(child);
        Ok(id.into())
    }

    pub fn exit_thread(&mut self, status: u8) {
        if self.threads.len() == 1 {
            self.ended = Some(status);
            return;
        }
        let address = self.threads.remove(self.current).clear_on_exit;
        self.current %= self.threads.len();
        if self.space.write(address, &0u32).is_ok() {
            self.wake(address, FUTEX_BITSET_MATCH_ANY, 1);
        }
    }

    pub fn arch_prctl(&mut self, code: u32, address: u64) -> Result<u64, Errno> {
        const SET_FS: u32 = 0x1002;
        const GET_FS: u32 = 0x1003;
        match code {
            SET_FS if address >= USER.end => Err(Errno::EPERM),
            SET_FS => {
                self.thread().fs_base = address;
                self.link().machine.set_fs_base(address);
                Ok(0)
            }
            GET_FS => self.space.write(address, &self.threads[self.current].fs_base).map(|()| 0),
            _ => Err(Errno::EINVAL),
        }
    }

    pub fn futex(&mut self, [address, operation, value, timeout, other, extra]: Arguments) -> Served {
        let (operation, value, extra) = (operation as u32, value as u32, extra as u32);
        let command = operation & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME);
        let with_bits = matches!(command, FUTEX_WAIT_BITSET | FUTEX_WAKE_BITSET);
        let bits = if with_bits { extra } else { FUTEX_BITSET_MATCH_ANY };
        if !address.is_multiple_of(4) || bits == 0 {
            return Err(Errno::EINVAL);
        }
        match command {
            FUTEX_WAIT | FUTEX_WAIT_BITSET => {
                let clock =
                    if operation & FUTEX_CLOCK_REALTIME != 0 { CLOCK_REALTIME } else { CLOCK_MONOTONIC };
                let deadline = self.deadline(timeout, with_bits.then_some(clock))?;
                match self.space.read::<u32>(address)? == value {
                    true => Ok(Outcome::Wait(Wait::Futex { address, bits }, deadline)),
                    false => Err(Errno::EAGAIN),
                }
            }
            FUTEX_WAKE | FUTEX_WAKE_BITSET => Ok(Outcome::Done(self.wake(address, bits, value))),
            FUTEX_CMP_REQUEUE if self.space.read::<u32>(address)? != extra => Err(Errno::EAGAIN),
            FUTEX_REQUEUE | FUTEX_CMP_REQUEUE => {
                let woken = self.wake(address, bits, value);
                let waiting = self.threads.iter_mut().filter_map(|thread| match &mut thread.wait {
                    Some(Wait::Futex { address: waited, .. }) if *waited == address => Some(waited),
                    _ => None,
                });
                let moved = waiting.take(timeout as u32 as usize).fold(0, |moved, waited| {
                    *waited = other;
                    moved + 1
                });
                Ok(Outcome::Done(woken + moved))
            }
            _ => {
                self.report_call(kind::UNSUPPORTED, 0);
                Err(Errno::ENOSYS)
            }
        }
    }

    /// Starts after the current thread, so that no waiter is always last.
    fn wake(&mut self, at: u64, wanted: u32, most: u32) -> u64 {
        let (count, mut woken) = (self.threads.len(), 0);
        for index in (self.current + 1..=self.current + count).map(|index| index % count) {
            let waits = |wait: &mut Wait| matches!(*wait, Wait::Futex { address, bits } if address == at && bits & wanted != 0);
            if woken < most && self.threads[index].wait.take_if(waits).is_some() {
                self.conclude(index, Ok(Outcome::Done(0)));
                woken += 1;
            }
        }
        woken.into()
    }
}
