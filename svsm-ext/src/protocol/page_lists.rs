//! The core calls that take a list of pages: PVALIDATE, deposit and withdraw.

use crate::error::{PageError, require};
use crate::pages::{Memory, Owner, Span};
use crate::state::{Caller, Cpu};
use crate::vcpu::Call;
use snp_abi::svsm::{PvalidateEntry, PvalidateHeader, SvsmStatus};
use snp_abi::{Gpa, PAGE_SIZE};
use zerocopy::IntoBytes;

/// The size of a list's header and of each entry.
const WORD: usize = 8;

/// A header and its entries, within one page.
#[derive(Clone, Copy)]
struct List(Gpa);

impl List {
    fn at(address: u64) -> Result<Self, SvsmStatus> {
        require(address.is_multiple_of(WORD as u64), SvsmStatus::INVALID_PARAMETER)
            .map(|()| Self(Gpa(address)))
    }

    fn capacity(self) -> u16 {
        (PAGE_SIZE.saturating_sub(self.0.page_offset()) / WORD).saturating_sub(1) as u16
    }

    fn entry(self, index: u16) -> Gpa {
        Gpa(self.0.0.saturating_add(u64::from(index).saturating_add(1).saturating_mul(WORD as u64)))
    }

    /// Handles the entries that remain, and leaves the header's index at the first that was not done.
    fn process(
        self,
        memory: &mut Memory<'_>,
        owner: Owner<'_>,
        allowed: PvalidateEntry,
        mut handle: impl FnMut(&mut Memory<'_>, PvalidateEntry, Span) -> Result<(), SvsmStatus>,
    ) -> Result<(), SvsmStatus> {
        // Linux leaves old bytes in the header's reserved field.
        let mut header: PvalidateHeader = memory.read(owner, self.0)?;
        require(
            header.next < header.count && header.count <= self.capacity(),
            SvsmStatus::INVALID_PARAMETER,
        )?;
        let result = (header.next..header.count).try_for_each(|index| {
            memory.step()?;
            let entry: PvalidateEntry = memory.read(owner, self.entry(index))?;
            let size = entry.size().filter(|_| allowed.contains(entry));
            let span = size.and_then(|size| Span::new(entry.frame().start(), size).ok());
            handle(memory, entry, span.ok_or(SvsmStatus::INVALID_PARAMETER)?)?;
            header.next = index.saturating_add(1);
            Ok(())
        });
        memory.write(owner, self.0, header.as_bytes())?;
        result
    }
}

pub fn pvalidate(cpu: Cpu<'_>, caller: Caller, call: &Call) -> Result<(), SvsmStatus> {
    let list = List::at(call.rcx)?;
    // Before its commit 3ee9cebd0a5e, Linux leaves old bytes in the reserved bits of an entry too.
    let any = PvalidateEntry(u64::MAX);
    cpu.with_caller(caller, |memory, domain| {
        list.process(memory, domain.owner, any, |memory, entry, span| {
            if entry.contains(PvalidateEntry::VALIDATE | PvalidateEntry::IGNORE_UNCHANGED) {
                memory.fetch_unaccepted(domain.owner, span);
            }
            let result = match entry.contains(PvalidateEntry::VALIDATE) {
                true => memory.validate(domain.owner, span),
                false => memory.invalidate(domain.owner, span),
            };
            match result {
                Err(PageError::Unchanged) if entry.contains(PvalidateEntry::IGNORE_UNCHANGED) => Ok(()),
                result => Ok(result?),
            }
        })
    })
}

pub fn deposit(cpu: Cpu<'_>, call: &Call) -> Result<(), SvsmStatus> {
    let list = List::at(call.rcx)?;
    cpu.with_memory(|memory| {
        list.process(memory, cpu.l1(), PvalidateEntry::SIZE | PvalidateEntry::ADDRESS, |memory, _, span| {
            require(memory.accepts_deposit(span), SvsmStatus::INVALID_REQUEST)?;
            Ok(memory.deposit(span)?)
        })
    })
}

/// Fills the list with the addresses of returned pages, and its first 16 bits with their number.
pub fn withdraw(cpu: Cpu<'_>, call: &Call) -> Result<(), SvsmStatus> {
    let list = List::at(call.rcx)?;
    require(list.capacity() > 0, SvsmStatus::INVALID_PARAMETER)?;
    cpu.with_memory(|memory| {
        let mut header = PvalidateHeader::default();
        memory.write(cpu.l1(), list.0, header.as_bytes())?;
        while header.count < list.capacity()
            && let Some(frame) = memory.withdraw(cpu.l1())
        {
            memory.write(cpu.l1(), list.entry(header.count), frame.start().as_bytes())?;
            header.count = header.count.saturating_add(1);
        }
        Ok(memory.write(cpu.l1(), list.0, header.as_bytes())?)
    })
}
