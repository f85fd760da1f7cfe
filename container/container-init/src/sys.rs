//! The few system calls that no safe interface offers.

#![allow(unsafe_code)]

use rustix::ioctl::{Opcode, Updater, ioctl};
use rustix::process::Pid;
use rustix::thread::UnshareFlags;
use seccompiler::sock_filter;
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

/// Above the size of every request that [`control`] is given, with its data.
pub const REQUEST_SIZE: usize = 1024;

/// The ioctls of the device mapper and the network that init makes. Each names its own size, or has a fixed one.
#[derive(Clone, Copy)]
pub enum Request {
    CreateDevice,
    LoadTable,
    Resume,
    SetFlags,
    SetAddress,
    SetMask,
    AddRoute,
}

fn checked(result: libc::c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Sets how many bytes may be on their way in each direction, and how many seconds a connection may take.
pub fn tune_vsock(socket: impl AsFd, window: u64, patience: u64) -> io::Result<()> {
    const BUFFER_SIZE: libc::c_int = 0;
    const BUFFER_MAX_SIZE: libc::c_int = 2;
    const CONNECT_TIMEOUT: libc::c_int = 6;
    let socket = socket.as_fd().as_raw_fd();
    let options: [(_, &[u64]); 3] =
        [(BUFFER_MAX_SIZE, &[window]), (BUFFER_SIZE, &[window]), (CONNECT_TIMEOUT, &[patience, 0])];
    options.into_iter().try_for_each(|(option, value)| {
        let size = size_of_val(value) as libc::socklen_t;
        // SAFETY: the kernel only reads the value, and is told its size.
        checked(unsafe { libc::setsockopt(socket, libc::AF_VSOCK, option, value.as_ptr().cast(), size) })
    })
}

/// `fields` are the bytes of the argument that are not zero, each at its offset. The kernel's answer is returned.
pub fn control(
    file: impl AsFd,
    request: Request,
    fields: &[(usize, &[u8])],
) -> io::Result<[u8; REQUEST_SIZE]> {
    fn call<const CODE: Opcode>(file: impl AsFd, buffer: &mut [u8; REQUEST_SIZE]) -> io::Result<()> {
        // SAFETY: the device mapper's requests touch as many bytes as their `data_size` says, which is the buffer's
        // size, and the network's touch at most 120. Only a route has a pointer, which the kernel only reads through.
        Ok(unsafe { ioctl(file, Updater::<CODE, _>::new(buffer)) }?)
    }
    let mut buffer = [0; REQUEST_SIZE];
    for (offset, bytes) in fields {
        buffer[*offset..][..bytes.len()].copy_from_slice(bytes);
    }
    if matches!(request, Request::CreateDevice | Request::LoadTable | Request::Resume) {
        buffer[12..16].copy_from_slice(&(REQUEST_SIZE as u32).to_ne_bytes());
    }
    match request {
        Request::CreateDevice => call::<0xc138_fd03>(file, &mut buffer),
        Request::Resume => call::<0xc138_fd06>(file, &mut buffer),
        Request::LoadTable => call::<0xc138_fd09>(file, &mut buffer),
        Request::SetFlags => call::<{ libc::SIOCSIFFLAGS as Opcode }>(file, &mut buffer),
        Request::SetAddress => call::<{ libc::SIOCSIFADDR as Opcode }>(file, &mut buffer),
        Request::SetMask => call::<{ libc::SIOCSIFNETMASK as Opcode }>(file, &mut buffer),
        Request::AddRoute => call::<{ libc::SIOCADDRT as Opcode }>(file, &mut buffer),
    }?;
    Ok(buffer)
}

pub fn swap_on(device: &CStr) -> io::Result<()> {
    // SAFETY: the kernel only reads the string, which ends in a NUL.
    checked(unsafe { libc::swapon(device.as_ptr(), 0) })
}

/// The next process that this thread starts is the first of a new namespace. The thread can start no more threads.
pub fn new_process_namespace() -> io::Result<()> {
    // SAFETY: only unsharing the table of descriptors could break what other threads assume.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWPID) }?)
}

/// Unlike the library's function, this leaves set-user-ID programs working. It needs CAP_SYS_ADMIN.
pub fn filter_calls(filter: &[sock_filter]) -> io::Result<()> {
    let length = filter.len().try_into().map_err(io::Error::other)?;
    let program = libc::sock_fprog { len: length, filter: filter.as_ptr().cast_mut().cast() };
    // SAFETY: both libraries lay an instruction out as the kernel does, and the kernel only copies `length` of them.
    checked(unsafe {
        libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as libc::c_ulong, &program)
    })
}

/// An image may name a real-time signal as its stop signal, for which the safe interface has no value.
pub fn signal(process: Pid, number: u8) -> io::Result<()> {
    // SAFETY: the call takes no pointer, and the signal goes to another process.
    checked(unsafe { libc::kill(process.as_raw_nonzero().get(), number.into()) })
}
