//! The host's nested SNP extension: the shared pages that carry its calls, and the lock around them.

use super::Hardware;
use crate::hw::memory::Memory;
use crate::hw::msr;
use crate::hw::shared::Shared;
use core::mem::offset_of;
use snp_abi::Gpa;
use snp_abi::firmware::{Command, Status};
use snp_abi::nested_snp::{Call, CallBlock, VERSION};
use spin::Mutex;
use svsm_ext::{NestedSnp, Unavailable};
use zerocopy::IntoBytes;

pub struct CallPages {
    lock: Mutex<()>,
    block: Shared,
    buffer: Shared,
    exchange: [Shared; 2],
}

impl CallPages {
    pub fn new(memory: &mut Memory) -> Self {
        let [block, buffer, exchange @ ..] = [(); 4].map(|()| memory.take_shared(1));
        Self { lock: Mutex::new(()), block, buffer, exchange }
    }

    /// The caller holds the lock.
    fn call(&self, calls: &mut [Call]) -> Result<usize, Unavailable> {
        let mut header = [VERSION, calls.len() as u32, 0, 0];
        self.block.write(0, header.as_bytes());
        self.block.write(offset_of!(CallBlock, calls), calls.as_bytes());
        msr::nested_snp(self.block.gpa().frame())?;
        self.block.read(0, header.as_mut_bytes());
        let [_, _, done, _] = header;
        for (index, call) in calls.iter_mut().enumerate() {
            // Only the status comes back, so that the host cannot change what a call was about.
            let mut words = [0u32; 2];
            self.block.read(offset_of!(CallBlock, calls) + index * size_of::<Call>(), words.as_mut_bytes());
            call.status = words[1];
        }
        Ok(calls.len().min(done as usize))
    }
}

impl Hardware {
    fn call_pages(&self) -> Result<&CallPages, Unavailable> {
        self.machine.nested_snp.as_ref().ok_or(Unavailable)
    }
}

impl NestedSnp for Hardware {
    fn update_rmp(&self, calls: &mut [Call]) -> Result<usize, Unavailable> {
        let pages = self.call_pages()?;
        let _turn = pages.lock.lock();
        pages.call(calls)
    }

    fn exchange_pages(&self) -> [Gpa; 2] {
        self.call_pages().map_or([Gpa(0); 2], |pages| pages.exchange.map(Shared::gpa))
    }

    fn command(
        &self,
        command: Command,
        buffer: &[u8],
        mut exchange: [&mut [u8]; 2],
    ) -> Result<Status, Unavailable> {
        let pages = self.call_pages()?;
        let _turn = pages.lock.lock();
        pages.buffer.write(0, buffer);
        pages.exchange.iter().zip(&exchange).for_each(|(page, bytes)| page.write(0, bytes));
        let mut call = [Call::command(command, pages.buffer.gpa())];
        pages.call(&mut call)?;
        pages.exchange.iter().zip(&mut exchange).for_each(|(page, bytes)| page.read(0, bytes));
        Ok(Status(call[0].status))
    }
}
