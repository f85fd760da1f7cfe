//! UEFI's signature lists, which are the values of Secure Boot's keys.
//!
//! `virtfw-libefi`'s reader panics on a list that is cut short, and its merge drops all kinds but two.

use alloc::vec::Vec;
use core::slice::ChunksExact;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Each entry starts with its owner's GUID.
const OWNER_SIZE: usize = 16;

/// EFI_SIGNATURE_LIST.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    kind: [u8; 16],
    list_size: U32,
    /// Zero for every kind that UEFI defines.
    header_size: U32,
    entry_size: U32,
}

/// One or more entries of one kind and size.
pub struct List<'a> {
    header: Header,
    entries: ChunksExact<'a, u8>,
}

/// The lists in a value, if it consists of nothing else.
pub fn parse(mut value: &[u8]) -> Option<Vec<List<'_>>> {
    let mut lists = Vec::new();
    while !value.is_empty() {
        let (header, _) = Header::read_from_prefix(value).ok()?;
        let (list, rest) = value.split_at_checked(header.list_size.get() as usize)?;
        let entries = list.get(size_of::<Header>()..).filter(|entries| !entries.is_empty())?;
        let size = header.entry_size.get() as usize;
        if header.header_size != 0 || size <= OWNER_SIZE || !entries.len().is_multiple_of(size) {
            return None;
        }
        lists.push(List { header, entries: entries.chunks_exact(size) });
        value = rest;
    }
    Some(lists)
}

/// The entries in all of the lists.
pub fn count(lists: &[List]) -> usize {
    lists.iter().map(|list| list.entries.len()).sum()
}

/// The lists of `added`, without the entries that `old` has: what an append adds to a key.
pub fn not_in(old: &[u8], added: &[u8]) -> Option<Vec<u8>> {
    let old = parse(old)?;
    let mut value = Vec::with_capacity(added.len());
    for List { mut header, entries } in parse(added)? {
        let known = old.iter().filter(|list| list.header.kind == header.kind);
        let known = known.flat_map(|list| list.entries.clone());
        let new = Vec::from_iter(entries.filter(|entry| !known.clone().any(|known| known == *entry)));
        if !new.is_empty() {
            header.list_size = U32::new(size_of::<Header>() as u32) + header.entry_size * new.len() as u32;
            value.extend(header.as_bytes());
            value.extend(new.into_iter().flatten());
        }
    }
    Some(value)
}
