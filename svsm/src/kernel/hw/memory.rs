//! The SVSM's own memory, handed out once at boot.
//!
//! The launch validated only the kernel and the programs. Each page after them is validated at most once, when it is taken,
//! and shared pages never are. So no address of the SVSM's ever has two backing pages.

use super::ghcb::Ghcb;
use super::guest::{self, GuestMemory, WINDOW};
use super::paging::{Access, PageTables, Span};
use super::shared::Shared;
use super::{msr, own_address, own_gpa};
use crate::terminate;
use core::mem::MaybeUninit;
use core::ops::Range;
use snp_abi::ghcb::PageOperation;
use snp_abi::image::{KERNEL_START, SVSM_BASE};
use snp_abi::program::Program;
use snp_abi::rmp::RmpStatus;
use snp_abi::termination::Termination;
use snp_abi::{Frame, Gpa, PAGE_SIZE, PageSize};
use svsm_ext::RmpError;
use x86_64::VirtAddr;
use x86_64::instructions::tlb;

const PAGE: u64 = PAGE_SIZE as u64;

unsafe extern "C" {
    static rodata_start: u8;
    static data_start: u8;
    static boot_stack_guard: u8;
    static kernel_end: u8;
}

pub type Unused = &'static mut [MaybeUninit<u8>];

/// A stack with an unmapped page below it.
#[derive(Clone, Copy)]
pub struct Stack(u64);

impl Stack {
    pub(super) fn top(self) -> u64 {
        self.0
    }
}

/// The pages that have not been taken.
struct Arena(Range<Gpa>);

impl Arena {
    fn reserve(&mut self, pages: u64) -> Frame {
        if pages > self.pages_left() {
            terminate(Termination::SVSM_OUT_OF_MEMORY, "no pages left");
        }
        let first = self.0.start.frame();
        self.0.start.0 += pages * PAGE;
        first
    }

    fn pages_left(&self) -> u64 {
        self.0.end.0.saturating_sub(self.0.start.0) / PAGE
    }

    /// Private, validated and zeroed pages.
    fn take(&mut self, pages: u64) -> Frame {
        let first = self.reserve(pages);
        let mut next = first.start();
        while next < self.0.start {
            let huge = next.frame().is_aligned(PageSize::Size2M)
                && self.0.start.0 - next.0 >= PageSize::Size2M.bytes();
            let size = if huge { PageSize::Size2M } else { PageSize::Size4K };
            accept(next.frame(), size);
            next.0 += size.bytes();
        }
        first
    }
}

fn accept(frame: Frame, size: PageSize) {
    let mut parts = frame.span(size.pages());
    let private = match Ghcb::current() {
        Some(ghcb) => ghcb.change_page_state(frame, size, PageOperation::PRIVATE),
        None => parts.clone().try_for_each(|part| msr::change_page_state(part, PageOperation::PRIVATE)),
    };
    if private.is_err() {
        terminate(Termination::SVSM_HOST_REFUSED, format_args!("making {frame} private"));
    }
    // SAFETY: the arena has just reserved the page, and does so only once.
    let validate = |frame, size| unsafe { guest::accept_own(frame, size) };
    let result = match validate(frame, size) {
        Err(RmpError::Status(RmpStatus::FAIL_SIZEMISMATCH)) if size == PageSize::Size2M => {
            parts.try_for_each(|part| validate(part, PageSize::Size4K))
        }
        result => result,
    };
    if result.is_err() {
        terminate(Termination::SVSM_BAD_PAGE, frame);
    }
}

/// The allocator of the boot CPU. It is gone before another CPU starts, so no mapping needs a shootdown.
pub struct Memory {
    arena: Arena,
    tables: PageTables,
}

impl Memory {
    /// Leaves the stub's page tables for the kernel's. Call it once.
    pub fn new(c_bit: u32, size: u64, programs: &[Program]) -> Self {
        let [rodata, data, guard, end] = [
            &raw const rodata_start,
            &raw const data_start,
            &raw const boot_stack_guard,
            &raw const kernel_end,
        ]
        .map(|symbol| own_gpa(symbol as u64));
        let launched = programs.iter().map(Program::end).fold(end, Gpa::max);
        let mut arena = Arena(launched..Gpa(SVSM_BASE.0 + size));
        let mut memory = Self { tables: PageTables::new(arena.take(1), c_bit), arena };
        for (range, access) in [
            (SVSM_BASE..KERNEL_START, Access::ReadOnly),
            (KERNEL_START..rodata, Access::Code),
            (rodata..data, Access::ReadOnly),
            (data..guard, Access::Data),
            (Gpa(guard.0 + PAGE)..end, Access::Data),
            (end..launched, Access::ReadOnly),
            (launched..memory.arena.0.end, Access::Data),
        ] {
            for page in (range.start.0..range.end.0).step_by(PAGE_SIZE).map(Gpa) {
                // SAFETY: these tables are not in use yet, and map each page once.
                unsafe { memory.map(own_address(page), page, Span::Size4K, access) }
            }
        }
        // SAFETY: the kernel and its stack are mapped where the stub had them.
        unsafe { memory.tables.load() }
        memory
    }

