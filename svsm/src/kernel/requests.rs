//! Guest requests: the shared pages that carry the [`Channel`], and the lock around both.

use crate::hw::ghcb::Ghcb;
use crate::hw::instructions::{tsc, wait};
use crate::hw::memory::Memory;
use crate::hw::shared::Shared;
use snp_abi::PAGE_SIZE;
use snp_abi::ghcb::{GUEST_REQUEST_BUSY, GUEST_REQUEST_INVALID_LENGTH};
use snp_abi::message::Message;
use snp_abi::secrets::Vmpck;
use spin::mutex::TicketMutex;
use svsm_ext::MAX_CERTIFICATES;
use svsm_logic::channel::{Channel, Delivery, Transport};
use zerocopy::IntoBytes;

/// How long one call waits for a busy host, in TSC ticks: 2 to 4 s on an EPYC. The caller's vCPU stands still
/// meanwhile, and Linux has its interrupts off.
const PATIENCE: u64 = 1 << 33;

pub struct Requests {
    /// Callers take turns, and their time runs while they queue. So none waits much longer than [`PATIENCE`].
    channel: TicketMutex<Channel>,
    request: Shared,
    response: Shared,
    certificates: Shared,
}

impl Requests {
    pub fn new(memory: &mut Memory, vmpck0: Vmpck) -> Self {
        Self {
            channel: TicketMutex::new(Channel::new(vmpck0)),
            request: memory.take_shared(1),
            response: memory.take_shared(1),
            certificates: memory.take_shared((MAX_CERTIFICATES / PAGE_SIZE) as u64),
        }
    }

    /// Lends out the channel, with a transport through this CPU's GHCB.
    pub fn with<T>(&self, ghcb: Ghcb, call: impl FnOnce(&mut Channel, &mut dyn Transport) -> T) -> T {
        let mut link = Link { pages: self, ghcb, start: tsc() };
        call(&mut self.channel.lock(), &mut link)
    }
}

struct Link<'a> {
    pages: &'a Requests,
    ghcb: Ghcb,
    start: u64,
}

impl Transport for Link<'_> {
    fn send(&mut self, request: &Message, response: &mut Message, certificates: &mut [u8]) -> Delivery {
        let pages = self.pages;
        pages.request.write(0, request.as_bytes());
        let table = (!certificates.is_empty()).then_some(pages.certificates);
        table.inspect(|table| table.clear());
        let Ok(status) = self.ghcb.guest_request(pages.request, pages.response, table) else {
            return Delivery::Failed;
        };
        match ((status >> 32) as u32, status as u32) {
            (0, 0) => {
                pages.response.read(0, response.as_mut_bytes());
                pages.certificates.read(0, certificates);
                Delivery::Answered
            }
            (GUEST_REQUEST_BUSY, _) => Delivery::Busy,
            (GUEST_REQUEST_INVALID_LENGTH, _) => Delivery::CertificatesTooLarge,
            _ => Delivery::Failed,
        }
    }

    fn pause(&mut self, ticks: u64) -> bool {
        let has_time = tsc().wrapping_sub(self.start) < PATIENCE;
        if has_time {
            wait(ticks);
        }
        has_time
    }
}
