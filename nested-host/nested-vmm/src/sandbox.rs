//! All that the VMM may do once its guest is launched. See docs/internals/sandbox.md.

use linux_raw_sys::general::F_DUPFD_CLOEXEC;
use linux_raw_sys::ioctl::{FIONBIO, FIONREAD};
use linux_raw_sys::net::{AF_UNIX, SO_SNDBUF, SOCK_STREAM};
use nested_host::sandbox::{Calls, Sandbox, give_up_privileges, unprivileged_user};
use std::io;
use syscalls::Sysno::*;

/// The part of a socket's type that is not flags.
const SOCKET_KIND: u32 = 0xf;

/// It keeps its open files, and can get no other but from a caller of its vsock device or from its dialler.
/// Without `sendmsg` it can give none away, so its guest cannot outlive it.
pub fn enter() -> io::Result<()> {
    give_up_privileges(unprivileged_user())?;
    let calls = Calls::of_runtime()
        .with_launched_guest()
        .with([read, readv, writev, preadv, pwritev, fdatasync])
        .with([epoll_create1, epoll_ctl, epoll_pwait, eventfd2, pipe2, ppoll])
        .with([accept4, recvfrom, recvmsg, shutdown, wait4])
        // With an address, a datagram socket that it has inherited could reach any other.
        .with_values(sendto, 5, [0])
        .with_values(fcntl, 1, [F_DUPFD_CLOEXEC])
        .with_values(ioctl, 1, [FIONBIO, FIONREAD])
        .with_values(setsockopt, 2, [SO_SNDBUF])
        // A datagram could be addressed to any socket.
        .with_bits(socketpair, &[(0, !0, AF_UNIX), (1, SOCKET_KIND, SOCK_STREAM)]);
    Sandbox { culprit: "error: the VMM", calls, places: Vec::new() }.enter()
}
