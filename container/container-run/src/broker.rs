//! The way from a guest to its broker. L1 chooses where it leads, and carries only TLS.

use crate::ports::splice;
use anyhow::{Context, Result};
use std::net::{Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, io};

const PATIENCE: Duration = Duration::from_secs(10);

/// `HOST:PORT`. It has no character that a shell or QEMU would take for its own, but an IPv6 address's brackets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address(String);

impl FromStr for Address {
    type Err = &'static str;

    /// It may be written as a broker's URL.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().trim_start_matches("https://").trim_end_matches('/');
        let is_host = |host: &str| match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(address) => address.parse::<Ipv6Addr>().is_ok(),
            None => {
                host.starts_with(|first: char| first.is_ascii_alphanumeric())
                    && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
            }
        };
        match text.rsplit_once(':') {
            Some((host, port)) if is_host(host) && port.parse::<u16>().is_ok_and(|port| port > 0) => {
                Ok(Self(text.into()))
            }
            _ => Err("write HOST:PORT, such as localhost:8080 or [::1]:8080"),
        }
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self(address.to_string())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Address {
    /// Tries each of the host's addresses in turn.
    pub fn connect(&self) -> Result<TcpStream> {
        let connect = || {
            let none = Err(io::Error::other("the name has no address"));
            let addresses = self.0.to_socket_addrs()?;
            let stream = addresses.fold(none, |last, address| {
                last.or_else(|_| TcpStream::connect_timeout(&address, PATIENCE))
            })?;
            stream.set_nodelay(true).map(|()| stream)
        };
        connect().with_context(|| format!("cannot reach {self}"))
    }
}

/// Carries one of the guest's connections to its end.
pub(crate) fn carry(guest: &UnixStream, broker: &Address) -> Result<()> {
    let broker = broker.connect().context("the app's broker does not answer")?;
    // A connection that fails is closed, which tells the guest.
    let _ = splice(&broker, guest, guest, ());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_and_a_port_and_nothing_else() {
        for (text, meaning) in [(" https://kbs.test:8080/", "kbs.test:8080"), ("[::1]:1", "[::1]:1")] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), meaning);
        }
        for text in
            ["kbs.test", ":1", "a:0", "http://a:1", "a b:1", "a,b:1", "-a:1", "$(a):1", "[a']:1", "::1:1"]
        {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
