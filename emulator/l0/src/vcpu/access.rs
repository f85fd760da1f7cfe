//! The guest's memory accesses: the faults that the nested tables raise, and those that L0 makes for it.

use super::Vcpu;
use super::event::Trap;
use super::stall::Violation;
use crate::blank;
use crate::hw::physical;
use crate::memory::{Asid, View};
use crate::place::{Place, address_of};
use core::ops::Range;
use emulator::abi::C_BIT;
use emulator::abi::ending::Cause;
use hypervisor::ghcb::SharedMemory;
use rmp::Fault;
use snp_abi::ghcb::{ExitCode, VC_PAGE_NOT_VALIDATED};
use snp_abi::nested_run::exit;
use snp_abi::{Frame, Gpa, PAGE_SIZE, PageSize, Permissions};
use x86_64::registers::control::{Cr0Flags, Cr4Flags};
use x86_64::registers::model_specific::EferFlags;
use x86_64::structures::idt::PageFaultErrorCode;
use x86_64::structures::paging::PageTableFlags;
use zerocopy::{FromBytes, IntoBytes};

const ADDRESS_MASK: u64 = (1 << C_BIT) - 1;

/// In a nested page fault's error code: the access was part of a walk of the guest's page tables.
const DURING_WALK: u64 = 1 << 33;

/// Where a virtual address leads.
#[derive(Clone, Copy)]
pub struct Target {
    pub address: Gpa,
    pub private: bool,
}

/// An access where there is no memory.
const MMIO: Trap = Trap::Vc(ExitCode::NESTED_PAGE_FAULT.0);

/// A nested page fault's error code (APM 15.36.10).
fn error_code(access: Permissions, fault: Fault) -> u64 {
    const RMP: u64 = 1 << 31;
    const PRIVATE: u64 = 1 << 34;
    const SIZE: u64 = 1 << 35;
    const VMPL: u64 = 1 << 36;
    let kind = match access {
        Permissions::READ => PageFaultErrorCode::empty(),
        Permissions::WRITE => PageFaultErrorCode::CAUSED_BY_WRITE,
        _ => PageFaultErrorCode::INSTRUCTION_FETCH,
    };
    kind.bits()
        | match fault {
            Fault::Assigned => RMP,
            Fault::NotAssigned => PRIVATE,
            Fault::SizeMismatch => RMP | PRIVATE | SIZE,
            Fault::Permission(_) => RMP | PRIVATE | VMPL,
            _ => RMP | PRIVATE,
        }
}

fn verb(access: Permissions) -> &'static str {
    match access {
        Permissions::READ => "read",
        Permissions::WRITE => "write",
        _ => "execute",
    }
}

impl Vcpu {
    pub(super) fn paging(&self) -> bool {
        self.vmcb.state.cr0 & Cr0Flags::PAGING.bits() != 0
    }

    pub(super) fn long_mode(&self) -> bool {
        self.vmcb.state.efer & EferFlags::LONG_MODE_ACTIVE.bits() != 0
    }

    pub(super) fn nested_page_fault(&mut self) -> Result<(), Trap> {
        let error = self.vmcb.control.exit_info1;
        let address = self.vmcb.control.exit_info2;
        if self.vmcb.control.nested_root != self.roots[usize::from(self.paging())] {
            // The guest has turned paging on or off since it was entered.
            return Ok(());
        }
        let is = |flag: PageFaultErrorCode| error & flag.bits() != 0;
        let walk = error & DURING_WALK != 0;
        let fetch = is(PageFaultErrorCode::INSTRUCTION_FETCH);
        let access = if walk || is(PageFaultErrorCode::CAUSED_BY_WRITE) {
            Permissions::WRITE
        } else if fetch {
            Permissions::EXECUTE_USER
        } else {
            Permissions::READ
        };
        let marked = address >> C_BIT & 1 == 1 || !self.paging();
        let target = Target { address: Gpa(address & ADDRESS_MASK), private: marked || walk || fetch };
        if marked && !walk && access == Permissions::WRITE && self.zero_blank_block(target.address) {
            return Ok(());
        }
        self.resolve(target, access)?;
        let frame = target.address.frame();
        let view = self.view();
        if !target.private {
            self.guest.memory.write().map_shared(frame, view);
        } else if !marked {
            self.guest.memory.write().map_alias(frame, view);
        } else if view.space.is_some() {
            self.guest.memory.write().map_private(frame, view);
        }
        Ok(())
    }

