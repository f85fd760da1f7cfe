//! A network card with no offloads (virtio 1.2 section 5.1). The guest makes up its own MAC address.

use super::ring::Ring;
use super::{Broken, Context, Description, Device};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;

/// No checksum, no segmentation, and one buffer.
const HEADER: [u8; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0];
const MAX_PACKET: usize = HEADER.len() + (64 << 10) + 18;

/// What carries the frames. It never blocks.
enum Wire {
    /// One frame in each read or write.
    Tap(File),
    /// Each frame follows its length, in four big-endian bytes, as QEMU and `passt` have it.
    Stream { socket: UnixStream, received: Vec<u8>, unsent: Vec<u8> },
}

impl Wire {
    /// Whether it can take another frame.
    fn is_ready(&mut self) -> bool {
        let Self::Stream { socket, unsent, .. } = self else { return true };
        while !unsent.is_empty() {
            match socket.write(unsent) {
                Ok(length) => drop(unsent.drain(..length)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                Err(_) => unsent.clear(),
            }
        }
        true
    }

    fn send(&mut self, frame: &[u8]) {
        match self {
            Self::Tap(tap) => drop(tap.write(frame)),
            Self::Stream { unsent, .. } => {
                unsent.extend((frame.len() as u32).to_be_bytes().iter().chain(frame))
            }
        }
    }

    /// Returns the length of the frame, if one has come.
    fn receive(&mut self, frame: &mut [u8]) -> Option<usize> {
        let (socket, received) = match self {
            Self::Tap(tap) => return tap.read(frame).ok().filter(|&length| length > 0),
            Self::Stream { socket, received, .. } => (socket, received),
        };
        loop {
            if let Some((length, rest)) = received.split_first_chunk() {
                let length = u32::from_be_bytes(*length) as usize;
                let place = frame.get_mut(..length)?;
                if let Some(whole) = rest.get(..length) {
                    place.copy_from_slice(whole);
                    received.drain(..4 + length);
                    return Some(length);
                }
            }
            let length = socket.read(frame).ok().filter(|&length| length > 0)?;
            received.extend(&frame[..length]);
        }
    }
}

pub struct Net {
    wire: Wire,
    packet: Vec<u8>,
}

impl Net {
    pub fn new(tap: File) -> Self {
        Self::on(Wire::Tap(tap))
    }

    pub fn on_stream(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self::on(Wire::Stream { socket, received: Vec::new(), unsent: Vec::new() }))
    }

    fn on(wire: Wire) -> Self {
        let mut packet = HEADER.to_vec();
        packet.resize(MAX_PACKET, 0);
        Self { wire, packet }
    }
}

impl Device for Net {
    fn describe(&self) -> Description {
        Description { id: VIRTIO_ID_NET, queues: 2, ..Description::default() }
    }

    fn file(&self) -> Option<BorrowedFd<'_>> {
        Some(match &self.wire {
            Wire::Tap(tap) => tap.as_fd(),
            Wire::Stream { socket, .. } => socket.as_fd(),
        })
    }

    /// As on a wire, a frame is lost if the other end is down or has no room for it.
    fn serve(&mut self, rings: &mut [Ring<'_>], _: &mut Context<'_>) -> Result<(), Broken> {
        let [receive, transmit] = rings else { return Err(Broken) };
        while self.wire.is_ready()
            && let Some(chain) = transmit.pop(MAX_PACKET)?
        {
            self.wire.send(chain.input.to_vec().get(HEADER.len()..).ok_or(Broken)?);
            transmit.finish(chain, &[])?;
        }
        while let Some(chain) = receive.pop(2 * MAX_PACKET)? {
            let Some(length) = self.wire.receive(&mut self.packet[HEADER.len()..]) else {
                receive.put_back(chain);
                break;
            };
            match HEADER.len() + length {
                length if length <= chain.room() => receive.finish(chain, &self.packet[..length])?,
                _ => receive.put_back(chain),
            }
        }
        Ok(())
    }
}
