//! What the emulator's launcher and its hypervisor, L0, share.
//!
//! L0 lives in a DIMM that the guest is not told about. The launcher fills the DIMM's backing file, and
//! reads [`Status`] from it while QEMU runs and afterwards. Both sides come from one build, so nothing
//! here is a stored format.

pub mod dishonest;
pub mod ending;
pub mod faults;
pub mod policy;

use core::sync::atomic::AtomicU64;
use ending::EndRecord;
use faults::{Fault, Faults};
use snp_abi::Gpa;
use snp_abi::digest::PageType;
use snp_abi::report::AttestationReport;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most vCPUs of a guest. Each needs one of the HPET's timers.
pub const MAX_CPUS: usize = 16;
/// The most separate ranges of guest memory.
pub const MAX_SLOTS: usize = 64;

/// The position of the C-bit, as on EPYC from Milan on.
pub const C_BIT: u32 = 51;

/// The width of the guest's physical addresses. L0 maps all of them one to one.
pub const PHYSICAL_BITS: u32 = 43;

/// The ROM that QEMU boots. Its second page is a root page table, which the launcher fills.
pub const ROM_BASE: u64 = 0xffff_0000;
/// In bytes. The ROM ends at 4 GiB.
pub const ROM_SIZE: usize = 0x1_0000;
/// The offset of that page table in the ROM.
pub const ROM_PAGE_TABLE: usize = 0x1000;

/// Where L0 sees the first GiB of its DIMM. The offsets below count from there.
pub const VIRTUAL_BASE: u64 = 0xffff_ffff_8000_0000;
/// The root page table is at offset 0, and this is the table that its first and last entries share.
pub const PML4_OFFSET: u64 = 0x1000;
/// Of the [`BootInfo`].
pub const BOOT_INFO_OFFSET: u64 = 0x2_0000;
/// Of the [`Status`].
pub const STATUS_OFFSET: u64 = 0x4_0000;
/// Of L0's code and data.
pub const IMAGE_OFFSET: u64 = 0x10_0000;
/// Of L0's heap, which the launch's pages follow.
pub const HEAP_OFFSET: u64 = 0x80_0000;

/// The port of QEMU's `isa-debugcon`, which the guest cannot reach.
pub const TRACE_PORT: u16 = 0x5e8;
/// The port of QEMU's `isa-debug-exit`, which the guest cannot reach.
pub const EXIT_PORT: u16 = 0x5ec;

/// A range of QEMU's physical memory.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Extent {
    /// The first address.
    pub start: u64,
    /// The length.
    pub bytes: u64,
}

impl Extent {
    /// The first address after it.
    pub const fn end(self) -> u64 {
        self.start + self.bytes
    }
}

/// Guest memory and what backs it. The two addresses are equal modulo 2 MiB.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Slot {
    /// Where the guest finds it.
    pub guest: Gpa,
    /// Where L0 does.
    pub host: Extent,
}

/// One page of the launch.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct LaunchPage {
    /// The address with which it is measured.
    pub address: Gpa,
    /// Where the contents lie. A VMSA with no address in guest memory stays there.
    pub contents: u64,
    /// Decides how it is filled and measured.
    pub page_type: PageType,
    /// 1 for a page that stays the host's, and is not measured.
    pub shared: u8,
    /// For a VMSA.
    pub vcpu: u16,
    /// Padding.
    pub reserved: u32,
}

/// A limit on guest requests: the host answers "busy" to all but the first `burst` of each interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Throttle {
    /// With zero, the host is always busy.
    pub burst: u32,
    /// With zero, there is no limit.
    pub interval_ms: u32,
}

/// All that the launcher tells L0.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct BootInfo {
    /// The whole DIMM.
    pub dimm: Extent,
    /// The DIMM is L0's own from its start to the end of the heap.
    pub heap: Extent,
    /// The number of vCPUs.
    pub cpus: u32,
    /// Whether to write GHCB and RMP events to [`TRACE_PORT`].
    pub trace: u32,
    /// The time of the launch.
    pub unix_seconds: u64,
    /// Bits of the GHCB's hypervisor features not to announce.
    pub withheld_features: u64,
    /// Whether the host has the `nested` profile.
    pub nested: u64,
    /// Whether to serve the requests of [`dishonest`].
    pub dishonest: u64,
    /// For the outer guest's requests.
    pub throttle: Throttle,
    /// What the host does by itself.
    pub faults: Faults,
    /// The MADT among the image's parameters, or zero.
    pub madt: Gpa,
    /// Unused slots are empty.
    pub slots: [Slot; MAX_SLOTS],
    /// An array of [`LaunchPage`].
    pub pages: Extent,
    /// The certificate table for extended guest requests.
    pub certificates: Extent,
    /// The private key that signs reports, big-endian.
    pub vcek_scalar: [u8; 48],
    /// The root of derived keys.
    pub chip_secret: [u8; 32],
    /// The chip's family, model and stepping, as in EAX of CPUID leaf 1. The guest's CPUID may name an older one.
    pub chip_signature: u32,
    /// Whether the guest was launched with VCEK_DIS.
    pub vcek_disabled: u32,
    /// GOSVW, for the secrets page.
    pub workarounds: [u8; 16],
    /// The fields that every report of this guest has. The measurement is what an ID block expects, or zero.
    pub report: AttestationReport,
}

/// [`CpuStatus::activity`].
pub mod activity {
    /// It has entered no VMSA yet.
    pub const NOT_STARTED: u32 = 0;
    /// In the guest, or in L0 on its behalf.
    pub const RUNNING: u32 = 1;
    /// Halted with interrupts on.
    pub const IDLE: u32 = 2;
    /// No plane can run.
    pub const HALTED: u32 = 3;
}

/// How often each code was seen.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Counts {
    /// A code and its count, placed by the code's hash. A count of zero marks a free place.
    entries: [[u64; 2]; 64],
}

impl Counts {
    /// Ignores new codes once 64 have been seen.
    pub fn add(&mut self, code: u64) {
        let places = self.entries.len();
        for step in 0..places {
            let entry = &mut self.entries[(code as usize).wrapping_add(step) % places];
            if entry[0] == code || entry[1] == 0 {
                *entry = [code, entry[1] + 1];
                return;
            }
        }
    }

    /// Each code that was seen, with its count.
    pub fn iter(&self) -> impl Iterator<Item = (u64, u64)> {
        self.entries.iter().filter(|entry| entry[1] != 0).map(|entry| (entry[0], entry[1]))
    }
}

/// One vCPU, as of its last exit.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CpuStatus {
    /// One of [`activity`].
    pub activity: u32,
    /// That of the VMSA that ran.
    pub vmpl: u32,
    /// The guest's.
    pub rip: u64,
    /// An AMD-V exit code.
    pub last_exit: u64,
    /// By AMD-V exit code.
    pub exits: Counts,
    /// By SW_EXITCODE.
    pub page_requests: Counts,
    /// By the code in the GHCB MSR.
    pub msr_requests: Counts,
}

/// All that L0 tells the launcher.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Status {
    /// Why L0 ended the VM.
    pub ending: EndRecord,
    /// How often the host has committed each [`Fault`].
    pub acts: [AtomicU64; Fault::ALL.len()],
    /// By the index of the vCPU.
    pub cpus: [CpuStatus; MAX_CPUS],
}

const _: () = {
    assert!(size_of::<BootInfo>() as u64 <= STATUS_OFFSET - BOOT_INFO_OFFSET);
    assert!(size_of::<Status>() as u64 <= IMAGE_OFFSET - STATUS_OFFSET);
};
