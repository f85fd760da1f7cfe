//! A queue as a device sees it: whole chains, checked.

use super::Broken;
use super::buffers::Buffers;
use super::packed::{Areas, Descriptor, Notify};
use super::queue::{Progress, Queue};
use crate::memory::Memory;
use std::cmp::Reverse;
use vm_memory::GuestMemoryBackend;

pub struct Chain<'a> {
    id: u16,
    /// How many slots of the ring it takes.
    descriptors: u64,
    pub input: Buffers<'a>,
    pub output: Buffers<'a>,
}

impl<'a> Chain<'a> {
    fn new(descriptors: &[Descriptor], memory: &'a Memory, limit: usize) -> Result<Self, Broken> {
        let id = descriptors.last().ok_or(Broken)?.id;
        let mut input = Buffers::default();
        let mut output = Buffers::default();
        // Linux's bounce buffers mostly lie in a row, and one long copy is faster than many.
        for run in descriptors.chunk_by(adjoins) {
            let length: usize = run.iter().map(|descriptor| descriptor.length as usize).sum();
            let buffers = if run[0].is_output() { &mut output } else { &mut input };
            if buffers.len() + length > limit {
                return Err(Broken);
            }
            for slice in memory.get_slices(run[0].address, length) {
                buffers.push(slice.map_err(|_| Broken)?);
            }
        }
        Ok(Self { id, descriptors: descriptors.len() as u64, input, output })
    }

    /// How many bytes the device may write.
    pub fn room(&self) -> usize {
        self.output.len()
    }
}

/// A queue for the length of one call of its device.
pub struct Ring<'a> {
    /// `None` if the queue is not ready.
    areas: Option<Areas<'a>>,
    progress: &'a mut Progress,
    has_event_index: bool,
    /// In chains. A guest that refills the queue cannot hold the thread. It notifies the device of the refill.
    budget: u64,
    /// Where the first used descriptor of this call goes.
    first_used: u64,
    /// How many more chains the device would like to get with one notification.
    batch: u16,
    /// The most input that a chain of this call had, and the fewest descriptors in which that much came.
    largest: (usize, Reverse<u64>),
}

impl<'a> Ring<'a> {
    /// Has the guest announce the next chain that it offers.
    pub fn open(queue: &'a mut Queue, memory: &'a Memory, has_event_index: bool) -> Result<Self, Broken> {
        let areas = queue.areas(memory)?;
        let mut ring = Self {
            areas,
            first_used: queue.progress.used,
            progress: &mut queue.progress,
            has_event_index,
            budget: areas.map_or(0, |areas| areas.size()),
            batch: 0,
            largest: (0, Reverse(1)),
        };
        let Some(areas) = areas else { return Ok(ring) };
        ring.find_offers(areas)?;
        // A chain that comes meanwhile may have missed the request. More than a ring of them cannot come.
        loop {
            areas.ask(if has_event_index { Notify::At(ring.progress.offered) } else { Notify::Always })?;
            if !ring.find_offers(areas)? {
                return Ok(ring);
            }
        }
    }

    /// Moves `offered` to the end of what the guest offers, and returns whether that is further on.
    fn find_offers(&mut self, areas: Areas<'_>) -> Result<bool, Broken> {
        let Progress { used, next, offered } = self.progress;
        let known = (*offered).max(*next);
        *offered = known;
        while *offered < *used + areas.size() && areas.offer(*offered)?.is_some() {
            *offered += 1;
        }
        Ok(*offered > known)
    }

    /// The next chain. It must lie in shared memory, end, and have at most `limit` bytes in each direction.
    pub fn pop(&mut self, limit: usize) -> Result<Option<Chain<'a>>, Broken> {
        let Some(areas) = self.areas.filter(|_| self.budget > 0) else { return Ok(None) };
        let mut descriptors = Vec::new();
        // The slots further on belong to the chains that the device holds.
        for position in self.progress.next..self.progress.used + areas.size() {
            let Some(descriptor) = areas.offer(position)? else { break };
            if descriptor.is_indirect() {
                return Err(Broken);
            }
            let has_next = descriptor.has_next();
            descriptors.push(descriptor);
            if !has_next {
                let chain = Chain::new(&descriptors, areas.memory, limit)?;
                self.progress.next += chain.descriptors;
                self.budget -= 1;
                self.largest = self.largest.max((chain.input.len(), Reverse(chain.descriptors)));
                return Ok(Some(chain));
            }
        }
        // A driver offers a chain's first descriptor last, so a chain that has begun must be whole.
        if descriptors.is_empty() { Ok(None) } else { Err(Broken) }
    }

    /// Leaves a chain for the next time. Every chain that was popped after it must be put back too.
    pub fn put_back(&mut self, chain: Chain<'a>) {
        self.progress.next -= chain.descriptors;
        self.budget += 1;
    }

    /// Returns a chain with this in its output.
    pub fn finish(&mut self, chain: Chain<'a>, output: &[u8]) -> Result<(), Broken> {
        chain.output.write(0, output).ok_or(Broken)?;
        self.finish_written(chain, output.len())
    }

    /// Returns a chain whose output has `length` bytes already.
    pub fn finish_written(&mut self, chain: Chain<'a>, length: usize) -> Result<(), Broken> {
        self.areas.ok_or(Broken)?.mark_used(self.progress.used, chain.id, length as u32)?;
        self.progress.used += chain.descriptors;
        Ok(())
    }

    /// Lets the guest offer this many more chains before it notifies, which costs an exit.
    ///
    /// The guest counts descriptors, so each chain is taken to have as many as the largest of this call.
    pub fn expect(&mut self, chains: u16) {
        self.batch = chains;
    }

    /// Whether the guest may offer chains in silence once the ring is closed, so that the VMM must look for them.
    pub fn awaits_batch(&self) -> bool {
        self.batch > 1 && self.has_event_index && self.areas.is_some()
    }

    /// Returns whether the guest wants an interrupt for the chains that it got back.
    pub fn close(self) -> Result<bool, Broken> {
        let Some(areas) = self.areas else { return Ok(false) };
        let Progress { used, next, offered } = *self.progress;
        if self.awaits_batch() {
            // The last chain of the batch notifies, or else the last that fits the ring.
            let (_, Reverse(descriptors)) = self.largest;
            let silent = u64::from(self.batch).min(areas.size() / descriptors).saturating_sub(1);
            areas.ask(Notify::At(next + silent * descriptors))?;
        } else if offered > next {
            // The device has left chains that it could have had, so more would not help it.
            areas.ask(Notify::Never)?;
        }
        Ok(used > self.first_used && areas.wants_interrupt(self.first_used..used, self.has_event_index)?)
    }
}

fn adjoins(first: &Descriptor, second: &Descriptor) -> bool {
    first.is_output() == second.is_output()
        && first.address.0.checked_add(first.length.into()) == Some(second.address.0)
}
