// The GHCB's MSR protocol, which needs no page that is shared with the host.

#include "Svsm.h"

#include <Library/BaseLib.h>
#include <Register/Amd/Msr.h>
#include <Register/Amd/Svsm.h>

#define REASON_SET  7

BOOLEAN SvsmCall (VOID *CallingArea, UINT64 Call, UINT64 Rcx, UINT64 Rdx)
{
  UINT8           Pending = 0;
  SVSM_CALL_DATA  Data    = { .Caa = CallingArea, .RaxIn = Call, .RcxIn = Rcx, .RdxIn = Rdx, .CallPending = &Pending };
  UINT32          Result;

  // An interrupt's handler would take the request in the MSR for its GHCB's address.
  BOOLEAN  Interrupts = SaveAndDisableInterrupts ();
  UINT64   Ghcb       = AsmReadMsr64 (MSR_SEV_ES_GHCB);

  do {
    AsmWriteMsr64 (MSR_SEV_ES_GHCB, GHCB_INFO_SNP_VMPL_REQUEST);
    Result = AsmVmgExitSvsm (&Data);
  } while (Pending == 0 && (Result == SVSM_ERR_BUSY || Result == SVSM_ERR_INCOMPLETE));

  AsmWriteMsr64 (MSR_SEV_ES_GHCB, Ghcb);
  SetInterruptState (Interrupts);

  // The host's reply proves nothing. Only the SVSM can clear the flag.
  return Pending == 0 && Result == SVSM_SUCCESS;
}

VOID NORETURN EndVm (UINT8 Reason)
{
  DisableInterrupts ();
  for ( ; ;) {
    AsmWriteMsr64 (MSR_SEV_ES_GHCB, GHCB_INFO_TERMINATE_REQUEST | REASON_SET << 12 | Reason << 16);
    AsmVmgExit ();
  }
}