    pub(super) fn view(&self) -> View {
        View { vmpl: self.vmpl, space: self.nested.map(|nested| nested.space) }
    }

    /// Makes the RMP's checks, and returns the address in QEMU's memory.
    fn resolve(&self, target: Target, access: Permissions) -> Result<u64, Trap> {
        let memory = self.guest.memory.read();
        let frame = target.address.frame();
        let place = memory.locate(self.view(), frame, PageSize::Size4K);
        let checked = match place {
            Some(Place { page, bound, .. }) if target.private => {
                memory.rmp().check_private(page, bound, self.vmpl, access).map(|_| page)
            }
            Some(Place { page, .. }) => memory.rmp().check_shared(page).map(|()| page),
            None if target.private => Err(Fault::NotAssigned),
            None => return Err(MMIO),
        };
        drop(memory);
        let page = checked.map_err(|fault| self.rmp_fault(frame, access, verb(access), fault))?;
        if let Some(place) = place.filter(|_| blank::is_owed(address_of(page))) {
            self.guest.memory.write().settle(place.outer);
        }
        Ok(address_of(page) + target.address.page_offset() as u64)
    }

    /// What the hardware and the host make of a failed RMP check.
    pub(super) fn rmp_fault(
        &self,
        frame: Frame,
        access: Permissions,
        verb: &'static str,
        fault: Fault,
    ) -> Trap {
        let mut memory = self.guest.memory.write();
        let outer = self.nested.is_none();
        // To the host, a page that L1 has given to a guest of its own is shared already.
        let is_lent = memory
            .backing(frame)
            .and_then(|page| memory.binding(page))
            .is_some_and(|to| to.asid != Asid::OUTER);
        let violation = Violation { vmpl: self.vmpl, verb, frame, fault };
        match fault {
            Fault::NotValidated => Trap::Vc(VC_PAGE_NOT_VALIDATED),
            Fault::Busy => Trap::Retry,
            Fault::NotAssigned if outer && memory.backing(frame).is_none() => MMIO,
            // Like QEMU on KVM, the host takes an access of the other kind as a request to convert the page.
            Fault::NotAssigned if outer && memory.convert(frame, PageSize::Size4K, true).is_ok() => {
                Trap::Retry
            }
            Fault::Assigned
                if outer && !is_lent && memory.convert(frame, PageSize::Size4K, false).is_ok() =>
            {
                Trap::Retry
            }
            _ if outer => Trap::Forbidden(violation),
            _ => self.fatal(
                exit::FAULT,
                [error_code(access, fault), frame.start().0],
                Cause::RmpViolation(frame.start()),
                format_args!("{violation}"),
            ),
        }
    }

    /// Walks the guest's page tables with a supervisor's rights.
    pub(super) fn translate(&self, address: u64, access: Permissions) -> Result<Target, Trap> {
        self.walk(address, access).map(|(target, _)| target)
    }

