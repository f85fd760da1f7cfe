# One 16-byte entry for each exception. Each makes the stack hold its vector, an error code and the frame.

.globl trap_entries
.balign 16
trap_entries:
.set .Lvector, 0
.rept 32
    .balign 16
    .if (({with_error_code} >> .Lvector) & 1) == 0
    pushq $0
    .endif
    pushq $.Lvector
    jmp .Ltrap
    .set .Lvector, .Lvector + 1
.endr

.Ltrap:
    # It comes on another stack than leave_program expects, and what it saves is undefined.
    cmpq ${double_fault}, (%rsp)
    je 2f
    testb $3, 24(%rsp)
    jnz leave_program
    cmpq ${page_fault}, (%rsp)
    je 1f
    cmpq ${vmm_communication}, (%rsp)
    jne 2f
    cmpq ${not_validated}, 8(%rsp)
    jne 2f
1:  cmpq $guest_touch_start, 16(%rsp)
    jb 2f
    cmpq $guest_touch_end, 16(%rsp)
    jae 2f
    movq $guest_touch_failed, 16(%rsp)
    addq $16, %rsp
    iretq

2:  movq (%rsp), %rdi
    movq 8(%rsp), %rsi
    movq 16(%rsp), %rdx
    andq $-16, %rsp
    callq {fatal}
