# Every instruction that touches guest memory. The host can take a page away at any moment, so a fault
# between the two labels returns from the routine with all ones. None of them may use the stack.

.globl guest_touch_start, guest_touch_end, guest_touch_failed
.globl guest_copy, guest_evict, guest_zero, guest_pvalidate, guest_rmpadjust, guest_set_bit, guest_clear_bit

guest_touch_start:

# (to, from, length)
guest_copy:
    jmp 2f
1:  mov rax, [rsi]
    mov [rdi], rax
    add rsi, 8
    add rdi, 8
    sub rdx, 8
2:  cmp rdx, 8
    jae 1b
    mov rcx, rdx
    rep movsb
    xor eax, eax
    ret

# (start, length). Reading the first and last byte of a newly private page evicts the cache lines that
# the host may have left in it.
guest_evict:
    add rsi, rdi
1:  mov al, [rdi]
    mov al, [rdi + 4095]
    add rdi, 4096
    cmp rdi, rsi
    jb 1b
    xor eax, eax
    ret

# (start, length)
guest_zero:
    mov rcx, rsi
    shr rcx, 3
    xor eax, eax
    rep stosq
    ret

# (page, size, validate). Returns the status, with the carry flag in bit 32.
guest_pvalidate:
    mov rax, rdi
    mov ecx, esi
    pvalidate
    setc cl
    movzx ecx, cl
    shl rcx, 32
    mov eax, eax
    or rax, rcx
    ret

# (page, size, adjustment). Returns the status.
guest_rmpadjust:
    mov rax, rdi
    mov ecx, esi
    rmpadjust
    mov eax, eax
    ret

# (word, mask)
guest_set_bit:
    lock or [rdi], rsi
    xor eax, eax
    ret

# (word, mask)
guest_clear_bit:
    not rsi
    lock and [rdi], rsi
    xor eax, eax
    ret

guest_touch_end:

guest_touch_failed:
    mov rax, -1
    ret
