//! Packets on their way to the guest. Data goes from a socket straight into the guest's buffers.

use super::connection::Connection;
use super::packet::{Header, MAX_PACKET, Operation, Ports};
use crate::virtio::Broken;
use crate::virtio::ring::Ring;
use zerocopy::IntoBytes;

/// The most that a connection sends in one turn.
const TURN: usize = 128 << 10;

/// Gives the guest a packet without data, if it has a buffer and `next` has a packet. Returns whether it did.
pub fn notice(ring: &mut Ring<'_>, next: impl FnOnce() -> Option<Header>) -> Result<bool, Broken> {
    let Some(chain) = ring.pop(MAX_PACKET)? else { return Ok(false) };
    match next() {
        Some(header) => ring.finish(chain, header.as_bytes()).map(|()| true),
        None => {
            ring.put_back(chain);
            Ok(false)
        }
    }
}

/// Gives the guest what the connection has next. Returns whether another turn may bring more.
pub fn turn(ring: &mut Ring<'_>, ports: Ports, connection: &mut Connection) -> Result<bool, Broken> {
    if connection.has_notice() {
        return notice(ring, || connection.take_notice(ports));
    }
    // Each chain, and how much it is to take.
    let mut shares = Vec::new();
    let mut wanted = connection.bytes_to_read().min(TURN);
    while wanted > 0
        && let Some(chain) = ring.pop(MAX_PACKET)?
    {
        let share =
            chain.room().checked_sub(Header::SIZE).filter(|&room| room > 0).ok_or(Broken)?.min(wanted);
        wanted -= share;
        shares.push((chain, share));
    }
    if shares.is_empty() {
        return Ok(false);
    }
    let room = shares.iter().flat_map(|(chain, share)| chain.output.part(Header::SIZE..Header::SIZE + share));
    let read = connection.read(room);
    let mut left = read;
    for (chain, share) in shares {
        let length = share.min(left);
        left -= length;
        if length == 0 {
            ring.put_back(chain);
        } else {
            chain
                .output
                .write(0, connection.header(ports, Operation::DATA, length).as_bytes())
                .ok_or(Broken)?;
            ring.finish_written(chain, Header::SIZE + length)?;
        }
    }
    Ok(read > 0 || connection.has_notice())
}
