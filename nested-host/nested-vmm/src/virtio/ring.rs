//! A queue as a device sees it: whole chains, checked.

use super::Broken;
use super::buffers::Buffers;
use crate::memory::Memory;
use std::num::Wrapping;
use std::sync::atomic::{Ordering::SeqCst, fence};
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

pub struct Chain<'a> {
    head: u16,
    pub input: Buffers<'a>,
    pub output: Buffers<'a>,
}

impl Chain<'_> {
    /// How many bytes the device may write.
    pub fn room(&self) -> usize {
        self.output.len()
    }
}

/// A queue for the length of one call of its device.
pub struct Ring<'a> {
    queue: &'a mut Queue,
    memory: &'a Memory,
    /// A guest that refills the queue cannot hold the thread. It notifies the device of the refill.
    budget: u16,
    /// How many chains the guest had offered when the call began.
    offered: u16,
    /// How many more chains the device would like to get with one notification.
    batch: u16,
    used: bool,
}

impl<'a> Ring<'a> {
    /// Has the guest announce the next chain that it offers.
    pub fn open(queue: &'a mut Queue, memory: &'a Memory) -> Result<Self, Broken> {
        let budget = if queue.ready() { queue.size() } else { 0 };
        if queue.ready() && !queue.is_valid(memory) {
            return Err(Broken);
        }
        let mut ring = Self { queue, memory, budget, offered: 0, batch: 0, used: false };
        if !ring.has_event_index() {
            return Ok(ring);
        }
        // A chain that comes meanwhile may have missed the request. More than a queue of them cannot come.
        for _ in 0..=budget {
            let next = ring.next_offer()?;
            ring.ask_to_be_notified_of(next)?;
            if ring.next_offer()? == next {
                ring.offered = (next - Wrapping(ring.queue.next_avail())).0;
                return Ok(ring);
            }
        }
        Err(Broken)
    }

    fn has_event_index(&self) -> bool {
        self.queue.ready() && self.queue.event_idx_enabled()
    }

    fn next_offer(&self) -> Result<Wrapping<u16>, Broken> {
        self.queue.avail_idx(self.memory, SeqCst).map_err(|_| Broken)
    }

    /// Writes `avail_event`, which follows the used ring (virtio 1.2 section 2.7.10).
    fn ask_to_be_notified_of(&self, chain: Wrapping<u16>) -> Result<(), Broken> {
        let place = self.queue.used_ring().checked_add(4 + 8 * u64::from(self.queue.size())).ok_or(Broken)?;
        self.memory.store(chain.0, GuestAddress(place), SeqCst).map_err(|_| Broken)?;
        fence(SeqCst);
        Ok(())
    }

    /// The next chain. It must lie in shared memory, end, and have at most `limit` bytes in each direction.
    pub fn pop(&mut self, limit: usize) -> Result<Option<Chain<'a>>, Broken> {
        if self.budget == 0 {
            return Ok(None);
        }
        let memory = self.memory;
        let Some(descriptors) = self.queue.iter(memory).map_err(|_| Broken)?.next() else { return Ok(None) };
        self.budget -= 1;
        let head = descriptors.head_index();
        let mut chain = Chain { head, input: Buffers::default(), output: Buffers::default() };
        // The library would follow an indirect table, which can be far longer.
        let mut descriptors = descriptors.take(self.queue.size().into()).peekable();
        while let Some(mut last) = descriptors.next() {
            let start = last.addr();
            let mut length = last.len() as usize;
            // Linux's bounce buffers mostly lie in a row, and one long copy is faster than many.
            while let Some(next) = descriptors.next_if(|next| adjoins(&last, next)) {
                length += next.len() as usize;
                last = next;
            }
            let buffers = if last.is_write_only() { &mut chain.output } else { &mut chain.input };
            if buffers.len() + length > limit {
                return Err(Broken);
            }
            for slice in memory.get_slices(start, length) {
                buffers.push(slice.map_err(|_| Broken)?);
            }
            if !last.has_next() {
                return Ok(Some(chain));
            }
        }
        // The iterator ends quietly at a loop, or at a descriptor that it cannot read.
        Err(Broken)
    }

    /// Leaves the last chain that was popped for the next time.
    pub fn put_back(&mut self, _: Chain<'a>) {
        self.queue.go_to_previous_position();
        self.budget += 1;
    }

    /// Returns a chain with this in its output.
    pub fn finish(&mut self, chain: Chain<'a>, output: &[u8]) -> Result<(), Broken> {
        chain.output.write(0, output).ok_or(Broken)?;
        self.finish_written(chain, output.len())
    }

    /// Returns a chain whose output has `length` bytes already.
    pub fn finish_written(&mut self, chain: Chain<'a>, length: usize) -> Result<(), Broken> {
        self.used = true;
        self.queue.add_used(self.memory, chain.head, length as u32).map_err(|_| Broken)
    }

    /// Lets the guest offer this many more chains before it notifies, which costs an exit.
    pub fn expect(&mut self, chains: u16) {
        self.batch = chains;
    }

    /// Whether the guest may offer chains in silence once the ring is closed, so that the VMM must look for them.
    pub fn awaits_batch(&self) -> bool {
        self.batch > 1 && self.has_event_index()
    }

    /// Returns whether the guest wants an interrupt for the chains that it got back.
    pub fn close(self) -> Result<bool, Broken> {
        let next = Wrapping(self.queue.next_avail());
        if self.awaits_batch() {
            self.ask_to_be_notified_of(next + Wrapping(self.batch - 1))?;
        } else if self.offered > 0 && self.offered > self.queue.size() - self.budget {
            // The device has chains to spare, so it asks for one that the guest has offered already.
            self.ask_to_be_notified_of(next)?;
        }
        Ok(self.used && self.queue.needs_notification(self.memory).map_err(|_| Broken)?)
    }
}

fn adjoins(first: &Descriptor, second: &Descriptor) -> bool {
    first.is_write_only() == second.is_write_only()
        && first.addr().0.checked_add(first.len().into()) == Some(second.addr().0)
}
