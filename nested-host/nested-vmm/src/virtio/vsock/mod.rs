//! Stream sockets between the guest and L1 (virtio 1.2 section 5.10), with Firecracker's convention for
//! L1's end: to reach the guest, connect to PATH and send `CONNECT PORT`; the guest reaches `PATH_PORT`.

mod connection;
mod delivery;
mod dialler;
mod packet;

use super::buffers::Buffers;
use super::ring::Ring;
use super::{Broken, Context, Description, Device, watch};
use connection::Connection;
pub use dialler::Dialler;
use dialler::connect;
use packet::{GUEST_CID, Header, L1_CID, MAX_PACKET, MAX_PAYLOAD, Operation, Ports, STREAM};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use zerocopy::IntoBytes;

const MAX_CONNECTIONS: usize = 256;
/// While this many resets wait for the guest's buffers, no more of its packets are read.
const MAX_RESETS: usize = 1024;
const MAX_GREETING: usize = 32;
/// A packet of this size is taken to be part of a stream, and so to have others behind it.
const BULK: usize = MAX_PAYLOAD / 2;
/// The ports of L1's outgoing connections have this bit.
const EPHEMERAL: u32 = 1 << 30;

pub struct Vsock {
    dialler: Dialler,
    listener: UnixListener,
    /// Callers from L1, with as much of their first line as has come.
    callers: Vec<(UnixStream, Vec<u8>)>,
    connections: BTreeMap<Ports, Connection>,
    resets: VecDeque<Ports>,
    calls: u32,
}

impl Vsock {
    /// Replaces a socket that nothing listens on: without privileges, a VMM cannot remove its own.
    pub fn bind(path: &Path, dialler: Dialler) -> io::Result<Self> {
        let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
        if is_socket && connect(path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
            std::fs::remove_file(path)?;
        }
        let listener = UnixListener::bind(path)?;
        listener.set_nonblocking(true)?;
        Ok(Self {
            dialler,
            listener,
            callers: Vec::new(),
            connections: BTreeMap::new(),
            resets: VecDeque::new(),
            calls: 0,
        })
    }

    fn is_full(&self) -> bool {
        self.callers.len() + self.connections.len() >= MAX_CONNECTIONS
    }

