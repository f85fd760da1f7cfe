# A firmware with OVMF's metadata, a place for kernel hashes, and one job: to get a report.
# It has no cipher, so it writes VMPCK0 to the serial port, reads a sealed request there, and writes the response.
        .intel_syntax noprefix
        .set BASE, 0xffffd000
        .set PRIVATE, 1 << 51
        .set STACK, 0x800000
        .set SECRETS, 0x802000
        .set CPUID, 0x803000
        .set HASHES, 0x804000
        .set GHCB, 0x400000
        .set REQUEST, 0x401000
        .set RESPONSE, 0x402000
        .set SHARED, 1 << 30            # Low memory again, without the C-bit.
        .set MSR_GHCB, 0xc0010130
        .set REQUEST_SIZE, 0xc0
        .set RESPONSE_SIZE, 0x520

        .macro guid first, second, third, rest:vararg
        .long \first
        .word \second, \third
        .byte \rest
        .endm

start:  .quad BASE + 0x1000 + PRIVATE + 0x23
        .org 0x1000
        .quad PRIVATE + 0xe3, 0xe3, 0, PRIVATE + 0xc00000e3
        .org 0x2000
gdt:    .quad 0, 0x00af9b000000ffff
gdtr:   .word 15
        .long BASE + (gdt - start)

        .code16
real:   data32 lgdt cs:[(BASE & 0xffff) + (gdtr - start)]
        mov eax, cr4
        or al, 0x20                     # PAE
        mov cr4, eax
        mov eax, BASE
        mov cr3, eax
        mov ecx, 0xc0000080
        rdmsr
        or ah, 1                        # EFER.LME
        wrmsr
        mov eax, 0x80000011
        mov cr0, eax
        .byte 0x66, 0xea                # A far jump with a 32-bit offset
        .long BASE + (main - start)
        .word 8

        .code64
main:   mov esp, STACK + 0x1000
        mov ebx, SHARED + GHCB
        mov eax, GHCB + 0x12            # Register the GHCB.
        call set_msr
        vmgexit
        mov eax, GHCB
        call set_msr
        mov esi, SECRETS + 0x20
        mov ecx, 32
        call send
        mov edi, SHARED + REQUEST
1:      mov ecx, 0x3fd0211              # in al, the line status
        call port
        test al, 1
        jz 1b
        mov ecx, 0x3f80211              # in al, the data
        call port
        stosb
        cmp edi, SHARED + REQUEST + REQUEST_SIZE
        jne 1b
        mov eax, 0x80000011             # A guest request
        mov ecx, REQUEST
        mov edx, RESPONSE
        call ask
        mov esi, SHARED + RESPONSE
        mov ecx, RESPONSE_SIZE
        call send
        mov eax, 0x100                  # Terminate.
        call set_msr
        vmgexit

set_msr:
        mov ecx, MSR_GHCB
        xor edx, edx
        wrmsr
        ret

# Writes ECX bytes from RSI to the serial port.
send:   mov edx, ecx
        lea edi, [rbx + 0x800]
        rep movsb
        mov ecx, 0x3f8021c              # rep outsb
        jmp 1f
port:   xor edx, edx
1:      mov eax, 0x7b
# Makes the request with the code RAX and the arguments RCX and RDX, and returns the host's RAX.
ask:    mov [rbx + 0x390], rax
        mov [rbx + 0x398], rcx
        mov [rbx + 0x3a0], rdx
        mov qword ptr [rbx + 0x3a8], GHCB + 0x800
        mov byte ptr [rbx + 0x3fe], 0x3c
        mov byte ptr [rbx + 0xffa], 2
        vmgexit
        mov rax, [rbx + 0x1f8]
        ret

# The CPUID page is not the last section, so that EC2's order differs from QEMU's.
metadata:
        .ascii "ASEV"
        .long 16 + 12 * 5, 1, 5
        .long STACK, 0x2000, 1
        .long SECRETS, 0x1000, 2
        .long CPUID, 0x1000, 3
        .long HASHES, 0x1000, 0x10
        .long HASHES + 0x1000, 0x1000, 4

        .org 0x3000 - 32 - 88
table:  .long end - metadata
        .word 22
        guid 0xdc886566, 0x984a, 0x4798, 0xa7, 0x5e, 0x55, 0x85, 0xa7, 0xbf, 0x67, 0xcc
        .long HASHES + 0xc00, 0x400
        .word 26
        guid 0x7255371f, 0x3a3b, 0x4b04, 0x92, 0x7b, 0x1d, 0xa6, 0xef, 0xa8, 0xd4, 0x54
        .long 0x80b004                  # Where further vCPUs would start
        .word 22
        guid 0x00f771de, 0x1a7e, 0x4fcb, 0x89, 0x0e, 0x68, 0xc7, 0x7e, 0x2f, 0xb4, 0x4e
        .word 88
        guid 0x96b582de, 0x1fb2, 0x45f7, 0xba, 0xea, 0xa3, 0x66, 0xc5, 0x5a, 0x08, 0x2d

        .org 0x3000 - 16
        .code16
        jmp real
        .org 0x3000
end:
