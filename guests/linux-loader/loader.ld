/* The entry code maps the image's first 2 MiB at LINK_ORIGIN, wherever they lie. The loader starts at Table::Loader. */
ENTRY(_start)

SECTIONS
{
    . = 0xffffffff80000000 + 40 * 4K;
    .text : { *(.text .text.*) }
    .rodata : { *(.rodata .rodata.*) }
    .data : { *(.got .got.*) *(.data .data.*) }
    .bss : { *(.bss .bss.*) }
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .comment .note .note.*) }
}
