//! Descriptor tables and exceptions.
//!
//! Two things return: a fault in a touch of guest memory, and #HV, which is all that the host can inject.
//! An exception in user mode, but for #DF, ends that program's run.
//! Every other one ends the VM. Interrupts stay off for good.

use super::memory::Stack;
use alloc::boxed::Box;
use core::arch::global_asm;
use core::marker::PhantomData;
use snp_abi::ghcb::VC_PAGE_NOT_VALIDATED;
use snp_abi::termination::Termination;
use snp_abi::vmsa::Segment;
use spin::Once;
use x86_64::VirtAddr;
use x86_64::instructions::tables::{lgdt, lidt, load_tss};
use x86_64::registers::control::Cr2;
use x86_64::structures::DescriptorTablePointer;
use x86_64::structures::gdt::{Descriptor, DescriptorFlags, GlobalDescriptorTable};
use x86_64::structures::idt::{Entry, ExceptionVector, HandlerFunc};
use x86_64::structures::tss::TaskStateSegment;

const EXCEPTIONS: usize = 32;
const ENTRY_SIZE: u64 = 16;

/// #DF, #TS, #NP, #SS, #GP, #PF, #AC, #CP, #VC and #SX.
const WITH_ERROR_CODE: u32 = 1 << 8 | 0x1f << 10 | 1 << 17 | 1 << 21 | 3 << 29;

/// Serves a CPU until it has a table with a TSS. The selectors are the same there and in the stub.
static FIRST_GDT: [u64; 3] = [0, DescriptorFlags::KERNEL_CODE64.bits(), DescriptorFlags::KERNEL_DATA.bits()];

/// The selectors of user mode, after the two entries of the TSS.
pub(super) const USER_DATA: u16 = 5 << 3 | 3;
pub(super) const USER_CODE: u16 = 6 << 3 | 3;

/// Where exceptions in user mode arrive on the CPU that holds this value. It cannot be sent to another.
#[derive(Clone, Copy)]
pub struct UserStack(u64, PhantomData<*const ()>);

impl UserStack {
    /// A word that the kernel may use, just above what an exception pushes.
    pub(super) fn slot(self) -> u64 {
        self.0
    }
}

type Idt = [Entry<HandlerFunc>; EXCEPTIONS];
static IDT: Once<Idt> = Once::new();

global_asm!(
    include_str!("traps.s"),
    with_error_code = const WITH_ERROR_CODE,
    double_fault = const ExceptionVector::Double as u8,
    page_fault = const ExceptionVector::Page as u8,
    vmm_communication = const ExceptionVector::VmmCommunication as u8,
    not_validated = const VC_PAGE_NOT_VALIDATED,
    fatal = sym fatal,
    options(att_syntax),
);

unsafe extern "C" {
    static trap_entries: u8;
    static trap_hv: u8;
}

extern "C" fn fatal(vector: u64, error: u64, rip: u64) -> ! {
    let cr2 = Cr2::read_raw();
    let detail = format_args!("exception {vector}, error {error:#x}, at {rip:#x}, CR2 {cr2:#x}");
    crate::terminate(Termination::SVSM_PANIC, detail)
}

fn idt() -> Idt {
    core::array::from_fn(|vector| {
        let handler = match vector == ExceptionVector::HypervisorInjection as usize {
            true => &raw const trap_hv as u64,
            false => &raw const trap_entries as u64 + vector as u64 * ENTRY_SIZE,
        };
        let mut entry = Entry::missing();
        // SAFETY: the handler is this vector's, and `init_cpu` gives every CPU the stack for #DF.
        unsafe {
            let options = entry.set_handler_addr(VirtAddr::new(handler));
            if vector == ExceptionVector::Double as usize {
                options.set_stack_index(0);
            }
        }
        entry
    })
}

fn pointer<T>(table: &'static T) -> DescriptorTablePointer {
    DescriptorTablePointer { limit: size_of::<T>() as u16 - 1, base: VirtAddr::from_ptr(table) }
}

/// Moves the boot CPU off the stub's GDT and gives it the IDT.
pub fn init() {
    // SAFETY: both tables are static, and the GDT describes the selectors in use.
    unsafe {
        lgdt(&pointer(&FIRST_GDT));
        lidt(&pointer(IDT.call_once(idt)));
    }
}

/// GDTR and IDTR for another CPU's VMSA.
pub(super) fn first_tables() -> (Segment, Segment) {
    let register = |DescriptorTablePointer { limit, base }| Segment::table(base.as_u64(), limit);
    (register(pointer(&FIRST_GDT)), register(pointer(IDT.call_once(idt))))
}

/// Gives this CPU a second stack, on which it can report running into a guard page. User mode's exceptions use it too.
pub fn init_cpu(double_fault_stack: Stack) -> UserStack {
    let user_stack = UserStack(double_fault_stack.top() - 16, PhantomData);
    let tss = Box::leak(Box::new(TaskStateSegment::new()));
    tss.privilege_stack_table[0] = VirtAddr::new(user_stack.0);
    tss.interrupt_stack_table[0] = VirtAddr::new(double_fault_stack.top());
    let gdt: &mut GlobalDescriptorTable = Box::leak(Box::default());
    gdt.append(Descriptor::kernel_code_segment());
    gdt.append(Descriptor::kernel_data_segment());
    let selector = gdt.append(Descriptor::tss_segment(tss));
    gdt.append(Descriptor::user_data_segment());
    gdt.append(Descriptor::user_code_segment());
    gdt.load();
    // SAFETY: the selector names the TSS in the table just loaded, and both live for good.
    unsafe { load_tss(selector) }
    user_stack
}
