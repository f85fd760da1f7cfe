//! EROFS's structures, as Linux defines them in fs/erofs/erofs_fs.h.

use crate::store::BLOCK;
use crate::tree::{Kind, Xattr};
use zerocopy::little_endian::{I64, U16, U32, U64};
use zerocopy::{Immutable, IntoBytes};

pub const SUPERBLOCK_OFFSET: u64 = 1024;
pub const MAGIC: u32 = 0xe0f5_e1e2;
/// An inode's number is its offset among the inodes, in this unit.
pub const SLOT: u64 = 32;
/// The format of an inode of 64 bytes whose data lies in consecutive blocks.
pub const PLAIN: u16 = 1;
/// The same with the data right behind the inode and its attributes, in the same block.
pub const INLINE: u16 = 1 | (2 << 1);

const XATTR_HEADER_SIZE: usize = 12;
const ENTRY_SIZE: usize = 12;

/// The fields that follow are zero: no UUID, no label, and no optional feature.
#[derive(Default, Immutable, IntoBytes)]
#[repr(C)]
pub struct Superblock {
    pub magic: U32,
    pub checksum: U32,
    pub compatible_features: U32,
    pub block_bits: u8,
    pub extension_slots: u8,
    pub top_inode: U16,
    pub inodes: U64,
    pub build_time: [u8; 12],
    pub blocks: U32,
    pub first_inode_block: U32,
}

#[derive(Default, Immutable, IntoBytes)]
#[repr(C)]
pub struct Inode {
    pub format: U16,
    pub xattr_count: U16,
    pub mode: U16,
    pub reserved: U16,
    pub size: U64,
    pub block_or_device: U32,
    pub serial: U32,
    pub uid: U32,
    pub gid: U32,
    pub seconds: I64,
    pub nanoseconds: U32,
    pub links: U32,
    pub unused: [u8; 16],
}

const _: () = assert!(size_of::<Superblock>() == 44 && size_of::<Inode>() == 64);

/// A kind's bits in a mode, and its number in a folder's entry.
pub fn file_type(kind: &Kind) -> (u16, u8) {
    match kind {
        Kind::File(_) => (0o100_000, 1),
        Kind::Folder => (0o040_000, 2),
        Kind::CharacterDevice(_) => (0o020_000, 3),
        Kind::BlockDevice(_) => (0o060_000, 4),
        Kind::Fifo => (0o010_000, 5),
        Kind::Symlink(_) => (0o120_000, 7),
    }
}

/// What follows an inode, and the value of its `xattr_count`.
pub fn xattrs(xattrs: &[Xattr]) -> (Vec<u8>, u16) {
    if xattrs.is_empty() {
        return (Vec::new(), 0);
    }
    let mut bytes = vec![0; XATTR_HEADER_SIZE];
    for Xattr { namespace, name, value } in xattrs {
        bytes.extend([name.len() as u8, *namespace]);
        bytes.extend((value.len() as u16).to_le_bytes());
        bytes.extend(name.iter().chain(value));
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    let count = (bytes.len() - XATTR_HEADER_SIZE) / 4 + 1;
    (bytes, count as u16)
}

pub struct Entry<'a> {
    pub name: &'a [u8],
    pub inode: u64,
    pub file_type: u8,
}

/// A folder's data, from its sorted entries. Each block has a table, and then the names with nothing between them.
pub fn listing(mut entries: &[Entry]) -> Vec<u8> {
    let mut bytes = Vec::new();
    while !entries.is_empty() {
        bytes.resize(bytes.len().next_multiple_of(BLOCK as usize), 0);
        let mut used = 0;
        let fits = |entry: &&Entry| {
            used += ENTRY_SIZE + entry.name.len();
            used <= BLOCK as usize
        };
        let (block, rest) = entries.split_at(entries.iter().take_while(fits).count());
        let mut name_offset = block.len() * ENTRY_SIZE;
        for entry in block {
            bytes.extend(entry.inode.to_le_bytes());
            bytes.extend((name_offset as u16).to_le_bytes());
            bytes.extend([entry.file_type, 0]);
            name_offset += entry.name.len();
        }
        bytes.extend(block.iter().flat_map(|entry| entry.name));
        entries = rest;
    }
    bytes
}
