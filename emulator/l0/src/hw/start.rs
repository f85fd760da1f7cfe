//! From the reset vector to Rust.

use super::launcher::STATUS;
use super::topology;
use core::arch::{asm, global_asm};
use core::sync::atomic::AtomicU32;
use emulator::abi::{MAX_CPUS, PML4_OFFSET, ROM_BASE, ROM_PAGE_TABLE, ROM_SIZE};
use spin::Once;

const STACK_SIZE: usize = 0x2_0000;
const CODE_SELECTOR: u64 = 8;

static ARRIVED: AtomicU32 = AtomicU32::new(0);

// The first CPU comes from the reset vector. The others come from a SIPI, to the ROM's alias at 0xf0000.
// Nested paging takes its mode from L0's own, and a C-bit at 51 needs LA57.
global_asm!(
    r#"
    .pushsection .rom, "ax"
    .code16
rom_start:
    cli
    lgdtl %cs:(rom_gdtr - rom_start)
    movl $0x1220, %eax              // LA57, OSFXSR, PAE
    movl %eax, %cr4
    movl ${rom_base} + {page_table}, %eax
    movl %eax, %cr3
    movl $0xc0000080, %ecx
    movl $0x1900, %eax              // SVME, NXE, LME
    xorl %edx, %edx
    wrmsr
    movl $0x80010033, %eax          // PG, WP, NE, ET, MP, PE. Unless WP is as in the guest, exits cost more.
    movl %eax, %cr0
    ljmpl ${code}, ${rom_base} + (rom_long - rom_start)
    .code64
rom_long:
    movabsq $start64, %rax
    jmp *%rax
    .balign 8
rom_gdt:
    .quad 0, 0x00af9b000000ffff
rom_gdtr:
    .word 15
    .long {rom_base} + (rom_gdt - rom_start)
    .org {rom_size} - 16
    .byte 0xe9, 13, 0               // A near jump that wraps around to rom_start.
    .org {rom_size}
    .popsection

    .global start64
start64:
    clgi
    xorl %eax, %eax
    movl %eax, %ss
    movq %cr3, %rax                 // Walks through the ROM are slow, and the DIMM has the same table.
    movq (%rax), %rax
    andq $-4096, %rax
    subq ${pml4}, %rax
    movq %rax, %cr3
    movl $1, %ebx                   // Each CPU takes the next stack.
    lock xaddl %ebx, {arrived}(%rip)
    movl %ebx, %edi
    incl %ebx
    imulq ${stack_size}, %rbx
    leaq stacks(%rbx), %rsp
    call {enter}

    .pushsection .bss
    .balign 4096
stacks:
    .skip {stack_size} * {cpus}
    .popsection

    .global unexpected_exception
unexpected_exception:
    movq (%rsp), %rdi
    movq 8(%rsp), %rsi
    andq $-16, %rsp
    call {exception}
    "#,
    rom_base = const ROM_BASE,
    rom_size = const ROM_SIZE,
    page_table = const ROM_PAGE_TABLE,
    pml4 = const PML4_OFFSET,
    code = const CODE_SELECTOR,
    stack_size = const STACK_SIZE,
    cpus = const MAX_CPUS + 1,
    arrived = sym ARRIVED,
    enter = sym enter,
    exception = sym exception,
    options(att_syntax),
);

unsafe extern "C" {
    fn unexpected_exception();
    fn nmi_handler();
    fn interrupt_handler();
    fn protection_fault_handler();
}

extern "C" fn enter(arrival: usize) -> ! {
    load_idt();
    // The others spin while they wait, so they are started only after the launch.
    let guest = crate::launched();
    let Some(index) = topology::join(arrival) else {
        super::physical::fault_in();
        loop {
            x86_64::instructions::hlt();
        }
    };
    // SAFETY: the launcher maps the status, each CPU comes here once with its own index, and the
    // launcher only reads.
    crate::main(guest, index, unsafe { &mut (*STATUS).cpus[index] })
}

extern "C" fn exception(first: u64, second: u64) -> ! {
    panic!("exception in L0, with {first:#x} and {second:#x} on the stack")
}

fn load_idt() {
    static IDT: Once<[[u64; 2]; 256]> = Once::new();
    let idt = IDT.call_once(|| {
        core::array::from_fn(|vector| {
            let handler: unsafe extern "C" fn() = match vector {
                2 => nmi_handler,
                13 => protection_fault_handler,
                32.. => interrupt_handler,
                _ => unexpected_exception,
            };
            let address = handler as usize as u64;
            [address & 0xffff | CODE_SELECTOR << 16 | 0x8e << 40 | address >> 16 << 48, address >> 32]
        })
    });
    let pointer = u128::from(idt.as_ptr() as u64) << 16 | (size_of_val(idt) - 1) as u128;
    // SAFETY: the table is static, and every gate leads to a handler for its vector.
    unsafe { asm!("lidt [{}]", in(reg) &pointer, options(readonly, nostack, preserves_flags)) };
}