    /// Notes which connections can be read, and returns whether someone is calling. One call asks for all.
    fn survey(&mut self) -> bool {
        let sockets = self.connections.values().map(Connection::socket).chain([self.listener.as_fd()]);
        let mut polled: Vec<_> =
            sockets.map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN)).collect();
        // Without an answer, each is worth a try.
        let is_unknown = poll(&mut polled, Some(&Timespec::default())).is_err();
        let ready: Vec<_> = polled.iter().map(|socket| is_unknown || !socket.revents().is_empty()).collect();
        for (connection, &ready) in self.connections.values_mut().zip(&ready) {
            connection.readable = ready;
        }
        ready.last() == Some(&true)
    }

    fn accept(&mut self, context: &Context<'_>) {
        while let Ok((stream, _)) = self.listener.accept() {
            let watched = || watch(context.events, stream.as_fd(), context.slot).is_ok();
            if !self.is_full() && stream.set_nonblocking(true).is_ok() && watched() {
                self.callers.push((stream, Vec::new()));
            }
        }
    }

    fn greet_callers(&mut self) {
        for (stream, mut line) in std::mem::take(&mut self.callers) {
            match read_greeting(&stream, &mut line) {
                Ok(guest) => {
                    self.calls = self.calls.wrapping_add(1);
                    let ports = Ports { l1: EPHEMERAL | (self.calls % EPHEMERAL), guest };
                    self.connections.entry(ports).or_insert(Connection::from_l1(stream));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.callers.push((stream, line)),
                Err(_) => {}
            }
        }
    }

    /// `None` if the guest is due a reset.
    fn take_packet(&mut self, header: &Header, packet: &Buffers<'_>, context: &Context<'_>) -> Option<()> {
        let ports = header.ports();
        let operation = header.operation;
        if operation == Operation::RESET {
            if !self.connections.get_mut(&ports).is_some_and(Connection::outlives_guest) {
                self.connections.remove(&ports);
            }
            return Some(());
        }
        (header.kind == STREAM && { header.destination_cid } == L1_CID).then_some(())?;
        if let Some(connection) = self.connections.get_mut(&ports) {
            return connection.take(header, packet);
        }
        (operation == Operation::REQUEST && !self.is_full()).then_some(())?;
        let stream = self.dialler.dial(ports.l1)?;
        watch(context.events, stream.as_fd(), context.slot).ok()?;
        self.connections.insert(ports, Connection::from_guest(stream, header));
        Some(())
    }

    fn reset_connection(&mut self, ports: Ports) {
        self.connections.remove(&ports);
        self.resets.push_back(ports);
    }

    /// Returns a connection on which the guest is streaming, if there is one.
    fn take_packets(&mut self, ring: &mut Ring<'_>, context: &Context<'_>) -> Result<Option<Ports>, Broken> {
        let mut streaming = None;
        while self.resets.len() < MAX_RESETS
            && let Some(chain) = ring.pop(MAX_PACKET)?
        {
            let header: Header = chain.input.header().ok_or(Broken)?;
            let length = header.length as usize;
            if Header::SIZE + length > chain.input.len() {
                return Err(Broken);
            }
            match self.take_packet(&header, &chain.input, context) {
                None => self.reset_connection(header.ports()),
                Some(()) if length >= BULK => streaming = Some(header.ports()),
                Some(()) => {}
            }
            ring.finish(chain, &[])?;
        }
        Ok(streaming)
    }

    fn deliver_resets(&mut self, ring: &mut Ring<'_>) -> Result<(), Broken> {
        let header = |ports| Header::to_guest(ports, Operation::RESET);
        while !self.resets.is_empty() && delivery::notice(ring, || self.resets.pop_front().map(header))? {}
        Ok(())
    }
}

impl Device for Vsock {
    fn describe(&self) -> Description {
        Description { id: VIRTIO_ID_VSOCK, queues: 3, features: 0, config: GUEST_CID.as_bytes().to_vec() }
    }

    /// With Linux's buffers of 4 KiB, the guest can take 1 MiB at an interrupt.
    fn queue_size(&self) -> u16 {
        256
    }

    fn file(&self) -> Option<BorrowedFd<'_>> {
        Some(self.listener.as_fd())
    }

    fn serve(&mut self, rings: &mut [Ring<'_>], context: &mut Context<'_>) -> Result<(), Broken> {
        let [receive, transmit, _events] = rings else { return Err(Broken) };
        self.deliver_resets(receive)?;
        if self.survey() {
            self.accept(context);
        }
        self.greet_callers();
        let streaming = self.take_packets(transmit, context)?;

        // Each has a turn in each round, so that none starves the others.
        self.connections.values_mut().for_each(Connection::forward);
        let mut busy = true;
        while std::mem::take(&mut busy) {
            for (&ports, connection) in &mut self.connections {
                busy |= delivery::turn(receive, ports, connection)?;
            }
        }
        self.connections.values_mut().for_each(|connection| connection.wait(context));
        let over = self.connections.extract_if(.., |_, connection| connection.is_over());
        self.resets.extend(over.map(|(ports, _)| ports));
        if let Some(connection) = streaming.and_then(|ports| self.connections.get(&ports)) {
            transmit.expect(connection.packets_to_come());
        }
        self.deliver_resets(receive)
    }

    fn reset(&mut self) {
        self.connections.clear();
        self.resets.clear();
    }
}

/// Reads on to the end of `CONNECT PORT`, and no further.
fn read_greeting(mut stream: &UnixStream, line: &mut Vec<u8>) -> io::Result<u32> {
    while !line.ends_with(b"\n") && line.len() < MAX_GREETING {
        let mut byte = [0];
        stream.read_exact(&mut byte)?;
        line.extend(byte);
    }
    let port = || str::from_utf8(line).ok()?.strip_prefix("CONNECT ")?.trim().parse().ok();
    port().ok_or_else(|| ErrorKind::InvalidData.into())
}
