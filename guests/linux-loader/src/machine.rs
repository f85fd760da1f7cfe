//! The machine that the loader finds. L1 chooses it, so all of it is checked.

use crate::layout::{Settings, Table, UNIT};
use alloc::vec::Vec;
use core::ops::Range;
use nested_guest_abi::board::{
    DEVICE_BASE, HIGH_RAM, HYPERVISOR_LEAF, HYPERVISOR_LEAVES, LOW_POOL, LOW_SLICE, MAX_CPUS,
};
use nested_guest_abi::dedicated::Dedication;
use snp_abi::cpuid::{CpuidFunction, CpuidPage};
use snp_abi::nested::{MAX_WINDOW_RANGES, MemoryMapPage};
use snp_abi::{Gpa, PAGE_SIZE, Page};
use zerocopy::FromBytes;

/// Linux's page records for a range take up to 4 MiB, however small it is. So smaller ones stay unused: with
/// many of them, L1 could leave Linux short of the memory that the image needs.
const SMALLEST_RANGE: u64 = 8 << 20;

/// Memory and vCPUs that suit an image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    /// The address of the image's first page.
    pub(crate) base: u64,
    pub(crate) cpus: u8,
    /// The slice below 1 MiB, from which Linux starts its other CPUs.
    pub low: Range<u64>,
    /// In whole units, ascending and apart. The first starts with the kernel.
    pub(crate) ram: Vec<Range<u64>>,
    pub(crate) initrd: Range<u64>,
    /// RAM below this is valid, and all other RAM is not.
    pub(crate) launched: u64,
    /// `None` under nested run.
    pub(crate) dedication: Option<Dedication>,
    /// All that the guest owns, used or not.
    window: Vec<Range<u64>>,
}

impl Machine {
    /// From the image's place and its pages [`Table::MemoryMap`] and [`Table::Vcpus`]. `None` if it cannot run there.
    pub fn new(base: u64, settings: &Settings, map: &Page, cpus: u32) -> Option<Self> {
        let cpus = u8::try_from(cpus).ok().filter(|cpus| (1..=MAX_CPUS).contains(cpus))?;
        let ranges = if settings.keyed == 1 { keyed_ranges(map)? } else { window(map)? };
        let [low, first, further @ ..] = &ranges[..] else { return None };

        let is_slice = LOW_POOL.contains(&low.start)
            && low.start.is_multiple_of(LOW_SLICE)
            && low.end == low.start + LOW_SLICE;
        let is_ram = |range: &Range<u64>| {
            let is_clear = range.end <= DEVICE_BASE || HIGH_RAM.start <= range.start;
            (range.start | range.end).is_multiple_of(UNIT) && is_clear && range.end <= HIGH_RAM.end
        };
        let are_apart = ranges.windows(2).all(|pair| pair[0].end <= pair[1].start && !pair[1].is_empty());
        let holds_image = first.start == base && base + settings.needed <= first.end;
        if !(is_slice && ranges[1..].iter().all(is_ram) && are_apart && holds_image) {
            return None;
        }

        let further = further.iter().filter(|range| range.end - range.start >= SMALLEST_RANGE).cloned();
        let initrd = base + settings.initrd;
        Some(Self {
            base,
            cpus,
            low: low.clone(),
            ram: core::iter::once(base + UNIT..first.end).chain(further).collect(),
            initrd: initrd..initrd + settings.initrd_size,
            launched: base + settings.launched,
            dedication: None,
            window: ranges,
        })
    }

    /// The same on the vCPUs that L1 names, if it names any. `None` if they or the arena do not suit the guest.
    ///
    /// The guest copies between the arena and its own memory for L1. So no part of the arena may be the guest's, at
    /// its own address or at one that differs by `c_bit`, which is a mask.
    pub fn dedicated(self, dedication: &Dedication, c_bit: u64) -> Option<Self> {
        if dedication.cpus == 0 {
            return Some(self);
        }
        let ids = dedication.apic_ids.get(..usize::try_from(dedication.cpus).ok()?)?;
        let is_new = |(index, id): (usize, &u8)| (1..u8::MAX).contains(id) && !ids[..index].contains(id);
        let is_foreign = |&piece: &u64| {
            let is_outside = |range: &Range<u64>| range.end <= piece || piece + UNIT <= range.start;
            piece.is_multiple_of(UNIT) && piece < c_bit && self.window.iter().all(is_outside)
        };
        let fits = (1..3).contains(&dedication.l1_vmpl)
            && ids.len() <= self.cpus.into()
            && ids.iter().enumerate().all(is_new);
        (fits && dedication.arena.iter().all(is_foreign))
            .then_some(Self { dedication: Some(*dedication), ..self })
    }

    /// The guest-physical address of one of the image's pages.
    pub fn table(&self, table: Table) -> Gpa {
        Gpa(self.base + table.offset())
    }
}

fn bytes(first_page: u64, pages: u64) -> Option<Range<u64>> {
    let address = |page: u64| page.checked_mul(PAGE_SIZE as u64);
    Some(address(first_page)?..address(first_page.checked_add(pages)?)?)
}

/// The SVSM has checked or written this map.
fn window(map: &Page) -> Option<Vec<Range<u64>>> {
    let map = MemoryMapPage::ref_from_bytes(map).ok()?;
    map.window()?.iter().map(|range| bytes(range.start.frame().number(), range.pages)).collect()
}

/// IGVM's entries are a first page, a number of pages, and a type that is 0 for RAM. An empty one ends them. Of the
/// first unit, which the first entry must start with, only the slice is used.
fn keyed_ranges(map: &Page) -> Option<Vec<Range<u64>>> {
    let (entries, _) = <[[u64; 3]; MAX_WINDOW_RANGES]>::read_from_prefix(map).ok()?;
    let count = entries.iter().position(|[_, pages, _]| *pages == 0)?;
    let ram = entries[..count].iter().map(|&[first, pages, kind]| bytes(first, pages).filter(|_| kind == 0));
    let mut ranges: Vec<_> = ram.collect::<Option<_>>()?;
    ranges.first_mut().filter(|first| first.start == 0)?.start = UNIT;
    ranges.insert(0, LOW_POOL.start..LOW_POOL.start + LOW_SLICE);
    Some(ranges)
}

/// Whether the CPUID page has no hypervisor leaves but the board's own, in any slot, whatever its count.
///
/// That page is not measured, and no AMD-SP checks those leaves. Linux picks its paravirtual code by them: as
/// Hyper-V's root partition it calls a page that its host fills, and as any Hyper-V guest it hands over its
/// registers at a panic.
pub fn names_only_the_board(page: &CpuidPage) -> bool {
    page.functions.iter().all(|&CpuidFunction { leaf, eax, ebx, ecx, edx, .. }| {
        let is_processors = leaf & 0x7fff_0000 == 0;
        let board = HYPERVISOR_LEAVES.get(leaf.wrapping_sub(HYPERVISOR_LEAF) as usize);
        is_processors || board == Some(&[eax, ebx, ecx, edx])
    })
}
