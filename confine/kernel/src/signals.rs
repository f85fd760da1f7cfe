//! Signals: their actions and masks, and which thread gets each. None is queued twice.

use crate::dispatch::{Outcome, Served};
use crate::machine::Trap;
use crate::process::Process;
use crate::threads::{Thread, Wait};
use confine_abi::shared::kind;
use confine_abi::{NEVER, signal_bit};
use linux_raw_sys::general::*;
use syscalls::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const DEFAULT: u64 = 0;
const IGNORE: u64 = 1;

pub const UNBLOCKABLE: u64 = signal_bit(SIGKILL) | signal_bit(SIGSTOP);

/// Those that do nothing by default, and those that would stop the program, which it cannot do to itself.
const HARMLESS: [u32; 8] = [SIGCHLD, SIGCONT, SIGURG, SIGWINCH, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU];

/// The kernel's `struct sigaction`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Action {
    pub handler: u64,
    pub flags: u64,
    pub restorer: u64,
    pub mask: u64,
}

/// What a handler is told.
#[derive(Clone, Copy)]
pub struct Cause {
    pub code: i32,
    /// Of a fault. For a signal that was sent, this place holds the sender's pid and uid.
    pub address: u64,
    pub trap: Trap,
}

impl Cause {
    /// A `siginfo_t`.
    pub fn info(&self, signal: u32) -> [u64; 16] {
        let mut info = [0; _];
        info[..3].copy_from_slice(&[signal.into(), self.code as u32 as u64, self.address]);
        info
    }
}

pub struct Signals {
    actions: [Action; 64],
    /// For the program as a whole, until a thread can take them.
    pub pending: u64,
    /// Those that were last sent to one thread. glibc's cancellation checks for that.
    directed: u64,
}

impl Signals {
    pub fn new(ignored: u64) -> Self {
        let action = |index: usize| Action { handler: ignored >> index & IGNORE, ..Action::default() };
        Self { actions: core::array::from_fn(action), pending: 0, directed: 0 }
    }

    pub fn action(&mut self, signal: u32) -> &mut Action {
        &mut self.actions[signal as usize - 1]
    }

    fn ignores(&mut self, signal: u32) -> bool {
        let handler = self.action(signal).handler;
        handler == IGNORE || (handler == DEFAULT && HARMLESS.contains(&signal))
    }
}

fn members(set: u64) -> impl Iterator<Item = u32> {
    let sets = core::iter::successors(Some(set), |set| Some(set & set.checked_sub(1)?));
    sets.take_while(|set| *set != 0).map(|set| set.trailing_zeros() + 1)
}

impl Process {
    pub fn die_of(&mut self, signal: u32) {
        self.ended.get_or_insert(128 + signal as u8);
    }

    /// Whether a handler would run now in the current thread.
    pub fn can_catch(&mut self, signal: u32) -> bool {
        self.signals.action(signal).handler > IGNORE && self.thread().blocked & signal_bit(signal) == 0
    }

    /// Hands the program's signals, and those from outside, to threads that can take them.
    pub fn route_signals(&mut self, outside: u64) {
        self.signals.pending |= outside;
        for bit in members(self.signals.pending).map(signal_bit) {
            let takes = |thread: &&mut Thread| {
                thread.blocked & bit == 0
                    || matches!(thread.wait, Some(Wait::Signal { set, .. }) if set & bit != 0)
            };
            if let Some(thread) = self.threads.iter_mut().find(takes) {
                thread.pending |= bit;
                self.signals.pending &= !bit;
                self.signals.directed &= !bit;
            }
        }
        for thread in &mut self.threads {
            for signal in
                members(thread.pending & !thread.blocked).filter(|signal| self.signals.ignores(*signal))
            {
                thread.pending &= !signal_bit(signal);
            }
        }
    }

    fn sent(&self, signal: u32) -> Cause {
        let code = if self.signals.directed & signal_bit(signal) != 0 { SI_TKILL } else { SI_USER as i32 };
        let address = u64::from(self.start.uid) << 32 | u64::from(self.start.pid);
        Cause { code, address, trap: Trap { vector: 0, error: 0 } }
    }

