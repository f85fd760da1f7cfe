// The operating system chooses each vCPU's calling area, and need not map it for firmware: Linux 6.12 does not. So the
// call runs on page tables of our own. They map only this driver, at the addresses that it has now, with the calling
// area in place of one of its pages.
//
// An NMI cannot be masked, and its handler is not mapped meanwhile. So we also bring a stack, a GDT and an IDT, note the
// NMI, and raise it again afterwards. Any other event finds no gate, and shuts the vCPU down.

#include "RuntimeCall.h"
#include "Svsm.h"

#include <Library/BaseLib.h>
#include <Library/BaseMemoryLib.h>
#include <Library/PcdLib.h>
#include <Library/UefiBootServicesTableLib.h>
#include <Protocol/LoadedImage.h>
#include <Register/Amd/SvsmMsr.h>

#define PAGE_ALIGNED      __attribute__ ((aligned (EFI_PAGE_SIZE)))
#define ENTRIES           512
#define PRESENT_WRITABLE  (BIT0 | BIT1)
#define CR4_LA57          BIT12
#define NMI               2

// The driver is smaller than 2 MiB, so it needs a root and at most two tables on each of four more levels.
#define TABLES  9

// In Switch.nasm.
VOID EFIAPI CallOnStack (VOID (EFIAPI *Function)(VOID), VOID *Top);
VOID EFIAPI ForgetPage (VOID *Address);
VOID EFIAPI NoteNmi (VOID);
VOID EFIAPI RaiseNotedNmi (VOID);

STATIC UINT64                    mTables[TABLES][ENTRIES] PAGE_ALIGNED;
STATIC UINT8                     mCallingArea[EFI_PAGE_SIZE] PAGE_ALIGNED;
STATIC UINT8                     mStack[EFI_PAGE_SIZE] PAGE_ALIGNED;
STATIC UINT64                    mGdt[ENTRIES];
STATIC IA32_IDT_GATE_DESCRIPTOR  mIdt[NMI + 1];

// These addresses stay physical.
STATIC UINT64  mImageBase;
STATIC UINT64  mImageSize;
STATIC UINT64  mTablesBase;
STATIC UINT64  mEncryptionBit;

STATIC struct {
  UINT64   Call;
  UINT64   Rcx;
  UINT64   Rdx;
  BOOLEAN  Succeeded;
} mRequest;

EFI_STATUS RuntimeCallInit (EFI_HANDLE Image)
{
  EFI_LOADED_IMAGE_PROTOCOL  *Loaded;
  EFI_STATUS                 Status = gBS->HandleProtocol (Image, &gEfiLoadedImageProtocolGuid, (VOID **)&Loaded);

  if (EFI_ERROR (Status)) {
    return Status;
  }

  mImageBase     = (UINTN)Loaded->ImageBase;
  mImageSize     = Loaded->ImageSize;
  mTablesBase    = (UINTN)mTables;
  mEncryptionBit = PcdGet64 (PcdPteMemoryEncryptionAddressOrMask);
  return mImageSize < SIZE_2MB ? EFI_SUCCESS : EFI_BAD_BUFFER_SIZE;
}

// SetVirtualAddressMap moves an image as a whole.
UINT64 PhysicalAddress (CONST VOID *Variable)
{
  return (UINTN)Variable - (UINTN)mTables + mTablesBase;
}

// The last level's entry for an address. Missing tables are taken from mTables, of which *Used are in use.
STATIC UINT64 *EntryOf (UINT64 Address, UINTN Levels, UINTN *Used)
{
  UINT64  *Table = mTables[0];

  for (UINTN Level = Levels - 1; Level > 0; Level--) {
    UINT64  *Entry = &Table[(Address >> (EFI_PAGE_SHIFT + 9 * Level)) % ENTRIES];

    if (*Entry == 0) {
      *Entry = PhysicalAddress (ZeroMem (mTables[(*Used)++], EFI_PAGE_SIZE)) | mEncryptionBit | PRESENT_WRITABLE;
    }

    Table = mTables[((*Entry & ~mEncryptionBit) - mTablesBase) / EFI_PAGE_SIZE];
  }

  return &Table[(Address >> EFI_PAGE_SHIFT) % ENTRIES];
}

STATIC VOID BuildTables (UINT64 CallingArea)
{
  UINTN   Levels = (AsmReadCr4 () & CR4_LA57) != 0 ? 5 : 4;
  UINT64  Moved  = (UINTN)mTables - mTablesBase;
  UINTN   Used   = 1;

  ZeroMem (mTables[0], EFI_PAGE_SIZE);
  for (UINT64 Page = mImageBase; Page < mImageBase + mImageSize; Page += EFI_PAGE_SIZE) {
    *EntryOf (Page + Moved, Levels, &Used) = Page | mEncryptionBit | PRESENT_WRITABLE;
  }

  *EntryOf ((UINTN)mCallingArea, Levels, &Used) = CallingArea | mEncryptionBit | PRESENT_WRITABLE;
}

// Runs on mStack. An NMI finds a stack, a gate and its segments between any two of these steps.
STATIC VOID EFIAPI CallOnOwnTables (VOID)
{
  IA32_DESCRIPTOR  TheirGdt;
  IA32_DESCRIPTOR  TheirIdt;
  UINTN            TheirCr3 = AsmReadCr3 ();

  AsmReadGdtr (&TheirGdt);
  AsmReadIdtr (&TheirIdt);

  IA32_DESCRIPTOR  Gdt = { MIN (TheirGdt.Limit, sizeof (mGdt) - 1), (UINTN)mGdt };
  IA32_DESCRIPTOR  Idt = { sizeof (mIdt) - 1, (UINTN)mIdt };

  CopyMem (mGdt, (VOID *)TheirGdt.Base, Gdt.Limit + 1);
  mIdt[NMI].Bits.OffsetLow   = (UINT16)(UINTN)NoteNmi;
  mIdt[NMI].Bits.OffsetHigh  = (UINT16)((UINTN)NoteNmi >> 16);
  mIdt[NMI].Bits.OffsetUpper = (UINT32)((UINTN)NoteNmi >> 32);
  mIdt[NMI].Bits.Selector    = AsmReadCs ();
  mIdt[NMI].Bits.GateType    = IA32_IDT_GATE_TYPE_INTERRUPT_32;

  AsmWriteIdtr (&Idt);
  AsmWriteGdtr (&Gdt);
  // With the caller's PCID, each write to CR3 drops what the other tables left in the TLB, but for global pages.
  AsmWriteCr3 (mTablesBase | mEncryptionBit | (TheirCr3 & EFI_PAGE_MASK));
  ForgetPage (mCallingArea);

  mRequest.Succeeded = SvsmCall (mCallingArea, mRequest.Call, mRequest.Rcx, mRequest.Rdx);

  AsmWriteCr3 (TheirCr3);
  AsmWriteGdtr (&TheirGdt);
  AsmWriteIdtr (&TheirIdt);
}

BOOLEAN RuntimeCall (UINT64 Call, UINT64 Rcx, UINT64 Rdx)
{
  // No processor has this MSR. The #VC handler of whoever owns the vCPU answers: first OVMF's, then the kernel's.
  BuildTables (AsmReadMsr64 (MSR_SVSM_CAA));
  mRequest.Call = Call;
  mRequest.Rcx  = Rcx;
  mRequest.Rdx  = Rdx;
  CallOnStack (CallOnOwnTables, mStack + sizeof (mStack));
  RaiseNotedNmi ();
  return mRequest.Succeeded;
}
