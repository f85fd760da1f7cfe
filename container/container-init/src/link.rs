//! Init's vsock connections to L1.

use crate::streams::CHUNK;
use crate::sys;
use anyhow::{Context, Result};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::UnixStream;

/// In seconds. Linux's 2 are too few for a busy L1.
const PATIENCE: u64 = 120;

pub fn connect(port: u32) -> Result<Socket> {
    let socket = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    sys::tune_vsock(&socket, CHUNK as u64, PATIENCE)?;
    socket.connect(&SockAddr::vsock(libc::VMADDR_CID_HOST, port)).context("cannot connect to L1")?;
    Ok(socket)
}

pub fn listen(port: u16) -> Result<Socket> {
    let socket = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    socket.bind(&SockAddr::vsock(libc::VMADDR_CID_ANY, port.into()))?;
    socket.listen(libc::SOMAXCONN)?;
    Ok(socket)
}

/// For use in [`wire::block_on`]. Tokio has no type for vsock, and this one only reads, writes and shuts down.
pub fn asynchronous(socket: Socket) -> Result<UnixStream> {
    socket.set_nonblocking(true)?;
    Ok(UnixStream::from_std(socket.into())?)
}
