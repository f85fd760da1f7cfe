//! The few things that no safe interface offers.

#![allow(unsafe_code)]

use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use std::arch::asm;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use syscalls::{Sysno, syscall};
use vm_memory::VolatileSlice;

pub fn time_stamp() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

fn open_port(port: u16) -> io::Result<()> {
    // SAFETY: this call takes no pointer.
    unsafe { syscall!(Sysno::ioperm, port, 1, 1) }?;
    Ok(())
}

/// Only for ports of the board that change no memory.
pub fn read_port(port: u16) -> io::Result<u8> {
    open_port(port)?;
    let value;
    // SAFETY: this thread may use the port, and the instruction touches no memory.
    unsafe { asm!("in al, dx", in("dx") port, out("al") value, options(nomem, nostack, preserves_flags)) };
    Ok(value)
}

/// Like [`read_port`]. A string takes one exit for about 2 KiB.
pub fn write_port(port: u16, bytes: &[u8]) -> io::Result<()> {
    open_port(port)?;
    // SAFETY: this thread may use the port, and the instruction only reads `bytes`.
    unsafe {
        asm!(
            "rep outsb",
            in("dx") port,
            inout("rsi") bytes.as_ptr() => _,
            inout("rcx") bytes.len() => _,
            options(readonly, nostack, preserves_flags),
        )
    };
    Ok(())
}

/// Memory that the guest may change meanwhile, so that no Rust slice may refer to it.
pub trait Slices<'a>: Iterator<Item = VolatileSlice<'a>> + Sized {
    /// A `struct iovec` for each, up to the most that Linux takes in one call.
    fn vectors(self) -> Vec<[usize; 2]> {
        self.take(1024).map(|slice| [slice.ptr_guard_mut().as_ptr() as usize, slice.len()]).collect()
    }
}

impl<'a, T: Iterator<Item = VolatileSlice<'a>>> Slices<'a> for T {}

/// Fills the first part of `slices` from a file, and returns how many bytes that is.
pub fn read_at<'a>(file: &File, slices: impl Slices<'a>, offset: u64) -> io::Result<usize> {
    let vectors = slices.vectors();
    // SAFETY: Linux reads the vectors and writes only to the slices, which stay mapped for all of 'a.
    Ok(unsafe { syscall!(Sysno::preadv, file.as_raw_fd(), vectors.as_ptr(), vectors.len(), offset, 0) }?)
}

/// Writes the first part of `slices` to a file, and returns how many bytes that is.
pub fn write_at<'a>(file: &File, slices: impl Slices<'a>, offset: u64) -> io::Result<usize> {
    let vectors = slices.vectors();
    // SAFETY: Linux only reads the vectors and the slices.
    Ok(unsafe { syscall!(Sysno::pwritev, file.as_raw_fd(), vectors.as_ptr(), vectors.len(), offset, 0) }?)
}

/// Like [`read_at`], from a socket.
pub fn receive<'a>(socket: impl AsFd, slices: impl Slices<'a>) -> io::Result<usize> {
    let vectors = slices.vectors();
    // SAFETY: as in `read_at`.
    Ok(unsafe { syscall!(Sysno::readv, socket.as_fd().as_raw_fd(), vectors.as_ptr(), vectors.len()) }?)
}

/// Like [`write_at`], to a socket. If the other end is closed it raises SIGPIPE, which a Rust program ignores.
pub fn send<'a>(socket: impl AsFd, slices: impl Slices<'a>) -> io::Result<usize> {
    let vectors = slices.vectors();
    // SAFETY: as in `write_at`.
    Ok(unsafe { syscall!(Sysno::writev, socket.as_fd().as_raw_fd(), vectors.as_ptr(), vectors.len()) }?)
}

/// Attaches to the TAP interface `name`. If there is none, one exists until the file is closed.
pub fn open_tap(name: &str) -> io::Result<File> {
    const TUNSETIFF: Opcode = opcode::write::<i32>(b'T', 202);
    const TAP_WITHOUT_PACKET_INFO: u16 = 0x1002;

    if !(1..16).contains(&name.len()) || !name.bytes().all(|c| c.is_ascii_graphic() && !b"/:%".contains(&c)) {
        let rule = "an interface's name has 1 to 15 characters, and no space, /, : or %";
        return Err(io::Error::new(io::ErrorKind::InvalidInput, rule));
    }
    let file = File::options().read(true).write(true).open("/dev/net/tun");
    let file = file.map_err(|error| io::Error::new(error.kind(), format!("/dev/net/tun: {error}")))?;
    let mut request = [0u8; 40];
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[16..18].copy_from_slice(&TAP_WITHOUT_PACKET_INFO.to_ne_bytes());
    // SAFETY: this request reads and writes a `struct ifreq`, which has 40 bytes, and follows no pointer.
    unsafe { ioctl(&file, Updater::<TUNSETIFF, _>::new(&mut request)) }?;
    rustix::io::ioctl_fionbio(&file, true)?;
    Ok(file)
}
