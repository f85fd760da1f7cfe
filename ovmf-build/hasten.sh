# shellcheck shell=bash
# Saves an SEV-SNP guest the exits and changes of page state that it does not need.

cp LazyRam.h OvmfPkg/PlatformPei
edit OvmfPkg/PlatformPei/MemDetect.c '/^GetPeiMemoryCap \(/,/^\}/s/^\}/&\n#include "LazyRam.h"/'
edit OvmfPkg/PlatformPei/MemDetect.c 's/^ *PlatformQemuInitializeRam \(PlatformInfoHob\);/& LeaveRamToLinux (PlatformInfoHob);/'

# Two buffers of 2 MiB are shared 4 KiB at a time in every boot, and few use them. Such a transfer now makes its own.
edit OvmfPkg/IoMmuDxe/IoMmuBuffer.c '/^ *\{ RESERVED_MEM_BITMAP_2M_MASK,/d'
# The one of 1 MiB, now the last, grows to a large page, which changes its state in one step.
edit OvmfPkg/IoMmuDxe/IoMmuBuffer.c 's/(RESERVED_MEM_BITMAP_1M_MASK, +14, 1,) SIZE_1MB/\1 SIZE_2MB/'
edit OvmfPkg/IoMmuDxe/IoMmuBuffer.c \
    's/AllocatePages \(TotalPages\)/AllocateAlignedPages (1024, SIZE_2MB) + SIZE_4MB - EFI_PAGES_TO_SIZE (TotalPages)/'
edit OvmfPkg/Library/BaseMemEncryptSevLib/X64/PeiDxeVirtualMemory.c '/^ *SevSnpPage(Shared|Private),/{n;s/FALSE/TRUE/}'
# Drivers keep the four small ones, and then each transfer shares a page and takes it back. Their bits make room for eight.
edit OvmfPkg/IoMmuDxe/IoMmuBuffer.c 's/\{ RESERVED_MEM_BITMAP_4K_MASK, +0, +4,/{ 0xFF << 19, 19, 8,/'

# The first stage ends its validated range within 2 MiB, all of which then goes 4 KiB at a time.
edit OvmfPkg/Include/Fdf/FvmainCompactScratchEnd.fdf.inc 's/(PcdOvmfSecValidatedEnd =) (.*[^\r])/\1 (\2 + 0x1FFFFF) \& 0xFFE00000/'

# fw_cfg's directory is searched often, with four transfers for each entry.
edit OvmfPkg/Library/QemuFwCfgLib/QemuFwCfgLib.c '/^ *FileSize += QemuFwCfgRead32/,/ReadBytes \(sizeof \(FName\)/c\
    UINT32 Entry[2 + sizeof (FName) / 4];\
    InternalQemuFwCfgReadBytes (sizeof (Entry), Entry);\
    FileSize = Entry[0], FileSelect = (UINT16)Entry[1], (VOID)FileReserved;\
    for (UINTN At = 0; At < sizeof (FName); At++) { FName[At] = ((CHAR8 *)(Entry + 2))[At]; }'

# Each tick of the timer is a dozen exits. The console is polled only every 20 ms anyway.
edit OvmfPkg/LocalApicTimerDxe/LocalApicTimerDxe.h 's/(DEFAULT_TIMER_TICK_DURATION +)100000/\1200000/'

# CPUID is an exception and an exit here. These run it at each access to the APIC, to rule out a Pentium and TDX, and thrice
# at each string of port accesses, to rule out SEV without encrypted registers.
edit UefiCpuPkg/Library/BaseXApicX2ApicLib/BaseXApicX2ApicLib.c '/^LocalApicBaseAddressMsrSupported \(/,/^\{/s/^\{/{ return TRUE;/'
edit MdePkg/Library/BaseLib/X64/TdProbe.c '/^TdIsEnabled \(/,/^\{/s/^\{/{ return FALSE;/'
edit MdePkg/Library/BaseIoLibIntrinsic/X64/IoFifoSev.nasm 's/^ASM_PFX\(SevNoRepIo\):/&\n  xor eax, eax\n  ret/'
