//! The calls around a sandbox that have no safe wrapper.

#![allow(unsafe_code)]

use super::FORBIDDEN_CALL;
use rustix::process::Pid;
use std::ffi::c_void;
use std::io;
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use syscalls::{Sysno, syscall};

static CULPRIT: OnceLock<&str> = OnceLock::new();

/// The start of a `siginfo_t` for SIGSYS.
#[repr(C)]
struct Trap {
    signal: i32,
    errno: i32,
    code: i32,
    address: usize,
    call: u32,
}

extern "C" fn report(_: i32, trap: &Trap, _: *mut c_void) {
    const SYS_SECCOMP: i32 = 1;
    if trap.code != SYS_SECCOMP {
        return;
    }
    let name = Sysno::new(trap.call as usize).map_or("unknown", |call| call.name());
    let culprit = CULPRIT.get().unwrap_or(&"");
    let parts = [culprit, " made the forbidden system call `", name, "`, and has ended with its guest\n"];
    let mut line = [0; 256];
    let length =
        line.iter_mut().zip(parts.into_iter().flat_map(str::bytes)).map(|(to, byte)| *to = byte).count();
    // SAFETY: a handler may make both calls, and the first only reads `line`.
    unsafe {
        libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), length);
        libc::_exit(FORBIDDEN_CALL.into())
    }
}

/// The handler only words the end: Linux does not make a trapped call, whatever that does.
pub fn report_forbidden_calls(culprit: &'static str) -> io::Result<()> {
    CULPRIT.get_or_init(|| culprit);
    // SAFETY: zeros are a valid action and a valid set. With SA_SIGINFO, Linux passes the handler what it expects.
    let failed = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = report as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
        libc::sigaddset(&mut action.sa_mask, libc::SIGSYS) != 0
            || libc::sigaction(libc::SIGSYS, &action, std::ptr::null_mut()) != 0
            || libc::sigprocmask(libc::SIG_UNBLOCK, &action.sa_mask, std::ptr::null_mut()) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// glibc reads files in /proc and /sys when it makes or shrinks a thread's own heap, so all threads get the first.
pub fn keep_allocator_from_files() {
    // SAFETY: this only changes a setting of the allocator, under its lock.
    #[cfg(target_env = "gnu")]
    let _ = unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Runs `child` in a copy of this process, which must have one thread. Of the descriptors above standard
/// error, the copy has only `kept`. Each process gets its own `both`.
pub fn fork<T>(mut kept: Vec<RawFd>, both: T, child: impl FnOnce(T) -> u8) -> io::Result<(Pid, T)> {
    // SAFETY: with one thread, no lock is held.
    let pid = unsafe { libc::fork() };
    if pid != 0 {
        return Pid::from_raw(pid.max(0)).map(|pid| (pid, both)).ok_or_else(io::Error::last_os_error);
    }
    kept.sort_unstable();
    let firsts = [3].into_iter().chain(kept.iter().map(|kept| *kept as u32 + 1));
    let lasts = kept.iter().map(|kept| *kept as u32 - 1).chain([u32::MAX]);
    let closed = firsts.zip(lasts).all(|(first, last)| {
        // SAFETY: the owners of these descriptors are never used or dropped here, since this never returns.
        first > last || unsafe { syscall!(Sysno::close_range, first, last, 0) }.is_ok()
    });
    let status = closed.then(|| catch_unwind(AssertUnwindSafe(|| child(both))).unwrap_or(1));
    // SAFETY: this ends the process, and runs none of the parent's destructors.
    unsafe { libc::_exit(status.unwrap_or(1).into()) }
}
