//! One vsock connection and its Unix socket. Each side sends only as much as the other has room for.

use super::packet::{Header, MAX_PAYLOAD, Operation, Ports, WILL_NOT_RECEIVE, WILL_NOT_SEND};
use crate::sys;
use crate::virtio::buffers::Buffers;
use crate::virtio::{ALL_NEWS, Context};
use rustix::event::epoll::EventFlags;
use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::num::Wrapping;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

/// How much of the guest's data may wait for the socket.
const BUFFER_SIZE: u32 = 512 << 10;

pub struct Connection {
    /// Never blocks.
    stream: UnixStream,
    /// Whether the socket may have data or its end, and has not been read dry since.
    pub readable: bool,
    /// The news of the socket that wake the VMM.
    awaited: EventFlags,
    /// The packet without data that the guest is due next.
    due: Option<Operation>,
    established: bool,
    failed: bool,
    /// The guest's data that the socket has yet to take, after `greeting` bytes of the VMM's own.
    backlog: Vec<u8>,
    greeting: usize,
    forwarded: Wrapping<u32>,
    /// What the guest last heard of `forwarded`.
    reported: Wrapping<u32>,
    sent: Wrapping<u32>,
    /// The guest's last word on its own buffer.
    guest_buffer_size: u32,
    guest_forwarded: Wrapping<u32>,
    guest_shutdown: u32,
    l1_finished: bool,
}

impl Connection {
    pub fn from_l1(stream: UnixStream) -> Self {
        // With a smaller buffer the data takes more turns, and that is all.
        let _ = rustix::net::sockopt::set_socket_send_buffer_size(&stream, BUFFER_SIZE as usize);
        Self {
            stream,
            readable: true,
            awaited: ALL_NEWS,
            due: Some(Operation::REQUEST),
            established: false,
            failed: false,
            backlog: Vec::new(),
            greeting: 0,
            forwarded: Wrapping(0),
            reported: Wrapping(0),
            sent: Wrapping(0),
            guest_buffer_size: 0,
            guest_forwarded: Wrapping(0),
            guest_shutdown: 0,
            l1_finished: false,
        }
    }

    pub fn from_guest(stream: UnixStream, request: &Header) -> Self {
        let due = Some(Operation::RESPONSE);
        Self { due, established: true, guest_buffer_size: request.buffer_size, ..Self::from_l1(stream) }
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }

    /// Takes a packet from the guest, which is as long as its header says. `None` if it breaks the protocol.
    pub fn take(&mut self, header: &Header, packet: &Buffers<'_>) -> Option<()> {
        self.guest_buffer_size = header.buffer_size;
        self.guest_forwarded = Wrapping(header.forwarded);
        let length = header.length as usize;
        let fits = self.backlog.len() - self.greeting + length <= BUFFER_SIZE as usize;
        match (header.operation, self.established) {
            (Operation::RESPONSE, false) => {
                self.backlog = format!("OK {}\n", header.ports().l1).into();
                self.established = true;
                self.greeting = self.backlog.len();
            }
            (Operation::DATA, true) if fits => self.pass_on(packet, length),
            (Operation::SHUTDOWN, true) => self.guest_shutdown |= header.flags,
            (Operation::CREDIT_REQUEST, true) => self.due = self.due.or(Some(Operation::CREDIT_UPDATE)),
            (Operation::CREDIT_UPDATE, true) => {}
            _ => return None,
        }
        Some(())
    }

    /// The guest has reset the connection, as Linux does 8 seconds after a close. Returns whether its reader has yet
    /// to get some of the data.
    pub fn outlives_guest(&mut self) -> bool {
        self.guest_shutdown = WILL_NOT_SEND | WILL_NOT_RECEIVE;
        !self.backlog.is_empty()
    }

    /// Copies only what the socket does not take at once.
    fn pass_on(&mut self, packet: &Buffers<'_>, length: usize) {
        let mut rest = Header::SIZE..Header::SIZE + length;
        if self.backlog.is_empty() {
            // A lasting error comes again when the backlog is forwarded.
            let sent = sys::send(&self.stream, packet.part(rest.clone())).unwrap_or(0);
            self.forwarded += sent as u32;
            rest.start += sent;
        }
        let end = self.backlog.len();
        self.backlog.resize(end + rest.len(), 0);
        packet.read(rest.start, &mut self.backlog[end..]);
    }

