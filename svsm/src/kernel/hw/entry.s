# The first instructions of the VM: from 32-bit protected mode below 4 GiB to the kernel.

.globl STUB_CODE, STUB_END, KERNEL_START
.set STUB_CODE, {stub_code}
.set STUB_END, {stub_end}
.set KERNEL_START, {kernel_start}

.set TABLE, 0x23        # present, writable, accessed
.set GIB_PAGE, 0xe3     # the same, dirty and 1 GiB large

.pushsection .stub, "awx"
.code32
.globl stub_entry
stub_entry:
    # The AMD-SP has checked the CPUID page. The CPUID instruction would ask the host.
    movl {cpuid_page}, %ecx
    cmpl ${max_functions}, %ecx
    ja 3f
    movl ${cpuid_functions}, %esi
1:  jecxz 3f
    cmpl ${leaf_encryption}, (%esi)
    je 2f
    addl ${function_size}, %esi
    decl %ecx
    jmp 1b
2:  movl {function_ebx}(%esi), %edi
    andl $0x3f, %edi
    # The C-bit must be an address bit, above those of the SVSM's memory.
    cmpl $40, %edi
    jb 3f
    cmpl $51, %edi
    jbe 4f
3:  movl ${msr_ghcb}, %ecx
    movl ${no_snp}, %eax
    xorl %edx, %edx
    wrmsr
    rep vmmcall
    hlt
    jmp 3b

4:  leal -32(%edi), %ecx
    movl $1, %eax
    shll %cl, %eax
    orl %eax, stub_root + 4
    orl %eax, stub_root + 511 * 8 + 4
    orl %eax, stub_low + 3 * 8 + 4
    orl %eax, stub_high + 510 * 8 + 4

    lgdtl stub_gdt_pointer
    movl %cr4, %eax
    orl $0x20, %eax             # PAE
    movl %eax, %cr4
    movl $stub_root, %eax
    movl %eax, %cr3
    movl $0xc0000080, %ecx
    rdmsr
    orl $0x900, %eax            # EFER.LME and NXE
    wrmsr
    movl %cr0, %eax
    orl $0x80010000, %eax       # PG and WP
    movl %eax, %cr0
    ljmpl $8, $5f

.code64
5:  movabsq $boot_stack_top, %rsp
    movabsq ${start}, %rax
    callq *%rax

.balign 8
stub_gdt:
    .quad 0, 0x00af9b000000ffff
stub_gdt_pointer:
    .word 15
    .long stub_gdt

# Two 1 GiB pages: the stub at its own address, and the SVSM's memory at the kernel's.
.balign 4096
stub_root:
    .quad stub_low + TABLE
    .fill 510, 8, 0
    .quad stub_high + TABLE
stub_low:
    .quad 0, 0, 0, 0xc0000000 + GIB_PAGE
    .fill 508, 8, 0
stub_high:
    .fill 510, 8, 0
    .quad {svsm_base} + GIB_PAGE, 0
.popsection

.pushsection .stack, "aw", @nobits
.balign 4096
    .skip {boot_stack_size}
boot_stack_top:
.popsection
