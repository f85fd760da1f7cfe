//! Reads tar headers as Go's reader does, since that is what images are made for.
//!
//! The `tar` crate reads extensions of any size into memory, breaks a binary attribute at each line feed, and does
//! not know PAX's sparse files.

mod fields;
mod sparse;

pub use sparse::Contents;

use crate::limits::{Budget, quoted};
use crate::store::Extent;
use crate::tree::{self, Kind, Node};
use anyhow::{Context, Result, bail, ensure};
use fields::{Block, MAX_EXTENSION, Records, SIZE, text};
use std::collections::BTreeMap;
use std::io::Read;

/// What an entry is.
pub enum Item {
    /// If it is a regular file, its extent has a size and no place yet.
    Node(Node),
    /// With the clean path of its target.
    HardLink(Vec<u8>),
}

/// An entry's headers. Its data follows them in the archive.
pub struct Entry {
    /// A clean path.
    pub path: Vec<u8>,
    pub item: Item,
    /// The bytes of data in the archive, without padding.
    pub stored: u64,
    /// Where in a sparse file they belong.
    pub pieces: Option<Vec<Extent>>,
}

impl Entry {
    /// The bytes between its data and the next header.
    pub fn padding(&self) -> u64 {
        self.stored.wrapping_neg() % SIZE as u64
    }
}

/// Whether a file that starts like this is an archive.
pub fn is_archive(start: &[u8]) -> bool {
    start.first_chunk().is_some_and(|block| Block(*block).has_checksum())
}

/// Reads up to the data of the next entry, if there is one.
pub fn next(from: &mut impl Read, budget: &Budget) -> Result<Option<Entry>> {
    let mut records = Records::default();
    let mut long_name = None;
    let mut long_target = None;
    loop {
        let Some(block) = Block::header(from)? else { return Ok(None) };
        budget.data(SIZE as u64)?;
        match block.kind() {
            b'x' => records = Records::parse(&extension(&block, from, budget)?)?,
            b'L' => long_name = Some(text(&extension(&block, from, budget)?).to_vec()),
            b'K' => long_target = Some(text(&extension(&block, from, budget)?).to_vec()),
            // Global records and the volume's label.
            b'g' | b'V' => drop(extension(&block, from, budget)?),
            _ => {
                let recorded = |key| records.get(key).map(<[u8]>::to_vec);
                let name = recorded("GNU.sparse.name").or(long_name).or(recorded("path"));
                let name = name.unwrap_or_else(|| block.name());
                let target = long_target.or(recorded("linkpath")).unwrap_or_else(|| block.target().into());
                let entry = entry(&block, &records, &name, &target, from, budget);
                return entry.map(Some).with_context(|| quoted(name));
            }
        }
    }
}

fn extension(block: &Block, from: &mut impl Read, budget: &Budget) -> Result<Vec<u8>> {
    let size: usize = block.number(fields::FILE_SIZE)?;
    ensure!(size <= MAX_EXTENSION, "an extended header has more than {} MiB", MAX_EXTENSION >> 20);
    let mut bytes = vec![0; size.next_multiple_of(SIZE)];
    budget.data(bytes.len() as u64)?;
    from.read_exact(&mut bytes).context("cannot read an extended header")?;
    bytes.truncate(size);
    Ok(bytes)
}

fn entry(
    block: &Block,
    records: &Records,
    name: &[u8],
    target: &[u8],
    from: &mut impl Read,
    budget: &Budget,
) -> Result<Entry> {
    let path = tree::clean(name)?;
    let number = |key, field| records.number(key)?.map_or_else(|| block.number::<u64>(field), Ok);
    let device = || tree::device(block.number(fields::MAJOR)?, block.number(fields::MINOR)?);
    let mut stored = 0;
    let mut pieces = None;
    let kind = match block.kind() {
        0 if name.ends_with(b"/") => Kind::Folder,
        0 | b'0' | b'7' | b'S' => {
            stored = number("size", fields::FILE_SIZE)?;
            let map = sparse::map(block, records, from, &mut stored, budget)?;
            let size = map.as_ref().map_or(stored, |map| map.size);
            pieces = map.map(|map| map.pieces);
            Kind::File(Extent { offset: 0, size })
        }
        b'1' => {
            budget.entry(path.len() + target.len())?;
            return Ok(Entry { path, item: Item::HardLink(tree::clean(target)?), stored, pieces });
        }
        b'2' => Kind::symlink(target)?,
        b'3' => Kind::CharacterDevice(device()?),
        b'4' => Kind::BlockDevice(device()?),
        b'5' => Kind::Folder,
        b'6' => Kind::Fifo,
        other => bail!("it has the unknown type {}", quoted([other])),
    };
    let owner = |key, field| {
        let id = number(key, field)?;
        u32::try_from(id)
            .ok()
            .filter(|&id| id != u32::MAX)
            .with_context(|| format!("Linux has no {key} {id}"))
    };
    let xattrs = records.all().filter_map(|(key, value)| Some((key.strip_prefix(b"SCHILY.xattr.")?, value)));
    let mode: u64 = if matches!(kind, Kind::Symlink(_)) { 0o777 } else { block.number(fields::MODE)? };
    let node = Node {
        kind,
        permissions: (mode & 0o7777) as u16,
        uid: owner("uid", fields::UID)?,
        gid: owner("gid", fields::GID)?,
        mtime: match records.get("mtime") {
            Some(time) => fields::time(time).with_context(|| format!("{} is no time", quoted(time)))?,
            None => (block.number(fields::MTIME)?, 0),
        },
        xattrs: tree::xattrs(BTreeMap::from_iter(xattrs.map(|(key, value)| (key.into(), value.into()))))?,
    };
    budget.entry(path.len() + node.weight())?;
    Ok(Entry { path, item: Item::Node(node), stored, pieces })
}