    /// The same, with the size of the guest's page.
    pub(super) fn walk(&self, address: u64, access: Permissions) -> Result<(Target, u64), Trap> {
        let state = &self.vmcb.state;
        if !self.paging() {
            return Ok((Target { address: Gpa(address & 0xffff_ffff), private: true }, 1 << 32));
        }
        let has = |flag: Cr4Flags| state.cr4 & flag.bits() != 0;
        let (mut shift, entry_size, mut table) =
            match (self.long_mode(), has(Cr4Flags::PHYSICAL_ADDRESS_EXTENSION)) {
                (true, _) => (if has(Cr4Flags::L5_PAGING) { 48 } else { 39 }, 8, state.cr3 & !0xfff),
                (false, true) => (30, 8, state.cr3 & !0x1f),
                (false, false) => (22, 4, state.cr3 & !0xfff),
            };
        let entries = (PAGE_SIZE / entry_size) as u64;
        let write = access == Permissions::WRITE;
        let protected = write && state.cr0 & Cr0Flags::WRITE_PROTECT.bits() != 0;
        loop {
            let place = Gpa((table & ADDRESS_MASK) + (address >> shift) % entries * entry_size as u64);
            let place = self.resolve(Target { address: place, private: true }, Permissions::READ)?;
            let entry = physical::load(place, entry_size);
            let flags = PageTableFlags::from_bits_truncate(entry);
            let has_rights = self.long_mode() || shift != 30;
            let present = flags.contains(PageTableFlags::PRESENT);
            let refused = protected && !flags.contains(PageTableFlags::WRITABLE);
            if !present || (has_rights && refused) {
                let error = u32::from(present) | u32::from(write) << 1;
                return Err(Trap::PageFault { address, error });
            }
            if shift == 12 || flags.contains(PageTableFlags::HUGE_PAGE) {
                let mut marks = PageTableFlags::ACCESSED;
                marks.set(PageTableFlags::DIRTY, write);
                if !flags.contains(marks) {
                    physical::set_bits(place, marks.bits() as u8);
                }
                let within = (1 << shift) - 1;
                let private = entry_size == 4 || entry >> C_BIT & 1 == 1;
                let address = Gpa(entry & ADDRESS_MASK & !within | address & within);
                return Ok((Target { address, private }, 1 << shift));
            }
            table = entry & !0xfff;
            shift -= entries.ilog2();
        }
    }

    /// Calls `copy` with the address in QEMU's memory of each page's part of `length` bytes.
    fn access(
        &self,
        address: u64,
        length: usize,
        access: Permissions,
        mut copy: impl FnMut(u64, Range<usize>),
    ) -> Result<(), Trap> {
        pages(address, length).try_for_each(|(address, part)| {
            let mut target = self.translate(address, access)?;
            target.private |= access == Permissions::EXECUTE_USER;
            copy(self.resolve(target, access)?, part);
            Ok(())
        })
    }

    pub(super) fn read_virtual<T: FromBytes + IntoBytes>(
        &self,
        address: u64,
        access: Permissions,
    ) -> Result<T, Trap> {
        let mut value = T::new_zeroed();
        let bytes = value.as_mut_bytes();
        self.access(address, bytes.len(), access, |from, part| physical::read(from, &mut bytes[part]))?;
        Ok(value)
    }

    pub(super) fn write_virtual(&self, address: u64, bytes: &[u8]) -> Result<(), Trap> {
        self.access(address, bytes.len(), Permissions::WRITE, |to, part| physical::write(to, &bytes[part]))
    }

    /// The host's own access. `None` if a page is private or is not memory.
    fn access_shared(
        &self,
        address: Gpa,
        length: usize,
        mut copy: impl FnMut(u64, Range<usize>),
    ) -> Option<()> {
        let memory = self.guest.memory.read();
        pages(address.0, length).try_for_each(|(address, part)| {
            let address = Gpa(address);
            copy(address_of(memory.shared(address.frame())?) + address.page_offset() as u64, part);
            Some(())
        })
    }
}

impl SharedMemory for Vcpu {
    fn read_shared_bytes(&self, address: Gpa, bytes: &mut [u8]) -> Option<()> {
        self.access_shared(address, bytes.len(), |from, part| physical::read(from, &mut bytes[part]))
    }

    fn write_shared(&self, address: Gpa, bytes: &[u8]) -> Option<()> {
        self.access_shared(address, bytes.len(), |to, part| physical::write(to, &bytes[part]))
    }
}

/// Splits `length` bytes at page boundaries. Yields each part's address and its place in the whole.
fn pages(address: u64, length: usize) -> impl Iterator<Item = (u64, Range<usize>)> {
    let mut done = 0;
    core::iter::from_fn(move || {
        let start = address.wrapping_add(done as u64);
        let part = done..length.min(done + PAGE_SIZE - start as usize % PAGE_SIZE);
        done = part.end;
        (!part.is_empty()).then_some((start, part))
    })
}
