//! The machine that a Linux or firmware guest finds. Its image's ACPI tables describe this, and the VMM models
//! it. See docs/internals/vmm.md.

use core::ops::Range;
use snp_abi::Gpa;

/// The most vCPUs that an image's MADT may list.
pub const MAX_CPUS: u8 = 32;

/// The RAM of a guest whose image and user name no size.
pub const DEFAULT_MEMORY: u64 = 256 << 20;
/// The most RAM that a Linux guest may have.
pub const MAX_MEMORY: u64 = 256 << 30;

/// The most RAM that a `keyed` guest has below 4 GiB. Firmware gets no other.
pub const MAX_LOW_RAM: u64 = 2 << 30;
/// Where RAM may lie above the devices.
pub const HIGH_RAM: Range<u64> = 4 << 30..512 << 30;

/// Where a `keyed` guest has its `bytes` of RAM.
pub fn keyed_ram(bytes: u64) -> impl Iterator<Item = Range<Gpa>> {
    let low = bytes.min(MAX_LOW_RAM);
    let high = Gpa(HIGH_RAM.start)..Gpa(HIGH_RAM.start.saturating_add(bytes - low));
    [Gpa(0)..Gpa(low), high].into_iter().filter(|range| !range.is_empty())
}

/// The memory that a Linux guest's real-mode code may lie in, one slice for each guest.
pub const LOW_POOL: Range<u64> = 64 << 10..512 << 10;
/// The size of one such slice in bytes.
pub const LOW_SLICE: u64 = 64 << 10;

/// A 16550A.
pub const SERIAL_PORTS: Range<u16> = 0x3f8..0x400;
/// Its pin of the I/O APIC.
pub const SERIAL_IRQ: u8 = 4;

/// ACPI's sleep control and status registers.
pub const SLEEP_PORT: u16 = 0x600;
/// The sleep type that powers off.
pub const SLEEP_TYPE_OFF: u8 = 5;
/// ACPI's reset register.
pub const RESET_PORT: u16 = 0x601;

/// The stock init writes its job's exit status here.
pub const STATUS_PORT: u16 = 0x602;
/// An image that [answers](Description::answers) reads L1's nonce from these, a byte from each.
pub const NONCE_PORTS: Range<u16> = 0x640..0x680;
/// It writes its evidence file here, and then a NUL.
pub const EVIDENCE_PORT: u16 = 0x603;

/// RAM below 4 GiB ends at or below this.
pub const DEVICE_BASE: u64 = 0xfe00_0000;
/// Its registers lie where a PC has them.
pub const IO_APIC: u64 = 0xfec0_0000;
/// The address that the MADT gives for the xAPIC's registers.
pub const LOCAL_APIC: u64 = 0xfee0_0000;

/// The virtio-mmio slots follow one another from [`DEVICE_BASE`], and so do their interrupts.
pub const VIRTIO_SLOTS: u8 = 8;
/// In bytes.
pub const VIRTIO_SLOT_SIZE: u64 = 0x1000;
/// The I/O APIC's pin for slot 0.
pub const VIRTIO_FIRST_IRQ: u8 = 16;

/// The first of the CPUID leaves that name a hypervisor.
pub const HYPERVISOR_LEAF: u32 = 0x4000_0000;
/// EAX, EBX, ECX and EDX of each. KVM's signature lets Linux use the x2APIC. Its features: no I/O delay, a
/// stable clock and cheap EOIs. Linux images hold a copy and stop at any other values, so these are for good.
pub const HYPERVISOR_LEAVES: [[u32; 4]; 2] = [
    [HYPERVISOR_LEAF + 1, u32::from_le_bytes(*b"KVMK"), u32::from_le_bytes(*b"VMKV"), b'M' as u32],
    [1 << 1 | 1 << 3 | 1 << 6 | 1 << 24, 0, 0, 0],
];

/// What the VMM must know of an image. It is measured: it starts the second page of a `vmpl` guest's image,
/// and the first of a `keyed` guest's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Description {
    /// The most vCPUs that it can be run with.
    pub cpus: u8,
    /// Whether the guest attests L1's nonce when it starts.
    pub answers: bool,
    /// Whether it was built to keep L1 out unless its policy allows debugging. No image of version 0.1.0 was.
    pub guarded: bool,
    /// Whether each launch chooses its memory and the number of its vCPUs.
    pub relocatable: bool,
    /// Whether it has the module that lets it run on dedicated vCPUs, and a page for L1's
    /// [`Dedication`](crate::dedicated::Dedication).
    pub dedicable: bool,
}

impl Description {
    const TAG: &[u8; 24] = b"nested-svsm guest board\0";
    /// The byte after the tag.
    pub const VERSION: u8 = 1;

    /// The start of the measured page. The rest is zeros.
    pub fn to_bytes(self) -> [u8; 30] {
        let mut bytes = [Self::VERSION; 30];
        bytes[..24].copy_from_slice(Self::TAG);
        bytes[25] = self.cpus;
        bytes[26] = self.answers.into();
        bytes[27] = self.guarded.into();
        bytes[28] = self.relocatable.into();
        bytes[29] = self.dedicable.into();
        bytes
    }

    /// How many CPUs its ACPI tables list when it runs with `cpus`.
    pub fn listed_cpus(self, cpus: u8) -> u8 {
        if self.relocatable { cpus } else { self.cpus }
    }

    /// Whether `page` describes a board, of this version or another.
    pub fn is_in(page: &[u8]) -> bool {
        page.starts_with(Self::TAG)
    }

    /// `None` for another page, another version or a field out of range.
    pub fn parse(page: &[u8]) -> Option<Self> {
        let (&[version, cpus, answers, guarded], rest) = page.strip_prefix(Self::TAG)?.split_first_chunk()?;
        let flag = |byte: u8| (byte <= 1).then_some(byte == 1);
        let relocatable = flag(rest.first().copied().unwrap_or(0))?;
        let dedicable = flag(rest.get(1).copied().unwrap_or(0))?;
        let board = Self { cpus, answers: flag(answers)?, guarded: flag(guarded)?, relocatable, dedicable };
        (version == Self::VERSION && (1..=MAX_CPUS).contains(&cpus)).then_some(board)
    }
}
