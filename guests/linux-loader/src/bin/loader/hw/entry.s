# From 32-bit protected mode without paging, anywhere below 4 GiB, to Rust at its linked address.
#
# Only EIP and ESP say where the image lies. EBP holds the upper half of the C-bit's mask.

.set TABLE, 0x23        # present, writable, accessed

# Writes the entry at `slot` for the table or the 2 MiB page at `target`. Both are offsets in the image.
.macro entry slot, target, flags=TABLE
    leal \target + \flags(%ebx), %eax
    movl %eax, \slot(%ebx)
    movl %ebp, \slot + 4(%ebx)
.endm

.set ROOT, {paging}
.set MIDDLE, ROOT + 4096
.set IDENTITY, {identity}
.set LINKED, {linked}
.set HUGE_PAGE, {huge_page}

.pushsection .text.entry, "ax"
.code32
.globl _start
_start:
    movl %esp, %ebx
    andl $-0x200000, %ebx

    entry ROOT, MIDDLE
    entry ROOT+511*8, MIDDLE
    entry MIDDLE, IDENTITY
    entry MIDDLE+8, IDENTITY+0x1000
    entry MIDDLE+16, IDENTITY+0x2000
    entry MIDDLE+24, IDENTITY+0x3000
    entry MIDDLE+510*8, LINKED
    entry LINKED, 0, HUGE_PAGE
    movl %ebx, %ecx
    shrl $21, %ecx
    movl %eax, IDENTITY(%ebx, %ecx, 8)
    movl %ebp, IDENTITY + 4(%ebx, %ecx, 8)

    call 1f
1:  popl %esi
    leal 3f - 1b(%esi), %eax
    pushl %eax
    pushw $3 * 8 - 1
    lgdtl (%esp)
    addl $6, %esp

    # The VMSA has PAE and long mode enabled already.
    leal ROOT(%ebx), %eax
    movl %eax, %cr3
    movl %cr0, %eax
    orl $0x80000000, %eax
    movl %eax, %cr0
    leal 2f - 1b(%esi), %eax
    pushl $8
    pushl %eax
    lretl

.code64
2:  movl %esp, %esp
    movl %ebx, %edi
    movl %ebp, %esi
    shlq $32, %rsi
    movabsq ${start}, %rax
    callq *%rax

# Flat 64-bit code, and flat data.
.balign 8
3:  .quad 0, 0x00af9b000000ffff, 0x00cf93000000ffff
.popsection
