//! The guest's side of a virtio device.

use super::{Guest, RAM};
use nested_guest_abi::board::DEVICE_BASE;
use vm_memory::GuestAddress;
use zerocopy::IntoBytes;

pub const SIZE: u16 = 8;
pub const DATA: u64 = RAM.start + 0x1_0000;
pub const REPLY: u64 = DATA + 0x2_0000;
pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const INDIRECT: u16 = 4;
pub const EVENT_INDEX: u32 = 1 << 29;

/// An address, a length, flags, and the next descriptor.
pub type Descriptor = (u64, u32, u16, u16);

/// A queue's page holds its descriptors, then these.
pub const AVAILABLE: u64 = 0x400;
pub const USED: u64 = 0x800;

pub fn queue_page(queue: u32) -> u64 {
    RAM.start + 0x1000 * u64::from(queue)
}

/// The driver of the first slot.
impl Guest<'_, '_> {
    pub fn register(&self, offset: u64, value: u32) {
        self.machine.write_mmio(GuestAddress(DEVICE_BASE + offset), value).unwrap();
    }

    pub fn start_device(&self) {
        self.start_device_with(0);
    }

    pub fn start_device_with(&self, features: u32) {
        self.register(0x70, 0);
        for (half, value) in [(0, features), (1, 3)] {
            self.register(0x24, half);
            self.register(0x20, value);
        }
        for queue in 0..3 {
            self.write(queue_page(queue), &[0u8; 0x1000]);
            let [table, available, used] = [0, AVAILABLE, USED].map(|part| (queue_page(queue) + part) as u32);
            let values = [(0x30, queue), (0x38, SIZE.into()), (0x80, table), (0x90, available), (0xa0, used)];
            values.into_iter().chain([(0x44, 1)]).for_each(|(offset, value)| self.register(offset, value));
        }
        self.register(0x70, 15);
    }

    pub fn needs_reset(&self) -> bool {
        self.machine.read_mmio(GuestAddress(DEVICE_BASE + 0x70)) & 64 != 0
    }

    /// Offers one chain from descriptor 0. If the device used it at once, returns how much it wrote.
    pub fn submit(&self, queue: u32, chain: &[Descriptor]) -> Option<usize> {
        let page = queue_page(queue);
        for (slot, &(address, length, flags, next)) in (0..).zip(chain) {
            self.write(
                page + 16 * slot,
                &[address, u64::from(next) << 48 | u64::from(flags) << 32 | u64::from(length)],
            );
        }
        let index: u16 = self.read(page + AVAILABLE + 2);
        self.write(page + AVAILABLE + 2, &(index + 1));
        self.register(0x50, queue);
        let length: u32 = self.read(page + USED + 8 + 8 * u64::from(index % SIZE));
        (self.read::<u16>(page + USED + 2) == index + 1).then_some(length as usize)
    }

    pub fn send(&self, queue: u32, bytes: &[u8]) {
        self.write(DATA, bytes);
        assert_eq!(self.submit(queue, &[(DATA, bytes.len() as u32, 0, 0)]), Some(0));
    }

    pub fn receive(&self) -> Vec<u8> {
        self.bytes(REPLY, self.submit(0, &[(REPLY, 2048, WRITE, 0)]).expect("a packet"))
    }

    /// Returns the request's status.
    pub fn disk_request(&self, kind: u64, sector: u64, length: u32) -> u8 {
        self.write(DATA, &[kind, sector]);
        let data = (DATA + 16, length, if kind == 0 { NEXT | WRITE } else { NEXT }, 2);
        self.submit(0, &[(DATA, 16, NEXT, 1), data, (REPLY, 1, WRITE, 0)]).expect("an answer");
        self.read(REPLY)
    }

    /// Sends a vsock packet between the guest's port 50 and `port`, with room for `credit` bytes.
    pub fn send_vsock(&self, port: u32, operation: u32, flags: u32, credit: u32, data: &[u8]) {
        let header = [3, 0, 2, 0, 50, port, data.len() as u32, operation << 16 | 1, flags, credit, 0];
        self.send(1, &[header.as_bytes(), data].concat());
    }

    /// L1's port, the operation and the data.
    pub fn receive_vsock(&self) -> (u32, u16, Vec<u8>) {
        let data = self.receive().split_off(44);
        (self.read(REPLY + 16), self.read(REPLY + 30), data)
    }
}
