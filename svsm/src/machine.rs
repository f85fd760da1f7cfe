//! The host's description of the machine. None of it is measured or trusted.

use alloc::vec::Vec;
use core::ops::Range;
use snp_abi::{Gpa, PAGE_SIZE, Page};
use zerocopy::FromBytes;

/// RAM must end at or below 64 TiB, the size of the kernel's window on guest memory.
pub const ADDRESS_LIMIT: u64 = 1 << 46;

/// `IGVM_VHS_MEMORY_MAP_ENTRY`: the first page, the number of pages, and the type in the low 16 bits.
type MapEntry = [u64; 3];
const TYPE_MEMORY: u16 = 0;

/// The RAM in an IGVM memory map, which ends at its first empty entry.
pub fn ram(memory_map: &Page) -> Result<Vec<Range<Gpa>>, &'static str> {
    let address = |page: u64| {
        let address = page.checked_mul(PAGE_SIZE as u64).filter(|address| *address <= ADDRESS_LIMIT);
        address.map(Gpa).ok_or("the memory map reaches beyond 64 TiB")
    };
    let ram: Vec<_> = (memory_map.chunks_exact(size_of::<MapEntry>()))
        .filter_map(|entry| MapEntry::read_from_bytes(entry).ok())
        .take_while(|[_, pages, _]| *pages != 0)
        .filter(|[_, _, kind]| *kind as u16 == TYPE_MEMORY)
        .map(|[first, pages, _]| Ok(address(first)?..address(first.saturating_add(pages))?))
        .collect::<Result<_, &str>>()?;
    if ram.is_empty() { Err("the memory map has no RAM") } else { Ok(ram) }
}

/// The ids in the GHCB's APIC ID list. The first is the boot CPU's.
pub fn apic_ids(list: &Page, vcpu_count: u32) -> Result<Vec<u32>, &'static str> {
    let mut words = list.as_chunks().0.iter().copied().map(u32::from_le_bytes);
    if vcpu_count == 0 || words.next() != Some(vcpu_count) {
        return Err("the APIC ID list does not match the number of vCPUs");
    }
    let ids: Vec<_> = words.take(vcpu_count as usize).collect();
    if ids.len() != vcpu_count as usize {
        return Err("there are more than 1023 vCPUs");
    }
    if ids.iter().enumerate().any(|(index, id)| ids[..index].contains(id)) {
        return Err("two vCPUs have the same APIC ID");
    }
    Ok(ids)
}
