// What build.sh makes OVMF's boot manager call.

#pragma once

#include <Base.h>

// Comes before any code from outside the firmware.
VOID LockTpm (VOID);

// Boots what QEMU was given with -kernel. Returns only if there is none, so that the disks are tried.
VOID BootGivenKernel (VOID);

// Ends the VM when nothing is left to try.
VOID NORETURN GiveUp (VOID);
