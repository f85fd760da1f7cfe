# shellcheck shell=bash
# The platform that boots only what the launch image names.

# Its GRUB unlocks disks with a launch secret, which SEV-SNP does not have.
sed -i -e '/^ *PREBUILD /d' -e '/Grub\.inf/d' OvmfPkg/AmdSev/AmdSevX64.{dsc,fdf}
# The loader checks only the blobs named kernel, initrd and cmdline, yet boots one named shim first.
# Without this exemption, the verifier stops at any other name.
loader=OvmfPkg/QemuKernelLoaderFsDxe/QemuKernelLoaderFsDxe.c
edit $loader '/^  if \(\(StrCmp \(FileName, L"kernel"\) != 0\) &&/,/^  \}/d'
# A refusal would hang without a word. This asks the host for Termination::OVMF_KERNEL_HASHES first.
# An interrupt's handler would take the request in the MSR for its GHCB's address.
sed -i 's/CpuDeadLoop ();/DisableInterrupts (); AsmWriteMsr64 (0xC0010130, 0x807100); AsmVmgExit (); &/' \
    OvmfPkg/AmdSev/BlobVerifierLibSevHashes/BlobVerifierSevHashes.c
build -a X64 -t GCC5 -b RELEASE -p OvmfPkg/AmdSev/AmdSevX64.dsc -n "${jobs:?}" -D TPM2_ENABLE=FALSE
cp Build/AmdSev/RELEASE_GCC5/FV/OVMF.fd "${output:?}"
