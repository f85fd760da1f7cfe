# shellcheck shell=bash
# Saves an SEV-SNP guest the exits and changes of page state that it does not need.

cp LazyRam.h OvmfPkg/PlatformPei
edit OvmfPkg/PlatformPei/MemDetect.c '/^GetPeiMemoryCap \(/,/^\}/s/^\}/&\n#include "LazyRam.h"/'
edit OvmfPkg/PlatformPei/MemDetect.c 's/^ *PlatformQemuInitializeRam \(PlatformInfoHob\);/& LeaveRamToLinux (PlatformInfoHob);/'

# Two buffers of 2 MiB are shared 4 KiB at a time in every boot, and few use them. Such a transfer now makes its own.
edit OvmfPkg/IoMmuDxe/IoMmuBuffer.c '/^ *\{ RESERVED_MEM_BITMAP_2M_MASK,/d'

# CPUID is an exception and an exit here. These run it at each access to the APIC, to rule out a Pentium, and thrice at each
# string of port accesses, to rule out SEV without encrypted registers.
edit UefiCpuPkg/Library/BaseXApicX2ApicLib/BaseXApicX2ApicLib.c '/^LocalApicBaseAddressMsrSupported \(/,/^\{/s/^\{/{ return TRUE;/'
edit MdePkg/Library/BaseIoLibIntrinsic/X64/IoFifoSev.nasm 's/^ASM_PFX\(SevNoRepIo\):/&\n  xor eax, eax\n  ret/'