    /// How many full packets the guest can send before it must wait. Linux sends no more than it could take itself.
    pub fn packets_to_come(&self) -> u16 {
        let outstanding = self.backlog.len() + (self.forwarded - self.reported).0 as usize;
        let window = BUFFER_SIZE.min(self.guest_buffer_size) as usize;
        (window.saturating_sub(outstanding) / MAX_PAYLOAD) as u16
    }

    /// Gives the socket as much of the backlog as it takes.
    pub fn forward(&mut self) {
        while !self.backlog.is_empty() && !self.failed {
            match self.stream.write(&self.backlog) {
                Ok(length) => {
                    let own = length.min(self.greeting);
                    self.greeting -= own;
                    self.forwarded += (length - own) as u32;
                    self.backlog.drain(..length);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => self.failed = true,
            }
        }
        if (self.forwarded - self.reported).0 as usize
            >= (self.guest_buffer_size as usize / 2).clamp(1, MAX_PAYLOAD)
        {
            self.due = self.due.or(Some(Operation::CREDIT_UPDATE));
        }
        if self.backlog.is_empty() && self.guest_shutdown & WILL_NOT_SEND != 0 {
            // It fails only if the other end has closed already.
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }

    pub fn has_notice(&self) -> bool {
        self.due.is_some()
    }

    /// The packet without data that the guest is due.
    pub fn take_notice(&mut self, ports: Ports) -> Option<Header> {
        self.due.take().map(|operation| self.header(ports, operation, 0))
    }

    /// For a packet that the guest is about to get.
    pub fn header(&mut self, ports: Ports, operation: Operation, length: usize) -> Header {
        let mut header = Header::to_guest(ports, operation);
        header.length = length as u32;
        header.buffer_size = BUFFER_SIZE;
        header.forwarded = self.forwarded.0;
        if operation == Operation::SHUTDOWN {
            header.flags = WILL_NOT_SEND;
        }
        self.reported = self.forwarded;
        self.sent += header.length;
        header
    }

    /// How many bytes are worth a read now. The end of the data counts as one.
    pub fn bytes_to_read(&self) -> usize {
        if !self.readable || !self.established || self.has_sent_all() {
            return 0;
        }
        let credit = self.guest_buffer_size.saturating_sub((self.sent - self.guest_forwarded).0);
        rustix::io::ioctl_fionread(&self.stream).unwrap_or(0).max(1).min(credit.into()) as usize
    }

    /// Returns how many bytes it has put in `room`, which must not be empty.
    pub fn read<'a>(&mut self, room: impl sys::Slices<'a>) -> usize {
        let result = sys::receive(&self.stream, room);
        match result.as_ref().map_err(io::Error::kind) {
            Ok(1..) => {}
            Ok(0) => {
                self.l1_finished = true;
                self.due = Some(Operation::SHUTDOWN);
            }
            Err(kind) => {
                self.readable = false;
                self.failed |= kind != ErrorKind::WouldBlock;
            }
        }
        result.unwrap_or(0)
    }

    /// Asks to be woken for data only if none is waiting, and for room only if the backlog needs it.
    pub fn wait(&mut self, context: &Context<'_>) {
        let mut news = EventFlags::empty();
        news.set(EventFlags::IN, !self.readable);
        news.set(EventFlags::OUT, !self.backlog.is_empty());
        if std::mem::replace(&mut self.awaited, news) != news {
            self.failed |= context.wait_for(self.stream.as_fd(), news).is_err();
        }
    }

    fn has_sent_all(&self) -> bool {
        self.l1_finished || self.guest_shutdown & WILL_NOT_RECEIVE != 0
    }

    pub fn is_over(&self) -> bool {
        let has_taken_all = self.guest_shutdown & WILL_NOT_SEND != 0 && self.backlog.is_empty();
        self.failed || self.has_sent_all() && has_taken_all
    }
}
