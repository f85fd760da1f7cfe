//! The guest's side of a virtio device.

use super::{Guest, RAM};
use nested_guest_abi::board::DEVICE_BASE;
use vm_memory::GuestAddress;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const SIZE: u16 = 8;
pub const DATA: u64 = RAM.start + 0x1_0000;
pub const REPLY: u64 = DATA + 0x2_0000;
pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const INDIRECT: u16 = 4;
const AVAILABLE: u16 = 1 << 7;
const USED: u16 = 1 << 15;

pub const EVENT_INDEX: u64 = 1 << 29;
/// VERSION_1 and ACCESS_PLATFORM.
pub const MODERN: u64 = 3 << 32;
pub const PACKED: u64 = 1 << 34;

/// The modes of an event suppression structure.
pub const ENABLE: u16 = 0;
pub const DISABLE: u16 = 1;
pub const AT_DESCRIPTOR: u16 = 2;

/// An address, a length and flags.
pub type Descriptor = (u64, u32, u16);

/// A queue's page holds its descriptors, then these.
const DRIVER_AREA: u64 = 0x400;
const DEVICE_AREA: u64 = 0x800;
const BOOKS: u64 = 0xc00;

/// What the driver remembers of a queue. Chains are numbered in order, and every device finishes them so.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Books {
    size: u64,
    /// In descriptors.
    offered: u64,
    used: u64,
    chains_offered: u64,
    chains_used: u64,
    /// How many descriptors the chain with each id has.
    lengths: [u64; SIZE as usize],
    /// How much the device wrote to the last chain that it used.
    written: u64,
}

impl Books {
    fn slot(&self, queue: u32, position: u64) -> u64 {
        queue_page(queue) + 16 * (position % self.size)
    }

    fn wrap_counter(&self, position: u64) -> bool {
        position % (2 * self.size) < self.size
    }

