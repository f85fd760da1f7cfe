//! The registers of virtio over MMIO, version 2 (virtio 1.2 section 4.2.2).

use super::queue::Queue;
use super::ring::Ring;
use super::{Broken, Context, Device};
use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;

const EVENT_INDEX: u64 = 1 << VIRTIO_RING_F_EVENT_IDX;
/// The only kind of ring that the devices serve.
const PACKED: u64 = 1 << VIRTIO_F_RING_PACKED;

/// Without ACCESS_PLATFORM, Linux would hand the device its private memory.
const COMMON_FEATURES: u64 = 1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_F_ACCESS_PLATFORM | PACKED | EVENT_INDEX;

const RUNNING: u32 = VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK;

/// Linux passes over a slot with device id 0.
pub fn read_empty_slot(offset: u32) -> u64 {
    match offset {
        VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt").into(),
        VIRTIO_MMIO_VERSION => 2,
        _ => 0,
    }
}

pub struct Transport {
    device: Box<dyn Device>,
    queues: Vec<Queue>,
    driver_features: u64,
    selected_features: u32,
    selected_driver_features: u32,
    selected_queue: u32,
    status: u32,
    interrupts: u32,
}

impl Transport {
    pub fn new(device: Box<dyn Device>) -> Self {
        let queues = (0..device.describe().queues).map(|_| Queue::new(device.queue_size())).collect();
        Self {
            device,
            queues,
            driver_features: 0,
            selected_features: 0,
            selected_driver_features: 0,
            selected_queue: 0,
            status: 0,
            interrupts: 0,
        }
    }

    /// The eight bytes from `offset`, of which the guest takes as many as it asked for.
    pub fn read(&self, offset: u32) -> u64 {
        let queue = self.queues.get(self.selected_queue as usize);
        match offset {
            VIRTIO_MMIO_DEVICE_ID => self.device.describe().id.into(),
            VIRTIO_MMIO_DEVICE_FEATURES => (self.device.describe().features | COMMON_FEATURES)
                .unbounded_shr(self.selected_features.saturating_mul(32)),
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.max_size).into(),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(|queue| queue.is_ready).into(),
            VIRTIO_MMIO_INTERRUPT_STATUS => self.interrupts.into(),
            VIRTIO_MMIO_STATUS => self.status.into(),
            VIRTIO_MMIO_CONFIG.. => {
                let bytes = self
                    .device
                    .describe()
                    .config
                    .into_iter()
                    .skip((offset - VIRTIO_MMIO_CONFIG) as usize)
                    .take(8);
                bytes.rfold(0, |high, byte| high << 8 | u64::from(byte))
            }
            _ => read_empty_slot(offset),
        }
    }

    /// Returns whether the device may now have work. Of the features that the driver takes, only two matter.
    pub fn write(&mut self, offset: u32, value: u32) -> bool {
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => self.selected_features = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => self.selected_driver_features = value,
            VIRTIO_MMIO_DRIVER_FEATURES => self.take_features(value),
            VIRTIO_MMIO_QUEUE_SEL => self.selected_queue = value,
            VIRTIO_MMIO_INTERRUPT_ACK => self.interrupts &= !value,
            VIRTIO_MMIO_STATUS if value == 0 => {
                self.status = 0;
                self.driver_features = 0;
                self.interrupts = 0;
                self.queues.iter_mut().for_each(Queue::reset);
                self.device.reset();
            }
            VIRTIO_MMIO_STATUS => {
                let refused =
                    if self.driver_features & PACKED == 0 { VIRTIO_CONFIG_S_FEATURES_OK } else { 0 };
                self.status = value & !refused | self.status & VIRTIO_CONFIG_S_NEEDS_RESET;
            }
            _ => {
                if let Some(queue) = self.queues.get_mut(self.selected_queue as usize) {
                    queue.write(offset, value);
                }
            }
        }
        matches!(offset, VIRTIO_MMIO_QUEUE_NOTIFY | VIRTIO_MMIO_STATUS)
    }

    /// Sets the selected half of the driver's features, unless they are agreed already.
    fn take_features(&mut self, half: u32) {
        if self.status & VIRTIO_CONFIG_S_FEATURES_OK == 0 && self.selected_driver_features < 2 {
            let shift = 32 * self.selected_driver_features;
            self.driver_features &= !(u64::from(u32::MAX) << shift);
            self.driver_features |= u64::from(half) << shift;
        }
    }

    /// Lets the device work, and returns whether the guest is due an interrupt.
    ///
    /// It calls `remind` before it lets the guest offer chains in silence.
    pub fn serve(&mut self, context: &mut Context<'_>, remind: impl FnOnce()) -> bool {
        if self.status & (RUNNING | VIRTIO_CONFIG_S_NEEDS_RESET) != RUNNING {
            return false;
        }
        let news = match self.serve_rings(context, remind) {
            Ok(false) => return false,
            Ok(true) => VIRTIO_MMIO_INT_VRING,
            Err(Broken) => {
                self.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
                VIRTIO_MMIO_INT_VRING | VIRTIO_MMIO_INT_CONFIG
            }
        };
        self.interrupts |= news;
        true
    }

    fn serve_rings(&mut self, context: &mut Context<'_>, remind: impl FnOnce()) -> Result<bool, Broken> {
        let memory = context.memory;
        let has_event_index = self.driver_features & EVENT_INDEX != 0;
        let rings = self.queues.iter_mut().map(|queue| Ring::open(queue, memory, has_event_index));
        let mut rings = rings.collect::<Result<Vec<_>, _>>()?;
        self.device.serve(&mut rings, context)?;
        if rings.iter().any(Ring::awaits_batch) {
            remind();
        }
        rings.into_iter().try_fold(false, |interrupt, ring| Ok(ring.close()? || interrupt))
    }
}
