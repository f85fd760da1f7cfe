ENTRY(start64)

PHDRS {
    rom PT_LOAD;
    image PT_LOAD;
}

SECTIONS {
    .rom ROM_BASE : { KEEP(*(.rom)) } :rom
    .text IMAGE_BASE : { *(.text .text.*) } :image
    /* QEMU makes every write slow on a page that also holds code. */
    .rodata : ALIGN(4096) { *(.rodata .rodata.*) *(.got .got.*) }
    .data : ALIGN(4096) { *(.data .data.*) }
    .bss : { *(.bss .bss.*) }
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}
