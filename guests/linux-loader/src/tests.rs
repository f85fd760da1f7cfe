//! The machines that L1 may offer, honest or not.

use crate::{
    Machine, Settings, Table, UNIT, UnacceptedTable, describe, names_only_the_board, write_unaccepted,
};
use core::ops::Range;
use nested_guest_abi::board::{DEVICE_BASE, HIGH_RAM, HYPERVISOR_LEAF, HYPERVISOR_LEAVES, MAX_CPUS};
use nested_guest_abi::dedicated::Dedication;
use snp_abi::Gpa;
use snp_abi::cpuid::{CpuidFunction, CpuidPage};
use snp_abi::nested::{MemoryMapPage, WindowRange};
use zerocopy::{FromZeros, transmute, transmute_ref};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const SLICE: Range<u64> = 0x3_0000..0x4_0000;
const MAIN: Range<u64> = GIB..GIB + 128 * MIB;

fn settings(keyed: bool) -> Settings {
    Settings { keyed: keyed.into(), launched: 20 * UNIT, needed: 126 * MIB, ..Settings::new_zeroed() }
}

fn map(window: &[Range<u64>]) -> MemoryMapPage {
    let mut map =
        MemoryMapPage { tag: MemoryMapPage::TAG, version: MemoryMapPage::VERSION, ..Default::default() };
    map.range_count = window.len() as u32;
    for (slot, range) in map.ranges.iter_mut().zip(window) {
        *slot = WindowRange { start: Gpa(range.start), pages: (range.end - range.start) >> 12 };
    }
    map
}

fn vmpl(window: &[Range<u64>], cpus: u32) -> Option<Machine> {
    Machine::new(MAIN.start, &settings(false), &transmute!(map(window)), cpus)
}

/// Each entry is a first page, a number of pages and a type.
fn keyed(entries: &[[u64; 3]]) -> Option<Machine> {
    let mut page = [0u64; 512];
    page[..entries.len() * 3].copy_from_slice(entries.as_flattened());
    Machine::new(UNIT, &settings(true), transmute_ref!(&page), 1)
}

fn ram(range: Range<u64>) -> [u64; 3] {
    [range.start >> 12, (range.end - range.start) >> 12, 0]
}

#[test]
fn linux_is_to_validate_all_of_its_ram_but_what_was_launched() {
    let top = HIGH_RAM.end - 64 * MIB..HIGH_RAM.end;
    let tiny = 2 * GIB..2 * GIB + UNIT;
    let machine = vmpl(&[SLICE, MAIN, tiny, 4 * GIB..12 * GIB, top.clone()], 8).unwrap();
    let mut table = UnacceptedTable::new_zeroed();
    write_unaccepted(&machine, &mut table);
    let is_set = |unit: &u64| table.bitmap[*unit as usize / 64] >> (unit % 64) & 1 == 1;
    let listed = (0..table.bitmap_size * 8).filter(is_set).map(|unit| table.start + unit * UNIT);
    let expected = [MAIN.start + 20 * UNIT..MAIN.end, 4 * GIB..12 * GIB, top];
    assert!(listed.eq(expected.into_iter().flat_map(|range| range.step_by(UNIT as usize))));
    assert!(table.start + table.bitmap_size * 8 * UNIT > HIGH_RAM.end);
}

#[test]
fn the_largest_machine_fits_its_pages() {
    let further = (4..18).map(|index| index * GIB..index * GIB + 8 * MIB);
    let machine = vmpl(&Vec::from_iter([SLICE, MAIN].into_iter().chain(further)), MAX_CPUS.into()).unwrap();
    let mut e820_entries = 0;
    describe(&machine, |table, page| {
        if table == Table::BootParams {
            e820_entries = page[0x1e8];
        }
    });
    assert_eq!(e820_entries, 17);
}

#[test]
fn a_window_or_a_count_that_does_not_suit_the_image_is_refused() {
    assert!(vmpl(&[SLICE, MAIN], 1).is_some());
    for cpus in [0, 33, 257] {
        assert_eq!(vmpl(&[SLICE, MAIN], cpus), None);
    }
    for window in [
        &[MAIN][..],
        &[SLICE],
        &[0..0x1_0000, MAIN],
        &[0x8_0000..0x9_0000, MAIN],
        &[0x3_1000..0x4_1000, MAIN],
        &[0x3_0000..0x3_f000, MAIN],
        &[SLICE, 0x5_0000..0x6_0000, MAIN],
        &[SLICE, MAIN.start - UNIT..MAIN.end],
        &[SLICE, MAIN.start..MAIN.end - 2 * UNIT, 4 * GIB..5 * GIB],
        &[SLICE, MAIN.start..MAIN.end + 0x1000],
        &[SLICE, MAIN, 3 * GIB..DEVICE_BASE + UNIT],
        &[SLICE, MAIN, 4 * GIB - UNIT..5 * GIB],
        &[SLICE, MAIN, 4 * GIB..HIGH_RAM.end + UNIT],
    ] {
        assert_eq!(vmpl(window, 1), None, "{window:x?}");
    }
    let unplaced = MemoryMapPage { version: MemoryMapPage::RELOCATABLE, ..map(&[SLICE, MAIN]) };
    assert_eq!(Machine::new(MAIN.start, &settings(false), transmute_ref!(&unplaced), 1), None);
}

