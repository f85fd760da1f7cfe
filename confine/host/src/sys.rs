//! The calls to Linux that have no safe wrapper.

#![allow(unsafe_code)]

use confine_abi::calls::Arguments;
use confine_abi::shared::Shared;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::process::Pid;
use std::io;
use std::ops::Deref;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::thread::JoinHandleExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::JoinHandle;
use syscalls::{Errno, Sysno};

/// Takes a helper thread out of a blocking call.
const INTERRUPT: i32 = libc::SIGURG;

/// # Safety
///
/// Each argument that the call takes for a pointer must be null, or good for all that it does with it.
pub unsafe fn system_call(number: Sysno, arguments: Arguments) -> Result<u64, Errno> {
    let [a, b, c, d, e, f] = arguments.map(|argument| argument as usize);
    // SAFETY: the caller vouches for the arguments.
    unsafe { syscalls::syscall6(number, a, b, c, d, e, f) }.map(|result| result as u64)
}

pub fn time_stamp() -> u64 {
    // SAFETY: this only reads the counter.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// The guest's open pages.
pub struct Mapping(*mut Shared);

impl Mapping {
    pub fn new(file: OwnedFd) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: Linux picks an address that nothing uses.
        let start =
            unsafe { mmap(std::ptr::null_mut(), size_of::<Shared>(), access, MapFlags::SHARED, file, 0) }?;
        Ok(Self(start.cast()))
    }

    /// For the worker, which never unmaps it.
    pub fn leak(self) -> &'static Shared {
        Box::leak(Box::new(self))
    }
}

impl Deref for Mapping {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        // SAFETY: it is mapped, and all atomics, for which any bytes and any change are valid.
        unsafe { &*self.0 }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: no reference outlives `self`.
        let _ = unsafe { munmap(self.0.cast(), size_of::<Shared>()) };
    }
}

/// Runs `child` in a copy of this process, which must have one thread. Of the descriptors above standard
/// error, the copy has only `kept`. Each process gets its own `both`.
pub fn fork<T>(kept: RawFd, both: T, child: impl FnOnce(T) -> u8) -> io::Result<(Pid, T)> {
    // SAFETY: with one thread, no lock is held.
    let pid = unsafe { libc::fork() };
    if pid != 0 {
        return Pid::from_raw(pid.max(0)).map(|pid| (pid, both)).ok_or_else(io::Error::last_os_error);
    }
    let closed =
        [[3, kept as u64 - 1], [kept as u64 + 1, u32::MAX.into()]].into_iter().all(|[first, last]| {
            // SAFETY: the owners of these descriptors are never used or dropped here, since this never returns.
            first > last || unsafe { system_call(Sysno::close_range, [first, last, 0, 0, 0, 0]) }.is_ok()
        });
    let status = closed.then(|| catch_unwind(AssertUnwindSafe(|| child(both))).unwrap_or(1));
    // SAFETY: this ends the process, and runs none of the parent's destructors.
    unsafe { libc::_exit(status.unwrap_or(1).into()) }
}

/// Blocks a set of signals, and returns a file to read them from.
pub fn signal_file(set: u64) -> io::Result<OwnedFd> {
    let address = (&raw const set).expose_provenance() as u64;
    let flags = (libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) as u64;
    // SAFETY: both calls read the set, and the second makes a new descriptor.
    unsafe {
        system_call(Sysno::rt_sigprocmask, [libc::SIG_BLOCK as u64, address, 0, 8, 0, 0])
            .and_then(|_| system_call(Sysno::signalfd4, [u64::MAX, address, 8, flags, 0, 0]))
            .map(|fd| OwnedFd::from_raw_fd(fd as i32))
            .map_err(|errno| io::Error::from_raw_os_error(errno.into_raw()))
    }
}

pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid action, and this only reads the current one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Makes [`interrupt`] end a blocking call with EINTR.
pub fn allow_interrupts() {
    extern "C" fn ignore(_: i32) {}
    // SAFETY: zeros are a valid action, and the handler does nothing.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = ignore as *const () as usize;
        libc::sigaction(INTERRUPT, &action, std::ptr::null_mut());
    }
}

pub fn interrupt(thread: &JoinHandle<()>) {
    // SAFETY: a thread's id is good until it is joined or detached.
    unsafe { libc::pthread_kill(thread.as_pthread_t(), INTERRUPT) };
}
