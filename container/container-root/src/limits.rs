//! How much a source may ask of the builder, and how messages quote it.

use anyhow::{Result, ensure};
use std::cell::Cell;
use std::io::{self, Read};

/// Linux's limit on a path or a link's target, in bytes.
pub const MAX_PATH: usize = 4095;
/// Linux's limit on one name.
pub const MAX_NAME: usize = 255;
/// Linux's limit on the symbolic links in one path.
pub const MAX_LINKS: usize = 40;
/// Of a manifest, an index, a configuration, `/etc/passwd` or `/etc/group`.
pub const MAX_DOCUMENT: u64 = 16 << 20;

const MAX_ENTRIES: u64 = 2_000_000;
const MAX_METADATA: u64 = 512 << 20;
const MAX_STEPS: u64 = 100_000_000;
const MAX_DATA: u64 = 128 << 30;
/// An image may unpack to this much, and to [`MAX_RATIO`] times its stored size besides.
const FREE_DATA: u64 = 4 << 30;
const MAX_RATIO: u64 = 100;

/// What one build has used. Deleting a file gives nothing back, so this bounds time as well as space.
#[derive(Default)]
pub struct Budget {
    entries: Cell<u64>,
    metadata: Cell<u64>,
    steps: Cell<u64>,
    data: Cell<u64>,
    stored: Cell<Option<u64>>,
    /// The bytes of layers that have been read, as they are stored and as they expand.
    packed: Cell<u64>,
    expanded: Cell<u64>,
}

fn add(counter: &Cell<u64>, amount: u64) -> u64 {
    counter.set(counter.get().saturating_add(amount));
    counter.get()
}

impl Budget {
    /// Notes that all the data comes out of no more than `size` stored bytes.
    pub fn stored_in(&self, size: u64) {
        self.stored.set(Some(size.min(self.stored.get().unwrap_or(size))));
    }

    /// Counts one entry, and the bytes of names and attributes that it keeps in memory.
    pub fn entry(&self, metadata: usize) -> Result<()> {
        ensure!(add(&self.entries, 1) <= MAX_ENTRIES, "there are more than {MAX_ENTRIES} entries");
        ensure!(
            add(&self.metadata, metadata as u64) <= MAX_METADATA,
            "names and extended attributes take more than {}",
            amount(MAX_METADATA)
        );
        Ok(())
    }

    /// Counts the lookup of one name.
    pub fn step(&self) -> Result<()> {
        ensure!(add(&self.steps, 1) <= MAX_STEPS, "following the paths takes more than {MAX_STEPS} steps");
        Ok(())
    }

    /// Counts bytes that are about to be unpacked.
    pub fn data(&self, size: u64) -> Result<()> {
        let total = add(&self.data, size);
        ensure!(total <= MAX_DATA, "it unpacks to more than {}", amount(MAX_DATA));
        self.stored.get().map_or(Ok(()), |stored| check_ratio(total, stored))
    }

    /// Counts what is read of a stored layer. Its size is only the manifest's word until it has all come.
    pub fn packed<R>(&self, reader: R) -> Metered<'_, R> {
        Metered { reader, counter: &self.packed, source: None }
    }

    /// Holds what a layer expands to against that.
    pub fn expanded<R>(&self, reader: R) -> Metered<'_, R> {
        Metered { reader, counter: &self.expanded, source: Some(&self.packed) }
    }
}

fn check_ratio(unpacked: u64, stored: u64) -> Result<()> {
    ensure!(
        unpacked.saturating_sub(FREE_DATA) / MAX_RATIO <= stored,
        "it unpacks to more than {} plus {MAX_RATIO} times its own size",
        amount(FREE_DATA)
    );
    Ok(())
}

pub struct Metered<'a, R> {
    reader: R,
    counter: &'a Cell<u64>,
    source: Option<&'a Cell<u64>>,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.reader.read(buffer)?;
        let total = add(self.counter, length as u64);
        self.source.map_or(Ok(()), |source| check_ratio(total, source.get())).map_err(io::Error::other)?;
        Ok(length)
    }
}

/// A size for people, rounded up.
pub fn amount(bytes: u64) -> String {
    match bytes {
        ..0x10_0000 => format!("{} KiB", bytes.div_ceil(1 << 10)),
        _ if bytes.is_multiple_of(1 << 30) => format!("{} GiB", bytes >> 30),
        _ => format!("{} MiB", bytes.div_ceil(1 << 20)),
    }
}

/// The start of someone's text, in quotes and with no control characters.
pub fn quoted(text: impl AsRef<[u8]>) -> String {
    const SHOWN: usize = 200;
    let text = text.as_ref();
    let start = String::from_utf8_lossy(&text[..text.len().min(SHOWN)]);
    format!("{start:?}{}", if text.len() > SHOWN { "…" } else { "" })
}
