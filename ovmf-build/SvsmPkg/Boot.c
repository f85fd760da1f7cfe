// The boot manager's steps that differ because the host, which has the devices and the console, is not trusted.

#include "Svsm.h"
#include "Boot.h"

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

STATIC EFI_GUID  mShimGuid = { 0x605dab50, 0xe046, 0x4300, { 0xab, 0xb6, 0x3d, 0xd8, 0x10, 0xdd, 0x8b, 0x23 } };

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

  // edk2 would load images unmeasured without this protocol. The platform hierarchy could change the banks or clear the TPM.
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

STATIC EFI_STATUS EFIAPI RefuseKey (EFI_SIMPLE_TEXT_INPUT_PROTOCOL *This, EFI_INPUT_KEY *Key)
{
  return EFI_DEVICE_ERROR;
}

STATIC VOID EFIAPI EndWait (EFI_EVENT Event, VOID *Context)
{
  gBS->SignalEvent (Event);
}

// shim takes whoever types for the machine's owner: it lets them enrol keys, and waits for them after a refusal. GRUB
// and systemd-boot read keys through another protocol.
STATIC VOID TakeKeyboardFromShim (VOID)
{
  gST->ConIn->ReadKeyStroke = RefuseKey;
  gBS->CreateEvent (EVT_NOTIFY_WAIT, TPL_NOTIFY, EndWait, NULL, &gST->ConIn->WaitForKey);
}

// Where there is a TPM, shim's fallback resets the machine after it has made a boot option. A reset ends this VM.
STATIC VOID KeepShimFromResetting (VOID)
{
  UINT32  Yes = 1;

  gRT->SetVariable (L"FB_NO_REBOOT", &mShimGuid, EFI_VARIABLE_BOOTSERVICE_ACCESS, sizeof (Yes), &Yes);
}

STATIC VOID NORETURN PowerOff (VOID)
{
  for ( ; ;) {
    gRT->ResetSystem (EfiResetShutdown, EFI_NOT_FOUND, 0, NULL);
  }
}

VOID BootGivenKernel (VOID)
{
  BOOLEAN     SecureBoot = SecureBootIsOn ();
  EFI_HANDLE  Kernel;

  KeepShimFromResetting ();
  if (SecureBoot) {
    TakeKeyboardFromShim ();
  }

  EFI_STATUS  Status = QemuLoadKernelImage (&Kernel);

  if (Status == EFI_NOT_FOUND) {
    return;
  }

  BOOLEAN  Refused = Status == EFI_ACCESS_DENIED || Status == EFI_SECURITY_VIOLATION;

  if (!EFI_ERROR (Status)) {
    EfiSignalEventReadyToBoot ();
    Status = QemuStartKernelImage (&Kernel);
    // After a refusal shim looks for its key manager, and returns the result of that.
    Refused = Status == EFI_ACCESS_DENIED || Status == EFI_SECURITY_VIOLATION || Status == EFI_NOT_FOUND;
  }

  if (SecureBoot && Refused) {
    EndVm (END_SECURE_BOOT);
  }

  AsciiPrint ("OVMF cannot boot the kernel, which must be an EFI application: %r\n", Status);
  PowerOff ();
}

VOID NORETURN GiveUp (VOID)
{
  EFI_IMAGE_EXECUTION_INFO_TABLE  *Refused;

  if (!EFI_ERROR (EfiGetSystemConfigurationTable (&gEfiImageSecurityDatabaseGuid, (VOID **)&Refused)) &&
      Refused->NumberOfImages > 0)
  {
    EndVm (END_SECURE_BOOT);
  }

  AsciiPrint ("OVMF found nothing to boot\n");
  PowerOff ();
}
