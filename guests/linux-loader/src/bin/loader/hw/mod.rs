//! All that the loader does to memory and to the CPU. It has no IDT, so any exception ends the guest.

#![allow(unsafe_code)]

mod heap;

use core::arch::{asm, global_asm};
use core::ops::Range;
use core::panic::PanicInfo;
use core::ptr;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use linux_loader::{Settings, Table, UNIT, UnacceptedTable};
use nested_guest_abi::board::LOW_SLICE;
use nested_guest_abi::dedicated::Dedication;
use snp_abi::cpuid::CpuidPage;
use snp_abi::ghcb::{MSR_GHCB, msr_run_vmpl};
use snp_abi::svsm::{CORE_PROTOCOL, CoreCall, PvalidateEntry, PvalidateHeader, SvsmStatus, call_id};
use snp_abi::termination::Termination;
use snp_abi::{Gpa, PAGE_SIZE, Page, PageSize, Vmpl};

/// Present, writable, accessed, dirty and 2 MiB large.
const HUGE_PAGE: u64 = 0xe3;

global_asm!(
    include_str!("entry.s"),
    paging = const Table::Paging.offset(),
    identity = const Table::Identity.offset(),
    linked = const Table::Linked.offset(),
    huge_page = const HUGE_PAGE,
    start = sym start,
    options(att_syntax),
);

extern "C" fn start(base: u64, c_bit: u64) -> ! {
    let image = Image { base, c_bit };
    IS_DEDICATED.store(image.dedication().cpus != 0, Relaxed);
    heap::init();
    terminate(crate::load(image))
}

static IS_DEDICATED: AtomicBool = AtomicBool::new(false);

/// The launched pages, of which the first unit is mapped to itself. They are private, and no other vCPU runs.
pub struct Image {
    base: u64,
    /// As a mask.
    c_bit: u64,
}

/// The calling area, with a list of pages in the part that is the caller's.
#[repr(C)]
struct PvalidateCall {
    pending: u64,
    header: PvalidateHeader,
    entries: [PvalidateEntry; LOW_SLICE as usize / PAGE_SIZE],
}

impl Image {
    pub fn base(&self) -> u64 {
        self.base
    }

    pub fn c_bit(&self) -> u64 {
        self.c_bit
    }

    fn at<T>(&self, offset: u64) -> *mut T {
        ptr::with_exposed_provenance_mut((self.base + offset) as usize)
    }

    pub fn settings(&self) -> &'static Settings {
        // SAFETY: the page is launched and nothing writes it. Any bytes are valid.
        unsafe { &*self.at(Table::Settings.offset()) }
    }

    pub fn cpuid(&self) -> &CpuidPage {
        // SAFETY: the same.
        unsafe { &*self.at(Table::Cpuid.offset()) }
    }

    pub fn memory_map(&self) -> &Page {
        // SAFETY: the same.
        unsafe { &*self.at(Table::MemoryMap.offset()) }
    }

    pub fn dedication(&self) -> &Dedication {
        // SAFETY: the same.
        unsafe { &*self.at(Table::Dedication.offset()) }
    }

    pub fn vcpus(&self) -> u32 {
        // SAFETY: the same.
        unsafe { *self.at(Table::Vcpus.offset()) }
    }

    pub fn unaccepted(&mut self) -> &mut UnacceptedTable {
        // SAFETY: its pages are launched, and nothing else refers to them. Any bytes are valid.
        unsafe { &mut *self.at(Table::Unaccepted.offset()) }
    }

    pub fn write(&mut self, table: Table, page: &Page) {
        assert!(matches!(table, Table::BootParams | Table::SnpBlob | Table::Efi | Table::Acpi));
        // SAFETY: those pages are launched, and nothing else refers to them.
        unsafe { *self.at(table.offset()) = *page };
    }

    /// Has the SVSM validate and zero the low slice, and says whether it did.
    pub fn validate(&mut self, slice: Range<u64>) -> bool {
        let entry = |index: usize| {
            PvalidateEntry::new(Gpa(slice.start + (index * PAGE_SIZE) as u64).frame(), PageSize::Size4K, true)
        };
        let entries = core::array::from_fn(entry);
        let header = PvalidateHeader { count: (LOW_SLICE / PAGE_SIZE as u64) as u16, ..Default::default() };
        let area = self.at::<PvalidateCall>(Table::CallingArea.offset());
        // SAFETY: the page is launched, and nothing else refers to it.
        unsafe { *area = PvalidateCall { pending: 0, header, entries } };
        loop {
            let mut rax = call_id(CORE_PROTOCOL, CoreCall::PVALIDATE.0);
            let mut pending = 0u8;
            write_ghcb_msr(msr_run_vmpl(Vmpl::Vmpl0));
            // SAFETY: the SVSM changes only these registers, the calling area and the slice, which nothing uses.
            unsafe {
                asm!(
                    "mov byte ptr [{area}], 1",
                    "lea rcx, [{area} + 8]",
                    "rep vmmcall",
                    "xchg byte ptr [{area}], {pending}",
                    area = in(reg) area,
                    pending = inout(reg_byte) pending,
                    inout("rax") rax,
                    out("rcx") _,
                    out("rdx") _,
                    out("r8") _,
                    out("r9") _,
                );
            }
            // The call is still pending if the host came back without running the SVSM.
            let status = if pending == 0 { SvsmStatus(rax as u32) } else { SvsmStatus::BUSY };
            if !matches!(status, SvsmStatus::BUSY | SvsmStatus::INCOMPLETE) {
                return status == SvsmStatus::SUCCESS;
            }
        }
    }

    /// Maps the launched units to themselves, until the kernel has tables of its own, and clears the blank ones.
    pub fn enter_kernel(self) -> ! {
        let settings = self.settings();
        for (offset, blank) in (0..settings.launched).step_by(UNIT as usize).zip(settings.blank).skip(1) {
            let address = self.base + offset;
            let entry = self.at::<u64>(Table::Identity.offset() + address / UNIT * 8);
            // SAFETY: the unit is launched, below 4 GiB and not in use. Its entry was not present, so no TLB has it.
            unsafe {
                entry.write_volatile(address | self.c_bit | HUGE_PAGE);
                asm!("mfence");
                if blank == 1 {
                    self.at::<u8>(offset).write_bytes(0, UNIT as usize);
                }
            }
        }
        let parameters = self.base + Table::BootParams.offset();
        // SAFETY: memory and the CPU are as Linux's 64-bit boot protocol wants them, and the loader is done.
        unsafe { asm!("jmp {}", in(reg) self.base + settings.entry, in("rsi") parameters, options(noreturn)) }
    }
}

fn write_ghcb_msr(value: u64) {
    // SAFETY: it only names the next request.
    unsafe { asm!("wrmsr", in("ecx") MSR_GHCB, in("eax") value as u32, in("edx") (value >> 32) as u32) };
}

fn terminate(reason: Termination) -> ! {
    // There the request would reach the host, and end all of L1.
    while IS_DEDICATED.load(Relaxed) {
        // SAFETY: it only waits.
        unsafe { asm!("hlt") };
    }
    loop {
        write_ghcb_msr(reason.to_msr());
        // SAFETY: with no call pending, nobody changes a register.
        unsafe { asm!("rep vmmcall") };
    }
}

#[panic_handler]
fn panic(_: &PanicInfo<'_>) -> ! {
    terminate(Termination::GENERAL)
}
