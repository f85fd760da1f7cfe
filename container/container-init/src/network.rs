//! The workload's network: loopback, and a network card if the description has one.

use crate::sys::{self, Request};
use crate::system;
use anyhow::{Context, Result};
use container_abi::Description;
use container_abi::protocol::{ADDRESS, GATEWAY, PREFIX_LENGTH};
use socket2::{Domain, Socket, Type};
use std::net::Ipv4Addr;
use zerocopy::IntoBytes;

/// Where L1's connections to a published port come from. It is not 127.0.0.1, which many servers trust.
pub const CALLER: Ipv4Addr = Ipv4Addr::new(192, 168, 126, 1);

/// The offset of the value in `struct ifreq`, and of fields of `struct rtentry`.
const VALUE: usize = 16;
const ROUTE_DESTINATION: usize = 8;
const ROUTE_GATEWAY: usize = 24;
const ROUTE_FLAGS: usize = 56;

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
    Ok(())
}

/// The start of a `struct sockaddr_in`.
fn socket_address(address: Ipv4Addr) -> Vec<u8> {
    [[libc::AF_INET as u16, 0].as_bytes(), &address.octets()].concat()
}
