//! What the images of all nested guests have in common: the window, and a cooperating guest's start in long mode.

use crate::Plan;
use snp_abi::Gpa;
use snp_abi::nested::{MemoryMapPage, WindowRange};
use snp_abi::report::GuestPolicy;
use snp_abi::vmsa::{EFER_SVME, Segment, Vmsa};
use std::ops::Range;
use x86_64::structures::gdt::DescriptorFlags;
use zerocopy::IntoBytes;

/// The table that holds [`Segment::CODE_64`] and [`Segment::DATA`].
pub const GDT: [u64; 3] = [0, DescriptorFlags::KERNEL_CODE64.bits(), DescriptorFlags::KERNEL_DATA.bits()];

/// PE, ET, NE, WP and PG.
const CR0: u64 = 0x8001_0031;
/// PAE, MCE, OSFXSR and OSXMMEXCPT.
const CR4: u64 = 0x660;
/// LME, LMA and NXE.
const EFER: u64 = EFER_SVME | 0xd00;

impl Plan {
    /// Makes this a `vmpl` guest's plan: requires `window`, and appends the page at `at` that describes it.
    pub(crate) fn push_window(&mut self, at: Gpa, window: &[Range<u64>], calling_area: Gpa) {
        self.push_map(at, MemoryMapPage::VERSION, window, calling_area);
    }

    /// The same for an image that lies within `extent`, which the SVSM may move.
    pub(crate) fn push_relocatable_window(&mut self, extent: Range<u64>, calling_area: Gpa) {
        self.push_map(Gpa(extent.start), MemoryMapPage::RELOCATABLE, &[extent], calling_area);
    }

    fn push_map(&mut self, at: Gpa, version: u32, window: &[Range<u64>], calling_area: Gpa) {
        let mut map = MemoryMapPage {
            tag: MemoryMapPage::TAG,
            version,
            range_count: window.len() as u32,
            calling_area,
            debug_only: self.policy.contains(GuestPolicy::DEBUG).into(),
            ..MemoryMapPage::default()
        };
        for (entry, range) in map.ranges.iter_mut().zip(window) {
            *entry = WindowRange { start: Gpa(range.start), pages: (range.end - range.start) >> 12 };
            self.required_memory.push(Gpa(range.start)..Gpa(range.end));
        }
        self.push_data(at, map.as_bytes());
    }
}

/// A vCPU with flat segments from the [`GDT`] at `descriptors`, and no IDT.
pub fn long_mode_vmsa(descriptors: Gpa, cr3: u64) -> Vmsa {
    Vmsa {
        gdtr: Segment::table(descriptors.0, size_of_val(&GDT) as u16 - 1),
        idtr: Segment::default(),
        cr0: CR0,
        cr3,
        cr4: CR4,
        efer: EFER,
        ..Vmsa::at_reset().with_segments(Segment::CODE_64, Segment::DATA)
    }
}
