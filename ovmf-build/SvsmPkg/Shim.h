// Living with shim, the first boot loader of Linux distributions.

#pragma once

#include <Uefi.h>

// Where there is a TPM, shim's fallback resets the machine once it has made a boot option. A reset ends this VM.
VOID KeepShimFromResetting (VOID);

// shim takes whoever types for the machine's owner: it lets them enrol keys, and waits for them after a refusal.
VOID TakeKeyboardFromShim (VOID);

// Ends the VM because the kernel did not boot.
typedef VOID ON_FAILURE (EFI_STATUS Status);

// If this image, not yet started, is the shim that QEMU was given, has it verify the kernel as it would for GRUB.
VOID BeShimsSecondStage (EFI_HANDLE Image, ON_FAILURE *OnFailure);