    /// Acts on the current thread's signals, before it goes back to user mode.
    pub fn deliver_signals(&mut self) {
        while let (Some(signal), None) =
            (members(self.thread().pending & !self.thread().blocked).next(), self.ended)
        {
            self.thread().pending &= !signal_bit(signal);
            if self.is_traced() {
                let thread = self.thread().id;
                self.link().tell(kind::SIGNAL, thread, [signal.into(), 0, 0, 0, 0, 0]);
            }
            if self.can_catch(signal) {
                self.enter_handler(signal, self.sent(signal));
            } else if !self.signals.ignores(signal) {
                self.die_of(signal);
            }
        }
        let thread = self.thread();
        thread.restart = None;
        thread.blocked = thread.blocked_before.take().unwrap_or(thread.blocked);
    }

    /// Sends a signal to one thread, or to the program. No other process exists.
    pub fn send(&mut self, pid: u32, thread: Option<u32>, signal: u32) -> Result<u64, Errno> {
        let bit = match signal {
            0 => 0,
            1..=64 => signal_bit(signal),
            _ => return Err(Errno::EINVAL),
        };
        match thread {
            None if pid == self.start.pid || pid == 0 => self.signals.pending |= bit,
            Some(id) if pid == self.start.pid => {
                self.threads.iter_mut().find(|thread| thread.id == id).ok_or(Errno::ESRCH)?.pending |= bit;
                self.signals.directed |= bit;
            }
            _ => return Err(Errno::ESRCH),
        }
        Ok(0)
    }

    pub fn sigaction(&mut self, signal: u32, new: u64, old: u64) -> Result<u64, Errno> {
        if !(1..=64).contains(&signal) || (new != 0 && signal_bit(signal) & UNBLOCKABLE != 0) {
            return Err(Errno::EINVAL);
        }
        let new = self.space.read_optional(new)?;
        self.space.write_optional(old, self.signals.action(signal))?;
        if let Some(new) = new {
            *self.signals.action(signal) = new;
        }
        Ok(0)
    }

    pub fn sigprocmask(&mut self, how: u32, new: u64, old: u64) -> Result<u64, Errno> {
        let before = self.thread().blocked;
        self.thread().blocked = !UNBLOCKABLE
            & match (self.space.read_optional::<u64>(new)?, how) {
                (None, _) => before,
                (Some(set), SIG_BLOCK) => before | set,
                (Some(set), SIG_UNBLOCK) => before & !set,
                (Some(set), SIG_SETMASK) => set,
                _ => return Err(Errno::EINVAL),
            };
        self.space.write_optional(old, &before).map(|()| 0)
    }

    /// Blocks the set at `address`, if there is one, for the length of the current call.
    pub fn block_meanwhile(&mut self, address: u64) -> Result<(), Errno> {
        if let Some(set) = self.space.read_optional::<u64>(address)? {
            let thread = self.thread();
            thread.blocked_before = Some(core::mem::replace(&mut thread.blocked, set & !UNBLOCKABLE));
        }
        Ok(())
    }

    pub fn sigtimedwait(&mut self, set: u64, info: u64, timeout: u64) -> Served {
        let set = self.space.read::<u64>(set)? & !UNBLOCKABLE;
        Ok(Outcome::Wait(Wait::Signal { set, info }, self.deadline(timeout, None)?))
    }

    pub fn pause(&mut self, mask: u64) -> Served {
        self.block_meanwhile(mask).map(|()| Outcome::Wait(Wait::Sleep { left: 0 }, NEVER))
    }

    pub fn take_signal(&mut self, index: usize, set: u64, info: u64) -> Served {
        let signal = members(self.threads[index].pending & set).next().ok_or(Errno::EAGAIN)?;
        self.threads[index].pending &= !signal_bit(signal);
        self.space.write_optional(info, &self.sent(signal).info(signal))?;
        Ok(Outcome::Done(signal.into()))
    }
}
