//! A TCP relay on loopback that keeps a copy of all that it carries, as L1 could.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub fn holds(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}

pub struct Proxy {
    pub port: u16,
    seen: Arc<Mutex<Vec<u8>>>,
}

impl Proxy {
    pub fn to(port: u16) -> Self {
        Self::cutting(port, u64::MAX)
    }

    /// It ends each direction, as if that were whole, after `limit` bytes.
    pub fn cutting(port: u16, limit: u64) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), seen: Arc::default() };
        let seen = proxy.seen.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(("127.0.0.1", port)) else { continue };
                for (from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                    let seen = seen.clone();
                    thread::spawn(move || {
                        let mut from = from.take(limit);
                        let mut buffer = vec![0; 1 << 16];
                        while let Ok(length @ 1..) = from.read(&mut buffer) {
                            seen.lock().unwrap().extend(&buffer[..length]);
                            if to.write_all(&buffer[..length]).is_err() {
                                break;
                            }
                        }
                        to.shutdown(Shutdown::Write)
                    });
                }
            }
        });
        proxy
    }

    pub fn seen(&self) -> Vec<u8> {
        self.seen.lock().unwrap().clone()
    }
}
