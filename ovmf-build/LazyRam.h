// edk2 accepts all RAM below 4 GiB before it starts anything. For a kernel that asks with accept_memory=lazy, this
// leaves out what neither the firmware nor the kernel's EFI stub needs. It is part of PlatformPei's MemDetect.c.
//
// The sizes are the host's. With wrong ones the boot is slower or runs out of memory, and no page is accepted twice.

// The firmware's fixed areas end below this, and Linux is unpacked after them.
#define FIXED_AREAS_END  SIZE_32MB

// Linux accepts the 2 MiB that follow its own RAM too, and crashes if it has not mapped them. An L1's pool starts at 128 MiB.
#define LEAST_ACCEPTED  (SIZE_128MB + SIZE_2MB)

// Of Linux's boot protocol.
#define MAX_COMMAND_LINE  2048
#define MAGIC_OFFSET      0x202
#define INIT_SIZE_OFFSET  0x260

STATIC UINT64 ReadSize (FIRMWARE_CONFIG_ITEM Item)
{
  QemuFwCfgSelectItem (Item);
  return QemuFwCfgRead32 ();
}

// How much Linux needs to unpack itself, or 0 unless QEMU has a Linux that asks for lazy acceptance.
STATIC UINT64 LazyKernelSize (VOID)
{
  CHAR8  Bytes[MAX_COMMAND_LINE + 1];
  UINTN  Length = ReadSize (QemuFwCfgItemCommandLineSize);

  Length = MIN (Length, MAX_COMMAND_LINE);
  QemuFwCfgSelectItem (QemuFwCfgItemCommandLineData);
  QemuFwCfgReadBytes (Length, Bytes);
  Bytes[Length] = 0;
  if ((AsciiStrStr (Bytes, "accept_memory=lazy") == NULL) || (AsciiStrStr (Bytes, "accept_memory=eager") != NULL)) {
    return 0;
  }

  QemuFwCfgSelectItem (QemuFwCfgItemKernelSetupData);
  QemuFwCfgReadBytes (INIT_SIZE_OFFSET + sizeof (UINT32), Bytes);
  if (CompareMem (Bytes + MAGIC_OFFSET, "HdrS", 4) != 0) {
    return 0;
  }

  return ReadUnaligned32 ((UINT32 *)(Bytes + INIT_SIZE_OFFSET));
}

// Splits the low RAM's descriptor in three, of which the middle one is unaccepted.
STATIC VOID LeaveRamToLinux (EFI_HOB_PLATFORM_INFO *Platform)
{
  EFI_HOB_RESOURCE_DESCRIPTOR  *Ram;
  UINT64                       Unpacked, AtTop, Start, End, RamEnd;

  Unpacked = MemEncryptSevSnpIsEnabled () ? LazyKernelSize () : 0;
  if (Unpacked == 0) {
    return;
  }

  // The firmware has one copy of each file. Its loader makes two more of the kernel, and Linux one of the initrd.
  AtTop  = (UINT64)GetPeiMemoryCap (Platform) + Platform->S3AcpiReservedMemorySize;
  AtTop += 3 * ReadSize (QemuFwCfgItemKernelSize) + 2 * ReadSize (QemuFwCfgItemInitrdSize);
  Start  = MAX (ALIGN_VALUE (FIXED_AREAS_END + Unpacked, SIZE_2MB), LEAST_ACCEPTED);
  if (Start + AtTop + SIZE_4MB > Platform->LowMemory) {
    return;
  }

  End = (Platform->LowMemory - AtTop) & ~(UINT64)(SIZE_2MB - 1);
  Ram = GetFirstHob (EFI_HOB_TYPE_RESOURCE_DESCRIPTOR);
  for ( ; Ram != NULL; Ram = GetNextHob (EFI_HOB_TYPE_RESOURCE_DESCRIPTOR, GET_NEXT_HOB (Ram))) {
    RamEnd = Ram->PhysicalStart + Ram->ResourceLength;
    if ((Ram->ResourceType == EFI_RESOURCE_SYSTEM_MEMORY) && (Ram->PhysicalStart < Start) && (RamEnd > End)) {
      Ram->ResourceLength = Start - Ram->PhysicalStart;
      BuildResourceDescriptorHob (EFI_RESOURCE_MEMORY_UNACCEPTED, Ram->ResourceAttribute, Start, End - Start);
      BuildResourceDescriptorHob (EFI_RESOURCE_SYSTEM_MEMORY, Ram->ResourceAttribute, End, RamEnd - End);
      return;
    }
  }
}
