// The host can set the GHCB MSR at any exit, and edk2 writes through what it reads there. So the firmware notes where its
// GHCBs are, and takes no other address.

#include <Library/BaseLib.h>

// The start and the size, in the unused half of the work area. That is private from the launch to the end of boot services.
#define OWN_GHCBS  ((volatile UINT64 *)0x80B800)

// Each GHCB has a private page after it.
#define GHCB_STRIDE  0x2000

#define GHCB_MSR           0xC0010130
#define TERMINATE_GENERAL  0x100

// KernelGSBase is private to each CPU, firmware has no other use for it, and to read it takes no exit.
#define KEPT_GHCB_MSR  0xC0000102

static inline VOID NoteOwnGhcbs (UINT64 Start, UINT64 Size)
{
  OWN_GHCBS[0] = Start;
  OWN_GHCBS[1] = Size;
}

static inline BOOLEAN IsOwnGhcb (UINT64 Address)
{
  UINT64  Offset = Address - OWN_GHCBS[0];

  return Offset < OWN_GHCBS[1] && Offset % GHCB_STRIDE == 0;
}

// Each CPU asks the host once, and again when the GHCBs have moved.
static inline UINT64 ReadOwnGhcb (VOID)
{
  UINT64  Address = AsmReadMsr64 (KEPT_GHCB_MSR);

  if (IsOwnGhcb (Address)) {
    return Address;
  }

  Address = AsmReadMsr64 (GHCB_MSR);
  while (!IsOwnGhcb (Address)) {
    AsmWriteMsr64 (GHCB_MSR, TERMINATE_GENERAL);
    AsmVmgExit ();
  }

  return AsmWriteMsr64 (KEPT_GHCB_MSR, Address);
}
