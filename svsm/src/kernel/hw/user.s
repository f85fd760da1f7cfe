# Into user mode and back. Any exception there comes to leave_program, on the stack that the TSS names.

# enter_program(entry, argument, stack, root, slot) returns the exception's vector and its RIP.
.globl enter_program
enter_program:
    pushq %rbp
    pushq %rbx
    pushq %r12
    pushq %r13
    pushq %r14
    pushq %r15
    movq %cr3, %rax
    pushq %rax
    movq %rsp, (%r8)
    movq %rcx, %cr3
    pushq ${user_data}
    pushq %rdx
    pushq $2                    # RFLAGS: no interrupts and no ports
    pushq ${user_code}
    pushq %rdi
    movq %rsi, %rdi
    # They may hold a key.
    .irp register, eax, ebx, ecx, edx, esi, ebp, r8d, r9d, r10d, r11d, r12d, r13d, r14d, r15d
    xorl %\register, %\register
    .endr
    iretq

# The stack holds the vector, an error code, the CPU's five words, and the slot.
.globl leave_program
leave_program:
    movq (%rsp), %rax
    movq 16(%rsp), %rdx
    movq 56(%rsp), %rsp
    popq %rcx
    movq %rcx, %cr3
    pushq $2                    # The program may have set DF or AC.
    popfq
    popq %r15
    popq %r14
    popq %r13
    popq %r12
    popq %rbx
    popq %rbp
    retq
