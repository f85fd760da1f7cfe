/* STUB_CODE, STUB_END and KERNEL_START come from snp_abi::image, through hw/entry.rs. */
ENTRY(stub_entry)

PHDRS {
    stub PT_LOAD FLAGS(7);
    text PT_LOAD FLAGS(5);
    rodata PT_LOAD FLAGS(4);
    data PT_LOAD FLAGS(6);
    stack PT_LOAD FLAGS(6);
}

SECTIONS {
    . = STUB_CODE;
    .stub : { KEEP(*(.stub)) } :stub
    ASSERT(. == STUB_END, "the kernel gives up exactly the pages of snp_abi::image::STUB")

    . = KERNEL_START;
    .text : { *(.text .text.*) } :text

    . = ALIGN(4K);
    rodata_start = .;
    .rodata : { *(.rodata .rodata.* .data.rel.ro .data.rel.ro.*) } :rodata
    .got : { *(.got .got.*) } :rodata

    . = ALIGN(4K);
    data_start = .;
    .data : { *(.data .data.*) } :data
    .bss : { *(.bss .bss.*) } :data

    . = ALIGN(4K);
    boot_stack_guard = .;
    . += 4K;
    .stack (NOLOAD) : { KEEP(*(.stack)) } :stack
    kernel_end = .;

    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .comment) }
}
