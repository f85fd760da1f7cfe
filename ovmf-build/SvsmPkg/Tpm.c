// edk2's Tpm2DeviceLib over the SVSM's vTPM protocol.
//
// After an error edk2 stops measuring and boots on, which would leave the PCRs for the next stage to fill as it likes.
// So a TPM that fails ends the VM here.

#include "Svsm.h"

#include <IndustryStandard/Tpm20.h>
#include <Library/AmdSvsmLib.h>
#include <Library/BaseLib.h>
#include <Library/BaseMemoryLib.h>
#include <Library/Tpm2DeviceLib.h>

#define SEND_COMMAND  8
#define MAX_MESSAGE   4096

#pragma pack (1)
typedef union {
  struct {
    UINT32  PlatformCommand;
    UINT8   Locality;
    UINT32  Size;
    UINT8   Bytes[MAX_MESSAGE];
  } Request;
  struct {
    UINT32  Size;
    UINT8   Bytes[MAX_MESSAGE];
  } Response;
} MESSAGE;
#pragma pack ()

EFI_STATUS EFIAPI Tpm2SubmitCommand (UINT32 CommandSize, UINT8 *Command, UINT32 *ResponseSize, UINT8 *Response)
{
  UINT8    Room[sizeof (MESSAGE) + EFI_PAGE_SIZE];
  MESSAGE  *Message = ALIGN_POINTER (Room, EFI_PAGE_SIZE);

  if (CommandSize < sizeof (TPM2_COMMAND_HEADER) || CommandSize > MAX_MESSAGE) {
    return EFI_INVALID_PARAMETER;
  }

  Message->Request.PlatformCommand = SEND_COMMAND;
  Message->Request.Locality        = 0;
  Message->Request.Size            = CommandSize;
  CopyMem (Message->Request.Bytes, Command, CommandSize);

  // Firmware talks to the TPM only on the first vCPU, and before an operating system moves the calling area.
  if (!AmdSvsmIsSvsmPresent () || !SvsmCall ((VOID *)AmdSvsmSnpGetCaa (), SVSM_TPM_COMMAND, (UINTN)Message, 0)) {
    EndVm (END_NO_ANSWER);
  }

  UINT32   Size     = Message->Response.Size;
  TPM_RC   Result   = SwapBytes32 (((TPM2_RESPONSE_HEADER *)Message->Response.Bytes)->responseCode);
  BOOLEAN  Measures = SwapBytes32 (((TPM2_COMMAND_HEADER *)Command)->commandCode) == TPM_CC_PCR_Extend;

  if (Size < sizeof (TPM2_RESPONSE_HEADER) || Size > MAX_MESSAGE || Result == TPM_RC_FAILURE ||
      (Measures && Result != TPM_RC_SUCCESS))
  {
    EndVm (END_NO_ANSWER);
  }

  if (Size > *ResponseSize) {
    return EFI_BUFFER_TOO_SMALL;
  }

  CopyMem (Response, Message->Response.Bytes, Size);
  *ResponseSize = Size;
  return EFI_SUCCESS;
}

// The TPM has one locality, so there is nothing to ask for.
EFI_STATUS EFIAPI Tpm2RequestUseTpm (VOID)
{
  return EFI_SUCCESS;
}
