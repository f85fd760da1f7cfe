//! Virtio 1.2 devices on the MMIO transport, with packed queues in the guest's shared memory.

mod block;
mod buffers;
mod console;
mod net;
mod packed;
mod queue;
mod ring;
mod transport;
mod vsock;

pub use block::Block;
pub use console::Console;
pub use net::Net;
pub use transport::{Transport, read_empty_slot};
pub use vsock::{Dialler, Vsock};

use crate::memory::Memory;
use ring::Ring;
use rustix::event::epoll::{self, EventData, EventFlags};
use std::os::fd::BorrowedFd;

const ALL_NEWS: EventFlags = EventFlags::IN.union(EventFlags::OUT);

/// The driver broke a rule. Its device does nothing more until it is reset.
#[derive(Debug)]
pub struct Broken;

/// What a device may reach while it works.
pub struct Context<'a> {
    pub memory: &'a Memory,
    pub events: BorrowedFd<'a>,
    pub slot: usize,
    /// For the console.
    pub text: Vec<u8>,
}

/// What the driver learns of a device. It never changes.
#[derive(Default)]
pub struct Description {
    /// The number of its type.
    pub id: u32,
    pub queues: usize,
    /// Those of its own type.
    pub features: u64,
    pub config: Vec<u8>,
}

/// A virtio device. The transport gives it its registers, queues and interrupt.
pub trait Device: Send {
    fn describe(&self) -> Description;

    /// How many descriptors each queue has. Linux gives every one that it uses a piece of its bounce buffer.
    fn queue_size(&self) -> u16 {
        128
    }

    /// The file whose news the device waits for.
    fn file(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Does all that it can without waiting. Only more buffers or more news cause another call.
    fn serve(&mut self, rings: &mut [Ring<'_>], context: &mut Context<'_>) -> Result<(), Broken>;

    fn reset(&mut self) {}
}

/// Has the device in `slot` served whenever `file` has news.
pub fn watch(events: BorrowedFd<'_>, file: BorrowedFd<'_>, slot: usize) -> rustix::io::Result<()> {
    epoll::add(events, file, EventData::new_u64(slot as u64), ALL_NEWS | EventFlags::ET)
}

impl Context<'_> {
    /// Says which news of a file that is watched the device needs. The rest would wake a thread in vain.
    fn wait_for(&self, file: BorrowedFd<'_>, news: EventFlags) -> rustix::io::Result<()> {
        epoll::modify(self.events, file, EventData::new_u64(self.slot as u64), news | EventFlags::ET)
    }
}
