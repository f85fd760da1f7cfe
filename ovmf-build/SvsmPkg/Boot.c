// The boot manager's steps that differ because the host, which has the devices and the console, is not trusted.

#include "Boot.h"
#include "Shim.h"
#include "Svsm.h"

#include <PiDxe.h>
#include <Guid/GlobalVariable.h>
#include <Guid/ImageAuthentication.h>
#include <Library/BaseLib.h>
#include <Library/QemuLoadImageLib.h>
#include <Library/Tpm2CommandLib.h>
#include <Library/UefiBootServicesTableLib.h>
#include <Library/UefiLib.h>
#include <Library/UefiRuntimeServicesTableLib.h>
#include <Protocol/AcpiSystemDescriptionTable.h>
#include <Protocol/AcpiTable.h>
#include <Protocol/Tcg2Protocol.h>

// Without these tables, Linux takes no TPM 2.0 that the host offers, and no event log in the host's memory.
STATIC VOID RemoveHostTpmTables (VOID)
{
  EFI_ACPI_SDT_PROTOCOL    *Reader;
  EFI_ACPI_TABLE_PROTOCOL  *Writer;
  EFI_ACPI_SDT_HEADER      *Table;
  EFI_ACPI_TABLE_VERSION   Version;
  UINTN                    Key;

  if (EFI_ERROR (gBS->LocateProtocol (&gEfiAcpiSdtProtocolGuid, NULL, (VOID **)&Reader)) ||
      EFI_ERROR (gBS->LocateProtocol (&gEfiAcpiTableProtocolGuid, NULL, (VOID **)&Writer)))
  {
    return;
  }

  for (UINTN Index = 0; !EFI_ERROR (Reader->GetAcpiTable (Index, &Table, &Version, &Key));) {
    BOOLEAN  IsTpm = Table->Signature == SIGNATURE_32 ('T', 'P', 'M', '2') ||
                     Table->Signature == SIGNATURE_32 ('T', 'C', 'P', 'A');

    if (!IsTpm || EFI_ERROR (Writer->UninstallAcpiTable (Writer, Key))) {
      Index++;
    }
  }
}

VOID LockTpm (VOID)
{
  EFI_TCG2_PROTOCOL                 *Tcg2;
  EFI_TCG2_BOOT_SERVICE_CAPABILITY  Capability = { .Size = sizeof (Capability) };

  // Without this protocol edk2 loads images unmeasured. The platform hierarchy could change the banks or clear the TPM.
  if (EFI_ERROR (gBS->LocateProtocol (&gEfiTcg2ProtocolGuid, NULL, (VOID **)&Tcg2)) ||
      EFI_ERROR (Tcg2->GetCapability (Tcg2, &Capability)) ||
      !Capability.TPMPresentFlag ||
      Capability.ActivePcrBanks != EFI_TCG2_BOOT_HASH_ALG_SHA256 ||
      EFI_ERROR (Tpm2HierarchyControl (TPM_RH_PLATFORM, NULL, TPM_RH_PLATFORM, NO)))
  {
    EndVm (END_NO_ANSWER);
  }

  RemoveHostTpmTables ();
}

STATIC BOOLEAN SecureBootIsOn (VOID)
{
  UINT8  Value = SECURE_BOOT_MODE_DISABLE;
  UINTN  Size  = sizeof (Value);

  gRT->GetVariable (EFI_SECURE_BOOT_MODE_NAME, &gEfiGlobalVariableGuid, NULL, &Size, &Value);
  return Value == SECURE_BOOT_MODE_ENABLE;
}

STATIC VOID NORETURN OnKernelFailure (EFI_STATUS Status)
{
  // After a refusal an older shim looks for its key manager, and returns the result of that.
  BOOLEAN  Refused = Status == EFI_ACCESS_DENIED || Status == EFI_SECURITY_VIOLATION || Status == EFI_NOT_FOUND;

  if (Refused && SecureBootIsOn ()) {
    EndVm (END_SECURE_BOOT);
  }

  AsciiPrint ("OVMF cannot boot the kernel, which must be an EFI application: %r\n", Status);
  EndVm (END_NOTHING_TO_BOOT);
}

VOID BootGivenKernel (VOID)
{
  BOOLEAN     SecureBoot = SecureBootIsOn ();
  EFI_HANDLE  Image;

  KeepShimFromResetting ();
  if (SecureBoot) {
    TakeKeyboardFromShim ();
  }

  EFI_STATUS  Status = QemuLoadKernelImage (&Image);

  if (Status == EFI_NOT_FOUND) {
    return;
  }

  if (!EFI_ERROR (Status)) {
    if (SecureBoot) {
      BeShimsSecondStage (Image, OnKernelFailure);
    }

    EfiSignalEventReadyToBoot ();
    Status = QemuStartKernelImage (&Image);
  }

  OnKernelFailure (Status);
}

VOID NORETURN GiveUp (VOID)
{
  EFI_IMAGE_EXECUTION_INFO_TABLE  *Refused;

  if (!EFI_ERROR (EfiGetSystemConfigurationTable (&gEfiImageSecurityDatabaseGuid, (VOID **)&Refused)) &&
      Refused->NumberOfImages > 0)
  {
    EndVm (END_SECURE_BOOT);
  }

  EndVm (END_NOTHING_TO_BOOT);
}
