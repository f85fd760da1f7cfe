//! The board of a guest on dedicated vCPUs. Its exits go to the host, so its module posts each access in the arena.

use crate::doorbell::{Doorbell, with_word};
use crate::ending::{Ending, Error, Stop};
use crate::machine::Machine;
use nested_guest_abi::dedicated::{RING, RING_SIZE, Request, Word};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use vm_memory::GuestAddress;

/// Until its module is loaded, a guest that fails has no way to say so.
const START_LIMIT: Duration = Duration::from_secs(300);
/// How soon the VMM looks at a device whose guest may offer requests in silence. It does not see a vCPU halt.
const BATCH_WAIT: Duration = Duration::from_millis(2);

impl Machine<'_> {
    fn load(&self, word: Word) -> u32 {
        with_word(&self.shared(), word, |word| word.load(SeqCst))
    }

    fn store(&self, word: Word, value: u32) {
        with_word(&self.shared(), word, |word| word.store(value, SeqCst));
    }

    /// Starts the guest, and serves it until it or another thread ends it.
    pub fn serve_arena(&self, doorbell: &Doorbell) -> Result<(), Stop> {
        self.backend.start_dedicated(doorbell.0.as_fd())?;
        let mut served = 0;
        let mut has_spoken = false;
        while !self.has_ended() {
            // Whatever the guest posted before it ended still counts, such as its job's status.
            let ending = self.load(Word::Ending);
            has_spoken |= self.serve_requests(&mut served)?;
            match ending {
                0 => {}
                1 => return Err(Ending::PoweredOff.into()),
                2 => return Err(Ending::Reset.into()),
                _ => return Err(Ending::Halted.into()),
            }
            self.store(Word::HasRung, 0);
            if self.load(Word::Posted) != served {
                continue;
            }
            self.flush_console()?;
            let patience =
                if has_spoken { self.awaits_batch().then_some(BATCH_WAIT) } else { Some(START_LIMIT) };
            match doorbell.wait(&self.ended, patience).map_err(Error::io("wait for the guest"))? {
                true => self.collect_batches(self.clock.now())?,
                false if has_spoken => self.collect_batches(Duration::MAX)?,
                false => {
                    return Err(Ending::Misbehaved("did not get as far as its module in 5 minutes").into());
                }
            }
        }
        Ok(())
    }

    /// Returns whether there was any.
    fn serve_requests(&self, served: &mut u32) -> Result<bool, Stop> {
        let waiting = self.load(Word::Posted).wrapping_sub(*served);
        if waiting > RING_SIZE {
            return Err(Ending::Misbehaved("posted more requests than its ring holds").into());
        }
        for _ in 0..waiting {
            let place = RING + u64::from(*served % RING_SIZE) * size_of::<Request>() as u64;
            let Request { access, address, value, .. } =
                self.shared().get(GuestAddress(place)).unwrap_or_default();
            let register = GuestAddress(address.into());
            match access {
                Request::READ_MMIO => self.store(Word::Answer, self.read_mmio(register) as u32),
                Request::WRITE_MMIO => self.write_mmio(register, value)?,
                Request::READ_PORT => self.store(Word::Answer, self.read_port(address as u16)?.into()),
                Request::WRITE_PORT => self.write_port(address as u16, value as u8)?,
                _ => return Err(Ending::Misbehaved("posted a request of an unknown kind").into()),
            }
            *served = served.wrapping_add(1);
            self.store(Word::Served, *served);
        }
        Ok(waiting > 0)
    }
}
