// Nobody is physically present at a confidential VM. QEMU's interface for that lies in the host's memory.

#include <Library/Tcg2PhysicalPresenceLib.h>

UINT32 EFIAPI Tcg2PhysicalPresenceLibSubmitRequestToPreOSFunction (UINT32 Request, UINT32 Parameter)
{
  return TCG_PP_SUBMIT_REQUEST_TO_PREOS_NOT_IMPLEMENTED;
}

UINT32 EFIAPI Tcg2PhysicalPresenceLibReturnOperationResponseToOsFunction (UINT32 *Request, UINT32 *Response)
{
  return TCG_PP_RETURN_TPM_OPERATION_RESPONSE_FAILURE;
}
