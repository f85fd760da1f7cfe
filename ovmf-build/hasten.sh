# shellcheck shell=bash
# Saves an SEV-SNP guest changes of page state that it does not need. A plain VM runs none of this.

cp LazyRam.h OvmfPkg/PlatformPei
edit OvmfPkg/PlatformPei/MemDetect.c '/^GetPeiMemoryCap \(/,/^\}/s/^\}/&\n#include "LazyRam.h"/'
edit OvmfPkg/PlatformPei/MemDetect.c 's/^ *PlatformQemuInitializeRam \(PlatformInfoHob\);/& LeaveRamToLinux (PlatformInfoHob);/'

# Two buffers of 2 MiB are shared 4 KiB at a time in every boot, and few use them. Such a transfer now makes its own.
edit OvmfPkg/IoMmuDxe/IoMmuBuffer.c '/^ *\{ RESERVED_MEM_BITMAP_2M_MASK,/d'