#[test]
fn a_keyed_guests_map_must_be_ram_from_zero_in_ascending_order() {
    let low = ram(0..2 * GIB);
    assert_eq!(keyed(&[low, ram(4 * GIB..10 * GIB)]).unwrap().ram, [2 * UNIT..2 * GIB, 4 * GIB..10 * GIB]);
    let endless = Vec::from_iter([low].into_iter().chain((4..20).map(|at| ram(at * GIB..at * GIB + UNIT))));
    for entries in [
        &[][..],
        &[ram(0..126 * MIB)],
        &[ram(0..MIB)],
        &[ram(UNIT..GIB)],
        &[low, ram(0..GIB)],
        &[low, ram(GIB..3 * GIB)],
        &[low, ram(6 * GIB..7 * GIB), ram(4 * GIB..5 * GIB)],
        &[ram(0..4 * GIB)],
        &[low, [1 << 20, u64::MAX, 0]],
        &[low, [1 << 52 | 1 << 20, 4096, 0]],
        &[low, [1 << 20, 4096, 1]],
        &endless,
    ] {
        assert_eq!(keyed(entries), None, "{entries:x?}");
    }
}

#[test]
fn no_slot_of_the_cpuid_page_may_name_another_hypervisor() {
    let with = |leaf, [eax, ebx, ecx, edx]: [u32; 4]| {
        let mut page = CpuidPage::default();
        page.functions[63] = CpuidFunction { leaf, eax, ebx, ecx, edx, ..Default::default() };
        names_only_the_board(&page)
    };
    assert!(with(0x8000_001f, [1; 4]) && with(HYPERVISOR_LEAF + 1, HYPERVISOR_LEAVES[1]));
    assert!(!with(HYPERVISOR_LEAF, HYPERVISOR_LEAVES[1]));
    assert!(!with(HYPERVISOR_LEAF + 0x100, HYPERVISOR_LEAVES[0]));
    assert!(!with(0xc000_0000, [0; 4]));
}

#[test]
fn dedicated_vcpus_are_new_ones_and_the_arena_is_none_of_the_guests_memory() {
    const C_BIT: u64 = 1 << 51;
    // Linux does not use so small a range, but it is the guest's all the same.
    let tiny = 2 * GIB..2 * GIB + UNIT;
    let offer = |ids: &[u8], piece: u64, l1_vmpl| {
        let arena = [3 * GIB, MAIN.end, MAIN.start - UNIT, piece];
        let mut dedication = Dedication { cpus: ids.len() as u32, l1_vmpl, arena, ..Dedication::default() };
        dedication.apic_ids[..ids.len()].copy_from_slice(ids);
        vmpl(&[SLICE, MAIN, tiny.clone()], 2).unwrap().dedicated(&dedication, C_BIT)
    };
    let free = 5 * GIB;
    assert!(offer(&[7, 254], free, 1).unwrap().dedication.is_some());
    assert!(offer(&[], MAIN.start, 0).unwrap().dedication.is_none());
    for ids in [&[0][..], &[255], &[3, 3], &[1, 2, 3]] {
        assert_eq!(offer(ids, free, 1), None, "{ids:?}");
    }
    for piece in
        [0, MAIN.start, MAIN.end - UNIT, tiny.start, free + 4096, C_BIT | MAIN.start, 0u64.wrapping_sub(UNIT)]
    {
        assert_eq!(offer(&[1], piece, 1), None, "{piece:#x}");
    }
    assert_eq!([0, 3].map(|l1_vmpl| offer(&[1], free, l1_vmpl)), [None, None]);
    let too_many = Dedication { cpus: u32::MAX, ..Dedication::default() };
    assert_eq!(vmpl(&[SLICE, MAIN], 2).unwrap().dedicated(&too_many, C_BIT), None);
}

#[test]
fn the_tables_have_room_for_the_most_dedicated_vcpus() {
    let apic_ids = core::array::from_fn(|index| 254 - index as u8);
    let dedication = Dedication { cpus: MAX_CPUS.into(), l1_vmpl: 2, apic_ids, arena: [3 * GIB; _] };
    let machine = vmpl(&[SLICE, MAIN], MAX_CPUS.into()).unwrap().dedicated(&dedication, 1 << 51).unwrap();
    let page = crate::acpi::page(&machine);
    for name in [b"FACP", b"APIC", b"DSDT"] {
        let start = page.windows(4).position(|bytes| bytes == name).unwrap();
        let length = u32::from_le_bytes(page[start + 4..][..4].try_into().unwrap()) as usize;
        assert_eq!(page[start..][..length].iter().fold(0, |sum: u8, byte| sum.wrapping_add(*byte)), 0);
    }
}
