//! The workload's network: loopback, the published ports, and a network card if the description has one.

use crate::sys::{self, Request};
use crate::{link, system};
use anyhow::{Context, Result};
use container_abi::Description;
use container_abi::protocol::{ADDRESS, GATEWAY, PREFIX_LENGTH};
use socket2::{Domain, Socket, Type};
use std::io;
use std::net::{Ipv4Addr, Shutdown, SocketAddr};
use std::sync::RwLock;
use std::thread;
use zerocopy::IntoBytes;

/// Where L1's connections to a published port come from. It is not 127.0.0.1, which many servers trust.
const CALLER: Ipv4Addr = Ipv4Addr::new(192, 168, 126, 1);

/// The offset of the value in `struct ifreq`, and of fields of `struct rtentry`.
const VALUE: usize = 16;
const ROUTE_DESTINATION: usize = 8;
const ROUTE_GATEWAY: usize = 24;
const ROUTE_FLAGS: usize = 56;

/// Held for reading while a connection has more to pass on to its caller.
static ANSWERING: RwLock<()> = RwLock::new(());

pub fn set_up(description: &Description) -> Result<()> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    let set = |request, name: &str, value: &[u8]| {
        let result = sys::control(&socket, request, &[(0, name.as_bytes()), (VALUE, value)]);
        result.map(drop).with_context(|| format!("cannot set up the interface {name}"))
    };
    let start = |name| set(Request::SetFlags, name, (libc::IFF_UP as u16).as_bytes());
    let assign = |name, address, prefix_length: u8| {
        set(Request::SetAddress, name, &socket_address(address))?;
        set(Request::SetMask, name, &socket_address(Ipv4Addr::from_bits(u32::MAX << (32 - prefix_length))))
    };
    start("lo")?;
    assign("lo:caller", CALLER, 32)?;
    if description.network {
        system::load_modules("network")?;
        assign("eth0", ADDRESS, PREFIX_LENGTH)?;
        start("eth0")?;
        let flags = libc::RTF_UP | libc::RTF_GATEWAY;
        let route = [
            (ROUTE_DESTINATION, &socket_address(Ipv4Addr::UNSPECIFIED)[..]),
            (ROUTE_GATEWAY, &socket_address(GATEWAY)),
            (ROUTE_FLAGS, flags.as_bytes()),
        ];
        sys::control(&socket, Request::AddRoute, &route).context("cannot set the default route")?;
    } else {
        assign("lo:own", ADDRESS, 32)?;
    }
    description.ports.iter().try_for_each(|&port| publish(port))
}

/// The start of a `struct sockaddr_in`.
fn socket_address(address: Ipv4Addr) -> Vec<u8> {
    [[libc::AF_INET as u16, 0].as_bytes(), &address.octets()].concat()
}

fn publish(port: u16) -> Result<()> {
    let listener = link::listen(port).with_context(|| format!("cannot publish port {port}"))?;
    thread::spawn(move || {
        // A connection that fails is closed, which tells the caller.
        for (caller, _) in std::iter::repeat_with(|| listener.accept()).flatten() {
            let _ = thread::Builder::new().spawn(move || relay(&caller, port));
        }
    });
    Ok(())
}

/// Returns once all that the workload has sent its callers is on its way to L1.
pub fn wait_for_answers() {
    drop(ANSWERING.write());
}

fn relay(caller: &Socket, port: u16) -> io::Result<()> {
    let answering = ANSWERING.read();
    let server = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    server.set_tcp_nodelay(true)?;
    server.bind(&SocketAddr::from((CALLER, 0)).into())?;
    server.connect(&SocketAddr::from((ADDRESS, port)).into())?;
    let copy = |mut from: &Socket, mut to: &Socket| {
        let copied = io::copy(&mut io::BufReader::with_capacity(64 << 10, &mut from), &mut to);
        to.shutdown(if copied.is_ok() { Shutdown::Write } else { Shutdown::Both })
    };
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || copy(caller, &server))?;
        let copied = copy(&server, caller);
        drop(answering);
        copied
    })
}
