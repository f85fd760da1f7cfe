// The host can set the GHCB MSR at any exit, and edk2 writes through what it reads there. So the firmware notes where its
// GHCBs are, and takes no other address.

#include <Library/BaseLib.h>

// The start and the size, in the unused half of the work area. That is private from the launch to the end of boot services.
#define OWN_GHCBS  ((volatile UINT64 *)0x80B800)

// Each GHCB has a private page after it.
#define GHCB_STRIDE  0x2000

#define GHCB_MSR           0xC0010130
#define TERMINATE_GENERAL  0x100

static inline VOID NoteOwnGhcbs (UINT64 Start, UINT64 Size)
{
  OWN_GHCBS[0] = Start;
  OWN_GHCBS[1] = Size;
}

static inline UINT64 ReadOwnGhcb (VOID)
{
  UINT64  Address = AsmReadMsr64 (GHCB_MSR);
  UINT64  Offset  = Address - OWN_GHCBS[0];

  while (Offset >= OWN_GHCBS[1] || Offset % GHCB_STRIDE != 0) {
    AsmWriteMsr64 (GHCB_MSR, TERMINATE_GENERAL);
    AsmVmgExit ();
  }

  return Address;
}
