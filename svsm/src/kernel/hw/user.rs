//! Programs in user mode. Each has page tables of its own, in which it reaches its own pages and no others.
//!
//! There is no gate that a program may call, and SYSCALL is off. So it can leave only by an exception.

use super::memory::Memory;
use super::own_address;
use super::paging::Access;
use super::traps::{USER_CODE, USER_DATA, UserStack};
use core::arch::global_asm;
use snp_abi::PAGE_SIZE;
use snp_abi::program::{BASE, Mailbox, Program as Launched};
use x86_64::registers::model_specific::GsBase;
use x86_64::structures::idt::ExceptionVector;

const PAGE: u64 = PAGE_SIZE as u64;

/// The entry's return address. It is not mapped, and not where a null pointer leads. Nothing below it may be mapped
/// either: LDTR is as at reset, so a program could put a call gate there.
const RETURN: u64 = 0x1_0000;
const MAILBOX: u64 = 0x10_0000;
const MAILBOX_PAGES: u64 = size_of::<Mailbox>().div_ceil(PAGE_SIZE) as u64;
const STACK: u64 = 0x20_0000;
const STACK_PAGES: u64 = 32;
/// Where the return address lies.
const STACK_POINTER: u64 = STACK + STACK_PAGES * PAGE - 8;

global_asm!(include_str!("user.s"), user_code = const USER_CODE, user_data = const USER_DATA, options(att_syntax));

/// The exception that ended a run.
#[repr(C)]
pub struct Exception {
    pub vector: u64,
    pub rip: u64,
}

unsafe extern "C" {
    fn enter_program(entry: u64, argument: u64, stack: u64, root: u64, slot: u64) -> Exception;
}

/// A program that is loaded.
pub struct Program {
    entry: u64,
    root: u64,
    /// Where the kernel sees the mailbox.
    mailbox: u64,
    /// The image's argument for it.
    pub argument: &'static [u8],
}

impl Program {
    /// `launched` is one of those that [`Memory::new`] was given.
    #[inline(never)]
    pub fn load(memory: &mut Memory, launched: &Launched) -> Self {
        let mut space = memory.new_space();
        let mut address = BASE;
        let mut source = launched.start;
        for (pages, access) in [
            (launched.code_pages, Access::Code),
            (launched.constant_pages, Access::ReadOnly),
            (launched.data_pages, Access::Data),
        ] {
            // SAFETY: the measured parameters give these pages to this program alone.
            unsafe { memory.lend(&mut space, address, source, pages.into(), access) };
            address += u64::from(pages) * PAGE;
            source.0 += u64::from(pages) * PAGE;
        }
        memory.grow(&mut space, address, launched.zero_pages.into());
        let mailbox = memory.grow(&mut space, MAILBOX, MAILBOX_PAGES);
        let stack = memory.grow(&mut space, STACK, STACK_PAGES);
        // SAFETY: the word is in the new stack, and the argument is in launched pages that nothing writes.
        let argument = unsafe {
            ((stack + (STACK_POINTER - STACK)) as *mut u64).write(RETURN);
            let start = own_address(launched.argument()) as *const u8;
            core::slice::from_raw_parts(start, launched.argument_size as usize)
        };
        Self { entry: launched.entry, root: space.register(), mailbox, argument }
    }

    pub fn mailbox(&mut self) -> &mut Mailbox {
        // SAFETY: the pages are this program's, which runs only while `self` is borrowed. Any bytes are a `Mailbox`.
        unsafe { &mut *(self.mailbox as *mut Mailbox) }
    }

    /// Calls the entry. Fails with any exception but that of its return.
    pub fn run(&mut self, stack: UserStack) -> Result<(), Exception> {
        // The kernel finds its GHCB by it, and a program can change it by loading a selector.
        let gs = GsBase::read();
        // SAFETY: the tables keep the kernel where it is, for the kernel alone. `stack` is this CPU's, and every
        // exception returns here with the kernel's tables, stack, flags and saved registers.
        let exception = unsafe { enter_program(self.entry, MAILBOX, STACK_POINTER, self.root, stack.slot()) };
        GsBase::write(gs);
        let has_returned = exception.vector == ExceptionVector::Page as u64 && exception.rip == RETURN;
        if has_returned { Ok(()) } else { Err(exception) }
    }
}
