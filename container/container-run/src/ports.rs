//! Published ports: L1 listens, and carries each connection to the guest over vsock.

use anyhow::{Context, Result};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, RwLock};
use std::time::Duration;
use std::{fmt, thread};

/// The VMM has room for 256, and the streams take four. Further callers wait.
const MAX_CONNECTIONS: usize = 240;
const BUFFER_SIZE: usize = 64 << 10;
const PAUSE: Duration = Duration::from_millis(20);

/// The value of `--publish`: `[[ADDRESS:]PORT:]PORT[/tcp|/tls]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Publish {
    /// Where callers connect. Unless it is named, only this machine can.
    pub address: SocketAddr,
    /// The workload's.
    pub port: u16,
    /// Whether the guest must take nothing but TLS there. L1 carries the bytes either way.
    pub tls: bool,
}

impl FromStr for Publish {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (text, protocol) = text.trim().split_once('/').unwrap_or((text.trim(), "tcp"));
        let tls = protocol.eq_ignore_ascii_case("tls");
        if !tls && !protocol.eq_ignore_ascii_case("tcp") {
            return Err("only TCP ports can be published, as /tcp or /tls".into());
        }
        let number = |text: &str| {
            let port = text.parse().ok().filter(|&port| port != 0);
            port.ok_or_else(|| format!("{text:?} is not a port from 1 to 65535: write [[ADDRESS:]PORT:]PORT"))
        };
        let mut parts = text.rsplitn(3, ':');
        let port = number(parts.next().unwrap_or_default())?;
        let outer = parts.next().map_or(Ok(port), number)?;
        let address = parts.next().map_or(Ok(IpAddr::from(Ipv4Addr::LOCALHOST)), |address| {
            address.trim_matches(['[', ']']).parse().map_err(|_| format!("{address:?} is not an IP address"))
        })?;
        Ok(Self { address: SocketAddr::new(address, outer), port, tls })
    }
}

impl fmt::Display for Publish {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}{}", self.address, self.port, if self.tls { "/tls" } else { "" })
    }
}

impl Publish {
    /// Takes the address. Callers wait until they are served.
    pub fn listen(&self) -> Result<TcpListener> {
        TcpListener::bind(self.address).with_context(|| format!("cannot listen at {}", self.address))
    }
}

/// The listeners of one run.
pub struct Ports {
    waiting: Vec<(TcpListener, u16)>,
    /// Each connection holds a reference.
    guest: Arc<Guest>,
}

struct Guest {
    vsock: PathBuf,
    /// Held for reading while a connection has more to pass on to its caller.
    answering: RwLock<()>,
}

impl Ports {
    pub fn listen(publish: &[Publish], vsock: &Path) -> Result<Self> {
        let waiting = publish.iter().map(|publish| Ok((publish.listen()?, publish.port)));
        let guest = Arc::new(Guest { vsock: vsock.into(), answering: RwLock::default() });
        Ok(Self { waiting: waiting.collect::<Result<_>>()?, guest })
    }

    /// Serves each listener's callers from its port of the guest, for as long as this process lives.
    pub fn serve(&mut self) {
        let most = MAX_CONNECTIONS + self.waiting.len();
        for (listener, port) in self.waiting.drain(..) {
            let guest = self.guest.clone();
            thread::spawn(move || {
                for caller in listener.incoming() {
                    while Arc::strong_count(&guest) > most {
                        thread::sleep(PAUSE);
                    }
                    let guest = guest.clone();
                    // A connection that fails is closed, which tells the caller.
                    let relay = |caller| thread::Builder::new().spawn(move || guest.relay(&caller, port));
                    if caller.and_then(relay).is_err() {
                        thread::sleep(PAUSE);
                    }
                }
            });
        }
    }

    /// Calls `then` once all that the workload has sent its callers is with them.
    pub fn when_answered(&self, then: impl FnOnce() + Send + 'static) {
        let guest = self.guest.clone();
        thread::spawn(move || {
            let _nobody = guest.answering.write();
            then();
        });
    }
}

impl Guest {
    fn relay(&self, caller: &TcpStream, port: u16) -> io::Result<()> {
        let answering = self.answering.read();
        caller.set_nodelay(true)?;
        let guest = &UnixStream::connect(&self.vsock)?;
        { guest }.write_all(format!("CONNECT {port}\n").as_bytes())?;
        let mut answers = BufReader::with_capacity(BUFFER_SIZE, guest);
        answers.by_ref().take(32).skip_until(b'\n')?;
        splice(caller, guest, answers, answering)
    }
}

/// Carries both directions to their ends. `from_guest` reads `guest`, and `until_sent` is dropped once it has ended.
pub(crate) fn splice<T>(
    mut outside: &TcpStream,
    guest: &UnixStream,
    mut from_guest: impl Read,
    until_sent: T,
) -> io::Result<()> {
    let how = |copied: io::Result<u64>| if copied.is_ok() { Shutdown::Write } else { Shutdown::Both };
    thread::scope(|scope| {
        let mut requests = BufReader::with_capacity(BUFFER_SIZE, outside);
        let forward = move || guest.shutdown(how(io::copy(&mut requests, &mut { guest })));
        thread::Builder::new().spawn_scoped(scope, forward)?;
        let copied = io::copy(&mut from_guest, &mut outside);
        drop(until_sent);
        outside.shutdown(how(copied))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_stays_on_this_machine_unless_an_address_is_named() {
        for (text, meaning) in [
            ("6379", "127.0.0.1:6379:6379"),
            (" 8080:80/TCP", "127.0.0.1:8080:80"),
            ("0.0.0.0:8080:80", "0.0.0.0:8080:80"),
            ("[::1]:1:2/TLS", "[::1]:1:2/tls"),
        ] {
            assert_eq!(text.parse::<Publish>().unwrap().to_string(), meaning);
        }
        for (text, message) in [
            ("53/udp", "only TCP"),
            ("0:80", "is not a port"),
            ("80-90", "is not a port"),
            ("65536", "is not a port"),
            ("localhost:1:2", "is not an IP address"),
        ] {
            assert!(text.parse::<Publish>().unwrap_err().contains(message), "{text}");
        }
    }
}
