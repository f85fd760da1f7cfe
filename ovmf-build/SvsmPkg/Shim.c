// shim itself starts only what has an SBAT section, which Debian's kernel lacks. A second stage such as GRUB may have it
// verify and measure a kernel without one, through a protocol that lasts while shim runs. A direct boot has no GRUB, so
// we take that part at the moment when shim opens its volume to look for one.

#include "Shim.h"

#include <Library/BaseLib.h>
#include <Library/BaseMemoryLib.h>
#include <Library/DevicePathLib.h>
#include <Library/UefiBootServicesTableLib.h>
#include <Library/UefiRuntimeServicesTableLib.h>
#include <Protocol/LoadedImage.h>
#include <Protocol/SimpleFileSystem.h>

// OVMF puts this before the command line, to tell shim what to start.
#define FIRST_WORD  L"kernel "

// The start of the protocol that shim has from version 16.
typedef struct {
  EFI_IMAGE_LOAD   LoadImage;
  EFI_IMAGE_START  StartImage;
} SHIM_LOADER;

STATIC EFI_GUID  mVariablesGuid = { 0x605dab50, 0xe046, 0x4300, { 0xab, 0xb6, 0x3d, 0xd8, 0x10, 0xdd, 0x8b, 0x23 } };
STATIC EFI_GUID  mLoaderGuid    = { 0x1f492041, 0xfadb, 0x4e59, { 0x9e, 0x57, 0x7c, 0xaf, 0xe7, 0x3a, 0x55, 0xab } };

// As OVMF loaded it, with QEMU's files as its device.
STATIC EFI_LOADED_IMAGE_PROTOCOL  mShim;
STATIC ON_FAILURE                 *mOnFailure;

VOID KeepShimFromResetting (VOID)
{
  UINT32  Yes = 1;

  gRT->SetVariable (L"FB_NO_REBOOT", &mVariablesGuid, EFI_VARIABLE_BOOTSERVICE_ACCESS, sizeof (Yes), &Yes);
}

STATIC EFI_STATUS EFIAPI RefuseKey (EFI_SIMPLE_TEXT_INPUT_PROTOCOL *This, EFI_INPUT_KEY *Key)
{
  return EFI_DEVICE_ERROR;
}

STATIC VOID EFIAPI EndWait (EFI_EVENT Event, VOID *Context)
{
  gBS->SignalEvent (Event);
}

// GRUB and systemd-boot read keys through another protocol.
VOID TakeKeyboardFromShim (VOID)
{
  gST->ConIn->ReadKeyStroke = RefuseKey;
  gBS->CreateEvent (EVT_NOTIFY_WAIT, TPL_NOTIFY, EndWait, NULL, &gST->ConIn->WaitForKey);
}

STATIC EFI_STATUS BootKernel (SHIM_LOADER *Loader)
{
  EFI_HANDLE                 Image = NULL;
  EFI_LOADED_IMAGE_PROTOCOL  *Kernel;
  EFI_STATUS                 Status;

  Status = Loader->LoadImage (FALSE, gImageHandle, FileDevicePath (mShim.DeviceHandle, L"kernel"), NULL, 0, &Image);
  if (!EFI_ERROR (Status)) {
    Status = gBS->HandleProtocol (Image, &gEfiLoadedImageProtocolGuid, (VOID **)&Kernel);
  }

  if (!EFI_ERROR (Status)) {
    Kernel->LoadOptions     = (CHAR16 *)mShim.LoadOptions + StrLen (FIRST_WORD);
    Kernel->LoadOptionsSize = mShim.LoadOptionsSize - StrLen (FIRST_WORD) * sizeof (CHAR16);
    Status                  = Loader->StartImage (Image, NULL, NULL);
  }

  return Status;
}

STATIC EFI_STATUS EFIAPI OpenVolume (EFI_SIMPLE_FILE_SYSTEM_PROTOCOL *This, EFI_FILE_PROTOCOL **Root)
{
  SHIM_LOADER                      *Loader;
  EFI_SIMPLE_FILE_SYSTEM_PROTOCOL  *Files;

  if (!EFI_ERROR (gBS->LocateProtocol (&mLoaderGuid, NULL, (VOID **)&Loader))) {
    mOnFailure (BootKernel (Loader));
  }

  // shim is still reading its keys, or is an older one.
  EFI_STATUS  Status = gBS->HandleProtocol (mShim.DeviceHandle, &gEfiSimpleFileSystemProtocolGuid, (VOID **)&Files);

  return EFI_ERROR (Status) ? Status : Files->OpenVolume (Files, Root);
}

STATIC EFI_SIMPLE_FILE_SYSTEM_PROTOCOL  mVolume = { EFI_SIMPLE_FILE_SYSTEM_PROTOCOL_REVISION, OpenVolume };

VOID BeShimsSecondStage (EFI_HANDLE Image, ON_FAILURE *OnFailure)
{
  EFI_LOADED_IMAGE_PROTOCOL  *Loaded;
  EFI_HANDLE                 Volume = NULL;

  if (EFI_ERROR (gBS->HandleProtocol (Image, &gEfiLoadedImageProtocolGuid, (VOID **)&Loaded)) ||
      StrCmp (((FILEPATH_DEVICE_PATH *)Loaded->FilePath)->PathName, L"shim") != 0)
  {
    return;
  }

  // shim complains of a volume without a device path.
  EFI_STATUS  Status = gBS->InstallMultipleProtocolInterfaces (
    &Volume, &gEfiSimpleFileSystemProtocolGuid, &mVolume,
    &gEfiDevicePathProtocolGuid, FileDevicePath (Loaded->DeviceHandle, L"second stage"), NULL);

  if (!EFI_ERROR (Status)) {
    CopyMem (&mShim, Loaded, sizeof (mShim));
    mOnFailure           = OnFailure;
    Loaded->DeviceHandle = Volume;
  }
}
