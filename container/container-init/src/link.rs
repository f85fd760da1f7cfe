//! Init's vsock connections to L1.

use crate::streams::CHUNK;
use crate::sys;
use anyhow::{Context, Result};
use socket2::{Domain, SockAddr, Socket, Type};

pub fn connect(port: u32) -> Result<Socket> {
    let socket = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    sys::set_vsock_window(&socket, CHUNK as u64)?;
    socket.connect(&SockAddr::vsock(libc::VMADDR_CID_HOST, port)).context("cannot connect to L1")?;
    Ok(socket)
}

pub fn listen(port: u16) -> Result<Socket> {
    let socket = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    socket.bind(&SockAddr::vsock(libc::VMADDR_CID_ANY, port.into()))?;
    socket.listen(libc::SOMAXCONN)?;
    Ok(socket)
}
