# shellcheck shell=bash
# Closes the ways that we know for a host to write to OVMF's private memory, before any kernel is measured or checked.

# The sizes of the kernel's two parts can wrap, and the list of files may not fit into memory.
loader=OvmfPkg/QemuKernelLoaderFsDxe/QemuKernelLoaderFsDxe.c
edit $loader 's/^ *Size \+= (BlobItems->FwCfgItem\[Idx\]\.Size);/if (__builtin_add_overflow (Size, \1, \&Size)) { return EFI_BAD_BUFFER_SIZE; }/'
edit $loader 's/^ *DirEntry = AllocatePool .*;/& if (DirEntry == NULL) { return EFI_OUT_OF_RESOURCES; }/'

# The #VC handler looks for the calling area's MSR in the wrong register, and so would let the host answer.
edit OvmfPkg/Library/CcExitLib/CcExitVcHandler.c 's/Regs->Rax == MSR_SVSM_CAA/(UINT32)Regs->Rcx == MSR_SVSM_CAA/'

# See OwnGhcb.h. It and the assembly below have the work area's address.
for layout in OvmfPkg/OvmfPkgX64.fdf OvmfPkg/AmdSev/AmdSevX64.fdf; do
    grep -A1 '^0x00B000|0x001000' $layout | grep -q PcdOvmfWorkAreaBase || fail "$layout has moved the work area"
done
cp OwnGhcb.h MdePkg/Include
edit OvmfPkg/Sec/AmdSev.c 's/Msr.GhcbPhysicalAddress = (FixedPcdGet32 \(PcdOvmfSecGhcbBase\));/& NoteOwnGhcbs (\1, GHCB_STRIDE);/'
edit OvmfPkg/PlatformPei/AmdSev.c 's/AsmWriteMsr64 \(MSR_SEV_ES_GHCB, GhcbBasePa\);/& NoteOwnGhcbs (GhcbBasePa, EFI_PAGES_TO_SIZE (GhcbPageCount));/'
readers=(
    OvmfPkg/Library/BaseMemEncryptSevLib/X64/SnpPageStateChangeInternal.c
    OvmfPkg/Library/CcExitLib/{Sec,PeiDxe}CcExitVcHandler.c
    OvmfPkg/PlatformPei/AmdSev.c
    UefiCpuPkg/Library/MpInitLib/{AmdSev,DxeMpLib,X64/AmdSev}.c
)
for reader in "${readers[@]}"; do
    # Only where the value becomes a pointer. Other reads fetch the host's answer to a request.
    edit "$reader" '1,$ { H; $!d; x; s/^\n//; s/AsmReadMsr64 \(MSR_SEV_ES_GHCB\)(;\s*(ASSERT[^;]*;\s*)*Ghcb +=)/ReadOwnGhcb ()\1/g }'
done
for user in "${readers[@]}" OvmfPkg/Sec/AmdSev.c; do edit "$user" '1i #include <OwnGhcb.h>'; done
edit UefiCpuPkg/Library/MpInitLib/X64/AmdSev.nasm '/^ *mov +rdi, rdx/i\
    mov edi, 0x80B800\
    mov rax, rdx\
    sub rax, [rdi]\
    cmp rax, [rdi + 8]\
    jae $\
    test eax, 0x1FFF\
    jnz $'
