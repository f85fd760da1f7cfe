//! What lasts of a queue from one call of its device to the next: its registers, and how far the device has come.

use super::Broken;
use super::packed::Areas;
use crate::memory::Memory;
use virtio_bindings::virtio_mmio::*;

/// Positions in the ring, as [`Areas`] counts them.
#[derive(Default)]
pub struct Progress {
    /// Where the next used descriptor goes.
    pub used: u64,
    /// Where the next chain starts.
    pub next: u64,
    /// The end of the descriptors that the device has seen on offer.
    pub offered: u64,
}

#[derive(Default)]
pub struct Queue {
    pub max_size: u16,
    pub is_ready: bool,
    pub progress: Progress,
    size: u32,
    /// The low and high halves of the addresses of the descriptor ring, the driver area and the device area.
    addresses: [[u32; 2]; 3],
}

impl Queue {
    pub fn new(max_size: u16) -> Self {
        Self { max_size, size: max_size.into(), ..Self::default() }
    }

    pub fn reset(&mut self) {
        *self = Self::new(self.max_size);
    }

    pub fn write(&mut self, offset: u32, value: u32) {
        let [descriptors, driver, device] = &mut self.addresses;
        match offset {
            VIRTIO_MMIO_QUEUE_READY => self.is_ready = value == 1,
            VIRTIO_MMIO_QUEUE_NUM => self.size = value,
            VIRTIO_MMIO_QUEUE_DESC_LOW => descriptors[0] = value,
            VIRTIO_MMIO_QUEUE_DESC_HIGH => descriptors[1] = value,
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => driver[0] = value,
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => driver[1] = value,
            VIRTIO_MMIO_QUEUE_USED_LOW => device[0] = value,
            VIRTIO_MMIO_QUEUE_USED_HIGH => device[1] = value,
            _ => {}
        }
    }

    /// What the registers describe, if the queue is ready.
    pub fn areas<'a>(&self, memory: &'a Memory) -> Result<Option<Areas<'a>>, Broken> {
        if !self.is_ready {
            return Ok(None);
        }
        if self.size > self.max_size.into() {
            return Err(Broken);
        }
        let addresses = self.addresses.map(|[low, high]| u64::from(high) << 32 | u64::from(low));
        Areas::new(memory, self.size.into(), addresses).map(Some)
    }
}
