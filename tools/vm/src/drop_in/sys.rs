//! The two calls that standing in for QEMU needs, and that no library can offer safely.

use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};
use rustix::process::Pid;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::{fs, io};

/// A copy of a descriptor that this process was started with. Its children get neither.
pub fn inherited(number: RawFd) -> io::Result<OwnedFd> {
    fs::symlink_metadata(format!("/proc/self/fd/{number}"))?;
    // SAFETY: the descriptor is open. It is used further only if it lacks CLOEXEC, which all that this program opens
    // have, so nothing in the program owns it and could close it.
    let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
    if fcntl_getfd(descriptor)?.contains(FdFlags::CLOEXEC) {
        return Err(io::ErrorKind::NotFound.into());
    }
    fcntl_setfd(descriptor, FdFlags::CLOEXEC)?;
    descriptor.try_clone_to_owned()
}

/// Returns the child's id in the parent, and `None` in the child.
pub fn fork() -> io::Result<Option<Pid>> {
    if fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("this process has several threads"));
    }
    // SAFETY: there is no other thread, whose locks or half-made changes the child could inherit.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        id => Ok(Pid::from_raw(id)),
    }
}
