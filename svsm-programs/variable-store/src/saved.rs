//! The stored form of the non-volatile variables: a header, and then a record for each.

use crate::name;
use alloc::vec::Vec;
use core::mem;
use snp_abi::program::MAX_STATE;
use virtfw_libefi::efivar::types::{EfiVar, EfiVarId};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: [u8; 8] = *b"NSVSMVAR";
const VERSION: u32 = 1;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U32,
    /// 1 if the image that wrote it has Secure Boot, or else 0.
    secure_boot: U32,
}

/// The name follows, and then the data.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RecordHeader {
    guid: [u8; 16],
    attributes: U32,
    name_size: U32,
    data_size: U32,
}

struct Record<'a> {
    header: RecordHeader,
    name: &'a [u8],
    data: &'a [u8],
}

impl<'a> Record<'a> {
    /// The first one in `bytes`, and what follows it.
    fn split(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (header, rest) = RecordHeader::read_from_prefix(bytes).ok()?;
        let (name, rest) = rest.split_at_checked(header.name_size.get() as usize)?;
        let (data, rest) = rest.split_at_checked(header.data_size.get() as usize)?;
        Some((Self { header, name, data }, rest))
    }
}

/// What a state holds.
#[derive(Default)]
pub struct Contents {
    pub secure_boot: bool,
    pub variables: Vec<EfiVar>,
}

impl Contents {
    /// An empty state is a new store's.
    pub fn parse(state: &[u8]) -> Option<Self> {
        if state.is_empty() {
            return Some(Self::default());
        }
        let (header, mut rest) = Header::read_from_prefix(state).ok()?;
        if header.magic != MAGIC || header.version != VERSION || header.secure_boot > 1 {
            return None;
        }
        let mut variables = Vec::<EfiVar>::new();
        while !rest.is_empty() {
            let (Record { header, name, data }, after) = Record::split(rest)?;
            let id = name::parse(header.guid, name).filter(|id| name::size(id) == name.len())?;
            if data.is_empty() || variables.iter().any(|earlier| **earlier == id) {
                return None;
            }
            variables.push(EfiVar::new_from_slice(id, header.attributes.get().into(), data));
            rest = after;
        }
        Some(Self { secure_boot: header.secure_boot == 1, variables })
    }
}

/// The state, kept up to date write by write. It thus has only what L1 wrote, and nothing that a start derives.
pub struct Saved {
    bytes: Vec<u8>,
    changed: bool,
}

impl Saved {
    /// Without any variable.
    pub fn new(secure_boot: bool) -> Self {
        let header =
            Header { magic: MAGIC, version: VERSION.into(), secure_boot: U32::new(secure_boot.into()) };
        let mut bytes = Vec::with_capacity(MAX_STATE);
        bytes.extend(header.as_bytes());
        Self { bytes, changed: true }
    }

    /// Adds a variable that it does not have.
    pub fn add(&mut self, variable: &EfiVar) {
        let header = RecordHeader {
            guid: variable.guid().to_bytes(),
            attributes: variable.attr().into_bits().into(),
            name_size: U32::new(name::size(variable) as u32),
            data_size: U32::new(variable.data().len() as u32),
        };
        self.bytes.extend_from_slice(header.as_bytes());
        self.bytes.extend(name::bytes(variable));
        self.bytes.extend_from_slice(variable.data());
        self.changed = true;
    }

    /// Removes a variable, if it has it.
    pub fn remove(&mut self, id: &EfiVarId) {
        let mut start = size_of::<Header>();
        while let Some((record, after)) = self.bytes.get(start..).and_then(Record::split) {
            let end = self.bytes.len() - after.len();
            if record.header.guid == id.guid().to_bytes() && name::bytes(id).eq(record.name.iter().copied()) {
                self.bytes.drain(start..end);
                self.changed = true;
                return;
            }
            start = end;
        }
    }

    /// All of it, if it has changed since the last call.
    pub fn take_changed(&mut self) -> Option<&[u8]> {
        mem::take(&mut self.changed).then_some(&self.bytes)
    }
}
