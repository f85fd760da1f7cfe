// Calls to the SVSM that work under an operating system's page tables, on any vCPU.

#pragma once

#include <Uefi.h>

// Notes where the driver lies. Its entry point calls this, while addresses are still physical.
EFI_STATUS RuntimeCallInit (EFI_HANDLE Image);

// The physical address of one of the driver's static variables.
UINT64 PhysicalAddress (CONST VOID *Variable);

// Like SvsmCall. Interrupts must be off, and only one vCPU may be in here.
BOOLEAN RuntimeCall (UINT64 Call, UINT64 Rcx, UINT64 Rdx);
