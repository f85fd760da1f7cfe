//! What the machine needs from the levels beneath it. Every address here is L1's.

use nested_host::{Error, Guest, RunState};
use snp_abi::Gpa;
use snp_abi::message::Message;
use std::ops::Range;
use std::os::fd::BorrowedFd;

/// The methods are those of [`Guest`].
pub trait Backend: Sync {
    fn acquire(&self, index: u8, vmsa: Gpa) -> Result<(), Error>;
    fn release(&self, index: u8) -> Result<(), Error>;
    fn run(&self, index: u8, state: &mut RunState) -> Result<(), Error>;
    fn kick(&self, index: u8) -> Result<(), Error>;
    fn serve(&self, index: u8) -> Result<(), Error>;
    fn set_shared(&self, pages: Range<Gpa>, shared: bool) -> Result<(), Error>;
    fn smash(&self, page: Gpa) -> Result<(), Error>;
    fn guest_request(&self, request: &Message) -> Result<Message, Error>;
    fn start_dedicated(&self, doorbell: BorrowedFd<'_>) -> Result<(), Error>;
    fn ring(&self, vector: u8) -> Result<(), Error>;
}

impl Backend for Guest {
    fn acquire(&self, index: u8, vmsa: Gpa) -> Result<(), Error> {
        Guest::acquire(self, index, vmsa)
    }

    fn release(&self, index: u8) -> Result<(), Error> {
        Guest::release(self, index)
    }

    fn run(&self, index: u8, state: &mut RunState) -> Result<(), Error> {
        Guest::enter(self, index, state)
    }

    fn kick(&self, index: u8) -> Result<(), Error> {
        Guest::kick(self, index)
    }

    fn serve(&self, index: u8) -> Result<(), Error> {
        Guest::serve(self, index)
    }

    fn set_shared(&self, pages: Range<Gpa>, shared: bool) -> Result<(), Error> {
        Guest::set_shared(self, pages, shared)
    }

    fn smash(&self, page: Gpa) -> Result<(), Error> {
        Guest::smash(self, page)
    }

    fn guest_request(&self, request: &Message) -> Result<Message, Error> {
        self.request(request)
    }

    fn start_dedicated(&self, doorbell: BorrowedFd<'_>) -> Result<(), Error> {
        Guest::start_dedicated(self, doorbell)
    }

    fn ring(&self, vector: u8) -> Result<(), Error> {
        Guest::ring(self, vector)
    }
}