    /// # Safety
    ///
    /// As for [`PageTables::map`].
    unsafe fn map(&mut self, address: u64, target: Gpa, span: Span, access: Access) {
        // SAFETY: the caller vouches for the mapping.
        unsafe { self.tables.map(address, target, span, access, &mut || self.arena.take(1)) }
    }

    /// Changes the mapping of a page that has just left the arena.
    fn protect(&mut self, frame: Frame, access: Access) {
        let address = own_address(frame.start());
        // SAFETY: nothing refers to the page yet, and it stays at its address.
        unsafe { self.map(address, frame.start(), Span::Size4K, access) }
        tlb::flush(VirtAddr::new(address));
    }

    pub fn take_shared(&mut self, pages: u64) -> Shared {
        let first = self.arena.reserve(pages);
        for frame in first.span(pages) {
            self.protect(frame, Access::Shared);
            if msr::change_page_state(frame, PageOperation::SHARED).is_err() {
                terminate(Termination::SVSM_HOST_REFUSED, format_args!("sharing {frame}"));
            }
        }
        // SAFETY: the pages have left the arena and are mapped as shared.
        let shared = unsafe { Shared::new(own_address(first.start()), pages) };
        shared.clear();
        shared
    }

    pub fn take_stack(&mut self, pages: u64) -> Stack {
        let guard = self.arena.reserve(1);
        self.protect(guard, Access::None);
        Stack(own_address(self.arena.take(pages).start()) + pages * PAGE)
    }

    /// A page that only [`GuestMemory`] reaches. It is off a 2 MiB boundary, where a VMSA can make the
    /// CPU fault on its neighbours.
    pub fn take_vmsa(&mut self) -> Frame {
        if self.arena.0.start.frame().is_aligned(PageSize::Size2M) {
            self.arena.reserve(1);
        }
        let frame = self.arena.take(1);
        self.protect(frame, Access::None);
        // SAFETY: this is now the page's only mapping, in the hole that `map_guest` leaves.
        unsafe { self.map(WINDOW + frame.start().0, frame.start(), Span::Size4K, Access::Data) }
        frame
    }

    /// An address space for a program, with nothing in it that the program can reach.
    pub(super) fn new_space(&mut self) -> PageTables {
        // SAFETY: the page has just left the arena.
        unsafe { self.tables.for_program(self.arena.take(1)) }
    }

    /// Maps pages into a program's `space`, at an `address` in the lower half where it has none yet.
    ///
    /// # Safety
    ///
    /// The pages are that program's alone.
    #[inline(never)]
    pub(super) unsafe fn lend(
        &mut self,
        space: &mut PageTables,
        address: u64,
        start: Gpa,
        pages: u64,
        access: Access,
    ) {
        for offset in (0..pages).map(|page| page * PAGE) {
            // SAFETY: the caller vouches for the page, and the kernel uses no address of the lower half.
            unsafe {
                space.map(address + offset, Gpa(start.0 + offset), Span::Size4K, access, &mut || {
                    self.arena.take(1)
                })
            }
        }
    }

    /// The same with new, zeroed pages. Returns where the kernel sees them.
    pub(super) fn grow(&mut self, space: &mut PageTables, address: u64, pages: u64) -> u64 {
        let start = self.arena.take(pages).start();
        // SAFETY: the pages have just left the arena.
        unsafe { self.lend(space, address, start, pages, Access::Data) }
        own_address(start)
    }

    pub fn take_heap(&mut self, pages: u64) -> Unused {
        let address = own_address(self.arena.take(pages).start());
        // SAFETY: the pages are private, mapped, and have left the arena.
        unsafe { core::slice::from_raw_parts_mut(address as *mut _, (pages * PAGE) as usize) }
    }

    /// All that is left.
    pub fn into_heap(mut self) -> Unused {
        self.take_heap(self.arena.pages_left().max(1))
    }

    /// Maps every GiB that `ranges` touch into the window, but for the SVSM's memory. They end at or below
    /// `ADDRESS_LIMIT`.
    pub fn map_guest<'a>(&mut self, ranges: impl Iterator<Item = &'a Range<Gpa>>) -> GuestMemory {
        let gib = Span::Size1G.bytes();
        for start in ranges.flat_map(|range| (range.start.0 / gib * gib..range.end.0).step_by(gib as usize)) {
            let (first, span) = match start == SVSM_BASE.0 {
                true => (self.arena.0.end.0, Span::Size2M),
                false => (start, Span::Size1G),
            };
            for address in (first..start + gib).step_by(span.bytes() as usize) {
                // SAFETY: the target is not the SVSM's, and each GiB always gets the same span.
                unsafe { self.map(WINDOW + address, Gpa(address), span, Access::Data) }
            }
        }
        GuestMemory(())
    }
}
