//! The TCP ends of commands that serve.

use anyhow::{Context, Result};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::str::FromStr;

/// The value of `--listen`. Unless it names an address, only this machine can connect.
#[derive(Clone, Copy)]
pub struct Listen(SocketAddr);

impl FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let local = text.strip_prefix("localhost:").unwrap_or(text).parse();
        let address = local.map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| text.parse());
        address.map(Self).map_err(|_| "write PORT or ADDRESS:PORT, such as 8080 or 0.0.0.0:8080")
    }
}

impl Listen {
    pub fn bind(&self) -> Result<TcpListener> {
        TcpListener::bind(self.0).with_context(|| format!("cannot listen at {}", self.0))
    }
}
