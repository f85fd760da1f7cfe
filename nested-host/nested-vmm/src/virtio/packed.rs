//! A packed queue as it lies in the guest's shared memory (virtio 1.2 section 2.8).
//!
//! A position counts descriptors from the device's reset on and never wraps. Its slot in the ring and its wrap
//! counter follow from the ring's size.

use super::Broken;
use crate::memory::Memory;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::fence;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

const DESCRIPTOR_SIZE: u64 = 16;
/// Where a descriptor's fields lie. Its address comes first.
const LENGTH: u64 = 8;
const ID: u64 = 12;
const FLAGS: u64 = 14;

const NEXT: u16 = 1;
const WRITE: u16 = 2;
const INDIRECT: u16 = 4;
const AVAILABLE: u16 = 1 << 7;
const USED: u16 = 1 << 15;

/// An event suppression structure is one word: a slot, a wrap counter, and a mode.
const EVENT_SIZE: u64 = 4;
const EVENT_WRAP: u32 = 1 << 15;
const EVENT_MODE: u32 = 3 << 16;
const EVENT_ENABLE: u32 = 0;
const EVENT_DISABLE: u32 = 1 << 16;
const EVENT_AT_DESCRIPTOR: u32 = 2 << 16;

/// The VMM's own copy of a descriptor.
pub struct Descriptor {
    pub address: GuestAddress,
    pub length: u32,
    pub id: u16,
    flags: u16,
}

impl Descriptor {
    pub fn has_next(&self) -> bool {
        self.flags & NEXT != 0
    }

    pub fn is_output(&self) -> bool {
        self.flags & WRITE != 0
    }

    pub fn is_indirect(&self) -> bool {
        self.flags & INDIRECT != 0
    }
}

/// When the device wants to be notified.
pub enum Notify {
    Always,
    Never,
    /// When the guest offers the descriptor at this position. It takes `VIRTIO_F_EVENT_IDX`.
    At(u64),
}

/// The three parts of a queue, each aligned and in shared memory.
#[derive(Clone, Copy)]
pub struct Areas<'a> {
    pub memory: &'a Memory,
    size: u64,
    descriptors: u64,
    driver: GuestAddress,
    device: GuestAddress,
}

impl<'a> Areas<'a> {
    pub fn new(
        memory: &'a Memory,
        size: u64,
        [descriptors, driver, device]: [u64; 3],
    ) -> Result<Self, Broken> {
        let holds = |address: u64, count: u64, unit: u64| {
            address.is_multiple_of(unit) && memory.check_range(GuestAddress(address), (count * unit) as usize)
        };
        let is_valid = size > 0
            && holds(descriptors, size, DESCRIPTOR_SIZE)
            && holds(driver, 1, EVENT_SIZE)
            && holds(device, 1, EVENT_SIZE);
        let [driver, device] = [driver, device].map(GuestAddress);
        is_valid.then_some(Self { memory, size, descriptors, driver, device }).ok_or(Broken)
    }

    /// How many descriptors the ring holds.
    pub fn size(&self) -> u64 {
        self.size
    }

    fn wrap_counter(&self, position: u64) -> bool {
        (position / self.size).is_multiple_of(2)
    }

    fn field(&self, position: u64, offset: u64) -> GuestAddress {
        GuestAddress(self.descriptors + position % self.size * DESCRIPTOR_SIZE + offset)
    }

    /// The descriptor at `position`, if the guest has made it available.
    pub fn offer(&self, position: u64) -> Result<Option<Descriptor>, Broken> {
        let flags: u16 = self.memory.load(self.field(position, FLAGS), Acquire).map_err(|_| Broken)?;
        if flags & (AVAILABLE | USED) != if self.wrap_counter(position) { AVAILABLE } else { USED } {
            return Ok(None);
        }
        let [address, rest]: [u64; 2] = self.memory.get(self.field(position, 0)).ok_or(Broken)?;
        Ok(Some(Descriptor {
            address: GuestAddress(address),
            length: rest as u32,
            id: (rest >> 32) as u16,
            flags,
        }))
    }

    /// Gives the guest back the chain `id`, with `length` bytes in its output.
    pub fn mark_used(&self, position: u64, id: u16, length: u32) -> Result<(), Broken> {
        self.memory.put(self.field(position, LENGTH), &length).ok_or(Broken)?;
        self.memory.put(self.field(position, ID), &id).ok_or(Broken)?;
        let lap = if self.wrap_counter(position) { AVAILABLE | USED } else { 0 };
        let flags = lap | if length > 0 { WRITE } else { 0 };
        self.memory.store(flags, self.field(position, FLAGS), Release).map_err(|_| Broken)
    }

    /// Either the guest sees this wish, or a later [`Self::offer`] sees what the guest offered without it.
    pub fn ask(&self, wish: Notify) -> Result<(), Broken> {
        let event = match wish {
            Notify::Always => EVENT_ENABLE,
            Notify::Never => EVENT_DISABLE,
            Notify::At(position) => {
                let wrap = if self.wrap_counter(position) { EVENT_WRAP } else { 0 };
                EVENT_AT_DESCRIPTOR | wrap | (position % self.size) as u32
            }
        };
        self.memory.store(event, self.device, Release).map_err(|_| Broken)?;
        fence(SeqCst);
        Ok(())
    }

    /// Whether the guest wants an interrupt now that the chains at the positions `used` are marked.
    pub fn wants_interrupt(&self, used: Range<u64>, has_event_index: bool) -> Result<bool, Broken> {
        // Either the guest sees the marks, or this sees the wish that it made without them.
        fence(SeqCst);
        let event: u32 = self.memory.load(self.driver, Acquire).map_err(|_| Broken)?;
        Ok(match event & EVENT_MODE {
            EVENT_DISABLE => false,
            EVENT_AT_DESCRIPTOR if has_event_index => {
                // A slot and a wrap counter recur every two laps.
                let period = 2 * self.size;
                let wanted =
                    u64::from(event % EVENT_WRAP) + if event & EVENT_WRAP != 0 { 0 } else { self.size };
                (wanted + period - used.start % period) % period < used.end - used.start
            }
            _ => true,
        })
    }
}
