; What RuntimeCall.c cannot say in C. Arguments come in RCX and RDX.

DEFAULT REL

SECTION .data

NmiCame: db 0

SECTION .text

global ASM_PFX(CallOnStack)
ASM_PFX(CallOnStack):
    push    rbp
    mov     rbp, rsp
    lea     rsp, [rdx - 32]     ; The callee may keep its arguments here.
    call    rcx
    leave
    ret

global ASM_PFX(ForgetPage)
ASM_PFX(ForgetPage):
    invlpg  [rcx]
    ret

global ASM_PFX(NoteNmi)
ASM_PFX(NoteNmi):
    mov     byte [NmiCame], 1
    iretq

; The kernel's handler also tells the host that it may send the next NMI.
global ASM_PFX(RaiseNotedNmi)
ASM_PFX(RaiseNotedNmi):
    cmp     byte [NmiCame], 0
    je      .none
    mov     byte [NmiCame], 0
    int     2
.none:
    ret
