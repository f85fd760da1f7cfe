// Calls to the SVSM, and the way to end the VM. snp-abi defines the same numbers.

#pragma once

#include <Uefi.h>

#define SVSM_TPM_COMMAND   0x200000001ULL
#define SVSM_UEFI_REQUEST  0x400000001ULL

// Reasons of set 7.
#define END_SECURE_BOOT      0x83
#define END_NO_ANSWER        0x84
#define END_NOTHING_TO_BOOT  0x85

// Makes a call through this vCPU's calling area, and says whether it succeeded.
BOOLEAN SvsmCall (VOID *CallingArea, UINT64 Call, UINT64 Rcx, UINT64 Rdx);

// Asks the host to end the VM, and goes no further if the host does not.
VOID NORETURN EndVm (UINT8 Reason);
