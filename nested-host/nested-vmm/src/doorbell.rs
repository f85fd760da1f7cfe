//! How a guest on dedicated vCPUs and its VMM get each other's attention.

use crate::memory::Memory;
use nested_guest_abi::dedicated::{CERTIFICATES, Word};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::retry_on_intr;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;
use vm_memory::{GuestAddress, GuestMemoryBackend, VolatileMemory};

/// An eventfd that the guest's doorbell counts up.
pub struct Doorbell(pub OwnedFd);

impl Doorbell {
    /// Also writes to the arena what the guest must find there.
    pub fn new(arena: &Memory, certificates: &[u8]) -> io::Result<Self> {
        arena.put(GuestAddress(CERTIFICATES), certificates).ok_or(io::ErrorKind::InvalidInput)?;
        with_word(arena, Word::CertificatesSize, |word| word.store(certificates.len() as u32, SeqCst));
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// Wakes the thread that serves the arena.
    pub fn ring(&self) {
        // It fails only if the count is at its limit, which wakes that thread too.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Until it is rung, or `other` is readable. Returns false if the time ran out first.
    pub fn wait(&self, other: &OwnedFd, patience: Option<Duration>) -> rustix::io::Result<bool> {
        let mut files = [PollFd::new(&self.0, PollFlags::IN), PollFd::new(other, PollFlags::IN)];
        let patience = patience.and_then(|patience| Timespec::try_from(patience).ok());
        let ready = retry_on_intr(|| poll(&mut files, patience.as_ref()))?;
        if !files[0].revents().is_empty() {
            rustix::io::read(&self.0, &mut [0; 8])?;
        }
        Ok(ready > 0)
    }
}

/// Notes that the device in `slot` has news. Returns the vector to send the guest, unless one is on its way.
pub fn announce(arena: &Memory, slot: usize) -> Option<u8> {
    let had_none = with_word(arena, Word::Interrupts, |word| word.fetch_or(1 << slot, SeqCst)) == 0;
    let vector = u8::try_from(with_word(arena, Word::Vector, |word| word.load(SeqCst))).ok();
    vector.filter(|&vector| had_none && vector >= 32)
}

pub fn with_word<T>(arena: &Memory, word: Word, action: impl FnOnce(&AtomicU32) -> T) -> T {
    let bytes = arena.get_slice(GuestAddress(word as u64), size_of::<u32>()).expect("the arena is mapped");
    action(bytes.get_atomic_ref(0).expect("the word is aligned"))
}
