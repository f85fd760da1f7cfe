// Carries the requests of edk2's VariableSmmRuntimeDxe to the variable store in the SVSM.

#include "RuntimeCall.h"
#include "Svsm.h"

#include <PiDxe.h>
#include <Guid/SmmVariableCommon.h>
#include <Library/BaseLib.h>
#include <Library/BaseMemoryLib.h>
#include <Library/UefiBootServicesTableLib.h>
#include <Library/UefiRuntimeLib.h>
#include <Protocol/MmCommunication2.h>

#define HEADER_SIZE  OFFSET_OF (EFI_MM_COMMUNICATE_HEADER, Data)

STATIC UINT8  mBuffer[SIZE_64KB] __attribute__ ((aligned (EFI_PAGE_SIZE)));

// The reply overwrites the message.
STATIC EFI_STATUS Exchange (EFI_MM_COMMUNICATE_HEADER *Message)
{
  if (Message->MessageLength > sizeof (mBuffer) - HEADER_SIZE) {
    return EFI_BAD_BUFFER_SIZE;
  }

  UINTN    Length     = Message->MessageLength;
  BOOLEAN  Interrupts = SaveAndDisableInterrupts ();

  CopyMem (mBuffer, Message, HEADER_SIZE + Length);
  BOOLEAN  Answered = RuntimeCall (SVSM_UEFI_REQUEST, PhysicalAddress (mBuffer), sizeof (mBuffer));

  if (Answered) {
    CopyMem (Message->Data, mBuffer + HEADER_SIZE, Length);
  } else if (!EfiAtRuntime ()) {
    // Boot loaders take a variable that they cannot read for one that is not set, and so Secure Boot for off.
    EndVm (END_NO_ANSWER);
  }

  SetInterruptState (Interrupts);
  return Answered ? EFI_SUCCESS : EFI_DEVICE_ERROR;
}

STATIC EFI_STATUS EFIAPI Communicate (
  CONST EFI_MM_COMMUNICATION2_PROTOCOL *This, VOID *Physical, VOID *Virtual, UINTN *Size)
{
  EFI_MM_COMMUNICATE_HEADER  *Message = Virtual;

  if (Message == NULL) {
    return EFI_INVALID_PARAMETER;
  }

  EFI_STATUS  Status = Exchange (Message);

  if (EFI_ERROR (Status) && CompareGuid (&Message->HeaderGuid, &gEfiSmmVariableProtocolGuid)) {
    SMM_VARIABLE_COMMUNICATE_HEADER  *Request = (VOID *)Message->Data;

    // A store that has not heard of it would let the operating system write what only boot loaders may.
    if (Request->Function == SMM_VARIABLE_FUNCTION_EXIT_BOOT_SERVICE) {
      EndVm (END_NO_ANSWER);
    }

    // The variable driver looks only at the status in the message, which would still be that of its last request.
    Request->ReturnStatus = Status;
  }

  return Status;
}

// SetVirtualAddressMap relocates this pointer, as it still has the value that it was loaded with.
STATIC EFI_MM_COMMUNICATION2_PROTOCOL  mProtocol = { Communicate };

// The variable driver itself tells the store of ReadyToBoot and ExitBootServices.
STATIC VOID EFIAPI OnEndOfDxe (EFI_EVENT Event, VOID *Context)
{
  EFI_MM_COMMUNICATE_HEADER  Message = { .HeaderGuid = gEfiEndOfDxeEventGroupGuid, .MessageLength = 0 };

  Exchange (&Message);
}

EFI_STATUS EFIAPI VariablesEntry (EFI_HANDLE Image, EFI_SYSTEM_TABLE *SystemTable)
{
  EFI_EVENT  Event;

  if (EFI_ERROR (RuntimeCallInit (Image)) ||
      EFI_ERROR (gBS->CreateEventEx (
        EVT_NOTIFY_SIGNAL, TPL_CALLBACK, OnEndOfDxe, NULL, &gEfiEndOfDxeEventGroupGuid, &Event)))
  {
    EndVm (END_NO_ANSWER);
  }

  // The variable driver waits for the last two protocols, which say that the store can be read and written.
  return gBS->InstallMultipleProtocolInterfaces (
    &Image, &gEfiMmCommunication2ProtocolGuid, &mProtocol,
    &gEfiSmmVariableProtocolGuid, NULL, &gSmmVariableWriteGuid, NULL, NULL);
}
