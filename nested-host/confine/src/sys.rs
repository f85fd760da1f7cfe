//! The calls to Linux that have no safe wrapper.

#![allow(unsafe_code)]

use confine_kernel::PAGE;
use confine_kernel::calls::Arguments;
use confine_kernel::shared::Shared;
use rustix::mm::{MapFlags, MremapFlags, ProtFlags, mmap, mremap, munmap};
use std::ffi::c_void;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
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

/// A file that is mapped from its start. It holds the file as the program's own mapping would in Linux, and unlike
/// with a descriptor, its end releases no POSIX lock.
pub struct View {
    start: *mut c_void,
    length: usize,
}

impl View {
    pub fn new(file: impl AsFd, protection: ProtFlags) -> rustix::io::Result<Self> {
        let length = PAGE as usize;
        // SAFETY: Linux picks an address that nothing uses.
        let start = unsafe { mmap(std::ptr::null_mut(), length, protection, MapFlags::PRIVATE, file, 0) }?;
        Ok(Self { start, length })
    }

    /// Returns how much it has filled: nothing from the first page beyond the end of the file on.
    pub fn read(&mut self, offset: usize, bytes: &mut [u8]) -> Option<usize> {
        let end = offset.checked_add(bytes.len())?;
        if end > self.length {
            let length = end.checked_next_power_of_two()?;
            // SAFETY: nothing points into the mapping.
            self.start = unsafe { mremap(self.start, self.length, length, MremapFlags::MAYMOVE) }.ok()?;
            self.length = length;
        }
        let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let remote = libc::iovec { iov_base: self.start.wrapping_byte_add(offset), iov_len: bytes.len() };
        // SAFETY: this writes only `bytes`. Linux reads the mapping, and stops where we would get SIGBUS.
        let count = unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) };
        Some(count.max(0) as usize)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: nothing points into the mapping.
        let _ = unsafe { munmap(self.start, self.length) };
    }
}

/// Takes over a descriptor if this process has inherited it. All that it has opened itself are close-on-exec.
pub fn adopt_inherited(number: RawFd) -> Option<OwnedFd> {
    // SAFETY: nothing here owns an inherited descriptor above the standard streams, and the flag keeps it from being
    // taken twice.
    unsafe {
        let is_inherited = number > 2 && libc::fcntl(number, libc::F_GETFD) == 0;
        (is_inherited && libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) == 0)
            .then(|| OwnedFd::from_raw_fd(number))
    }
}

/// The soft and the hard limit of a resource, by its number.
pub fn limit(resource: u32) -> [u64; 2] {
    let mut limit = libc::rlimit { rlim_cur: u64::MAX, rlim_max: u64::MAX };
    // SAFETY: the call writes the two words, or fails and leaves "no limit".
    unsafe { libc::getrlimit(resource as _, &mut limit) };
    [limit.rlim_cur, limit.rlim_max]
}

/// Changes the mask of signals, and returns the old one.
pub fn mask(how: i32, set: u64) -> u64 {
    let mut old = 0u64;
    let [set, place] =
        [&raw const set, (&raw mut old).cast_const()].map(|word| word.expose_provenance() as u64);
    // SAFETY: the call reads one word and writes the other. With a valid `how`, it cannot fail.
    let _ = unsafe { system_call(Sysno::rt_sigprocmask, [how as u64, set, place, 8, 0, 0]) };
    old
}

/// Blocks a set of signals, and returns a file to read them from.
pub fn signal_file(set: u64) -> io::Result<OwnedFd> {
    mask(libc::SIG_BLOCK, set);
    let address = (&raw const set).expose_provenance() as u64;
    let flags = (libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) as u64;
    // SAFETY: the call reads the set, and makes a new descriptor.
    unsafe {
        system_call(Sysno::signalfd4, [u64::MAX, address, 8, flags, 0, 0])
            .map(|fd| OwnedFd::from_raw_fd(fd as i32))
            .map_err(|errno| io::Error::from_raw_os_error(errno.into_raw()))
    }
}

static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

// SAFETY: the loader calls it before `main`, and it uses nothing that Rust sets up later.
#[unsafe(link_section = ".init_array")]
#[used]
static AT_START: extern "C" fn() = {
    extern "C" fn note() {
        SIGPIPE_WAS_IGNORED.store(is_ignored(libc::SIGPIPE), Relaxed);
    }
    note
};

/// By the caller. Rust ignores SIGPIPE in every program.
pub fn was_ignored(signal: i32) -> bool {
    if signal == libc::SIGPIPE { SIGPIPE_WAS_IGNORED.load(Relaxed) } else { is_ignored(signal) }
}

fn is_ignored(signal: i32) -> bool {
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
    mask(libc::SIG_UNBLOCK, confine_kernel::signal_bit(INTERRUPT as u32));
}

pub fn interrupt(thread: &JoinHandle<()>) {
    // SAFETY: a thread's id is good until it is joined or detached.
    unsafe { libc::pthread_kill(thread.as_pthread_t(), INTERRUPT) };
}
