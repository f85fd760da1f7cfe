//! A network card with no offloads (virtio 1.2 section 5.1). The guest makes up its own MAC address.

use super::ring::Ring;
use super::{Broken, Context, Description, Device};
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;

/// No checksum, no segmentation, and one buffer.
const HEADER: [u8; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0];
const MAX_PACKET: usize = HEADER.len() + (64 << 10) + 18;

pub struct Net {
    /// Never blocks, and carries one frame in each read or write.
    tap: File,
    packet: Vec<u8>,
}

impl Net {
    pub fn new(tap: File) -> Self {
        let mut packet = HEADER.to_vec();
        packet.resize(MAX_PACKET, 0);
        Self { tap, packet }
    }
}

impl Device for Net {
    fn describe(&self) -> Description {
        Description { id: VIRTIO_ID_NET, queues: 2, ..Description::default() }
    }

    fn file(&self) -> Option<BorrowedFd<'_>> {
        Some(self.tap.as_fd())
    }

    /// As on a wire, a frame is lost if the other end is down or has no room for it.
    fn serve(&mut self, rings: &mut [Ring<'_>], _: &mut Context<'_>) -> Result<(), Broken> {
        let [receive, transmit] = rings else { return Err(Broken) };
        while let Some(chain) = transmit.pop(MAX_PACKET)? {
            let _ = self.tap.write(chain.input.to_vec().get(HEADER.len()..).ok_or(Broken)?);
            transmit.finish(chain, &[])?;
        }
        while let Some(chain) = receive.pop(2 * MAX_PACKET)? {
            let Ok(length @ 1..) = self.tap.read(&mut self.packet[HEADER.len()..]) else {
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