    /// How an event suppression structure names a descriptor.
    fn event(&self, position: u64) -> u16 {
        u16::from(self.wrap_counter(position)) << 15 | (position % self.size) as u16
    }
}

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

    pub fn start_device_with(&self, features: u64) {
        self.set_up_device(MODERN | PACKED | features, SIZE);
    }

    /// Takes just these features, and goes on whatever the device says to that.
    pub fn set_up_device(&self, features: u64, size: u16) {
        self.register(0x70, 0);
        for half in 0..2 {
            self.register(0x24, half);
            self.register(0x20, (features >> (32 * half)) as u32);
        }
        self.register(0x70, 11);
        for queue in 0..3 {
            let page = queue_page(queue);
            self.write(page, &[0u8; 0x1000]);
            self.write(page + BOOKS, &Books { size: size.into(), ..Books::default() });
            let [ring, driver, device] = [0, DRIVER_AREA, DEVICE_AREA].map(|part| (page + part) as u32);
            let values = [(0x30, queue), (0x38, size.into()), (0x80, ring), (0x90, driver), (0xa0, device)];
            values.into_iter().chain([(0x44, 1)]).for_each(|(offset, value)| self.register(offset, value));
        }
        self.register(0x70, 15);
    }

    pub fn device_status(&self) -> u64 {
        self.machine.read_mmio(GuestAddress(DEVICE_BASE + 0x70))
    }

    pub fn needs_reset(&self) -> bool {
        self.device_status() & 64 != 0
    }

    pub fn take_interrupt(&self) -> bool {
        let status = self.machine.read_mmio(GuestAddress(DEVICE_BASE + 0x60));
        self.register(0x64, status as u32);
        status != 0
    }

    /// Takes back the chains that the device has used.
    fn books(&self, queue: u32) -> Books {
        let mut books: Books = self.read(queue_page(queue) + BOOKS);
        while books.chains_used < books.chains_offered {
            let slot = books.slot(queue, books.used);
            let [id, flags]: [u16; 2] = self.read(slot + 12);
            if flags & (AVAILABLE | USED) != if books.wrap_counter(books.used) { AVAILABLE | USED } else { 0 }
            {
                break;
            }
            books.written = self.read::<u32>(slot + 8).into();
            assert_eq!((id.into(), flags & WRITE != 0), (books.chains_used % books.size, books.written > 0));
            books.used += books.lengths[usize::from(id)];
            books.chains_used += 1;
        }
        self.write(queue_page(queue) + BOOKS, &books);
        books
    }

    /// Offers a chain, and notifies no one. Only its last descriptor has its id.
    pub fn offer(&self, queue: u32, chain: &[Descriptor]) {
        let books = self.books(queue);
        assert!(books.offered + chain.len() as u64 - books.used <= books.size, "the ring is full");
        self.offer_unchecked(queue, chain);
    }

    /// The same, whatever has become of the ring.
    pub fn offer_unchecked(&self, queue: u32, chain: &[Descriptor]) {
        let mut books: Books = self.read(queue_page(queue) + BOOKS);
        books.size = books.size.clamp(1, SIZE.into());
        books.offered %= 1 << 32;
        books.chains_offered %= 1 << 32;
        let id = books.chains_offered % books.size;
        for &(address, length, flags) in chain {
            let id = if flags & NEXT == 0 { id } else { 0xffff };
            let flags = flags | if books.wrap_counter(books.offered) { AVAILABLE } else { USED };
            let rest = u64::from(flags) << 48 | id << 32 | u64::from(length);
            self.write(books.slot(queue, books.offered), &[address, rest]);
            books.offered += 1;
        }
        books.lengths[id as usize] = chain.len() as u64;
        books.chains_offered += 1;
        self.write(queue_page(queue) + BOOKS, &books);
    }

    /// How many chains the device has yet to use.
    pub fn unfinished(&self, queue: u32) -> u64 {
        let books = self.books(queue);
        books.chains_offered - books.chains_used
    }

    /// Offers a chain and notifies. If the device used it at once, returns how much it wrote.
    pub fn submit(&self, queue: u32, chain: &[Descriptor]) -> Option<usize> {
        self.offer(queue, chain);
        self.register(0x50, queue);
        (self.unfinished(queue) == 0).then(|| self.books(queue).written as usize)
    }

    /// How many more descriptors it must offer until it notifies, if it ever must.
    pub fn descriptors_until_notice(&self, queue: u32) -> Option<u64> {
        let books = self.books(queue);
        match self.read::<[u16; 2]>(queue_page(queue) + DEVICE_AREA) {
            [_, ENABLE] => Some(1),
            [_, DISABLE] => None,
            [event, mode] => {
                assert_eq!(mode, AT_DESCRIPTOR);
                let ahead = (0..books.size).find(|ahead| books.event(books.offered + ahead) == event);
                Some(ahead.expect("a descriptor within reach") + 1)
            }
        }
    }

    /// The descriptor that it names lies `ahead` of the next that it will offer.
    pub fn ask_for_interrupts(&self, queue: u32, mode: u16, ahead: u64) {
        let books = self.books(queue);
        self.write(queue_page(queue) + DRIVER_AREA, &[books.event(books.offered + ahead), mode]);
    }

    pub fn send(&self, queue: u32, bytes: &[u8]) {
        self.write(DATA, bytes);
        assert_eq!(self.submit(queue, &[(DATA, bytes.len() as u32, 0)]), Some(0));
    }

    pub fn receive(&self) -> Vec<u8> {
        self.bytes(REPLY, self.submit(0, &[(REPLY, 2048, WRITE)]).expect("a packet"))
    }

    /// Returns the request's status.
    pub fn disk_request(&self, kind: u64, sector: u64, length: u32) -> u8 {
        self.write(DATA, &[kind, sector]);
        let data = (DATA + 16, length, if kind == 0 { NEXT | WRITE } else { NEXT });
        self.submit(0, &[(DATA, 16, NEXT), data, (REPLY, 1, WRITE)]).expect("an answer");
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
