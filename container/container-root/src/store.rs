//! Files' contents, which are kept in the output from the moment they are read.

use anyhow::{Context, Result, ensure};
use container_abi::Root;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

/// The size of a block of the root.
pub const BLOCK: u64 = Root::BLOCK_SIZE;
/// How much is read or written at once.
pub const CHUNK: usize = 256 << 10;

/// A run of bytes in a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Extent {
    pub offset: u64,
    pub size: u64,
}

/// Reads an extent, without moving the file's position.
pub struct Section<'a> {
    pub file: &'a File,
    /// What is still to be read.
    pub rest: Extent,
}

impl Section<'_> {
    /// Passes over `size` bytes, or over all if there are fewer.
    pub fn skip(&mut self, size: u64) {
        let size = size.min(self.rest.size);
        self.rest = Extent { offset: self.rest.offset + size, size: self.rest.size - size };
    }
}

impl Read for Section<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.rest.size.min(buffer.len() as u64) as usize;
        let count = self.file.read_at(&mut buffer[..wanted], self.rest.offset)?;
        self.skip(count as u64);
        Ok(count)
    }
}

/// The output, while contents are added to it. Each starts a block, and block 0 is left for the superblock.
pub struct Store<'a> {
    pub file: &'a File,
    end: u64,
    buffer: Vec<u8>,
}

/// Whether all the bytes are zero.
pub fn is_zero(bytes: &[u8]) -> bool {
    static ZEROS: [u8; BLOCK as usize] = [0; _];
    bytes.chunks(ZEROS.len()).all(|block| *block == ZEROS[..block.len()])
}

impl<'a> Store<'a> {
    pub fn new(file: &'a File) -> Self {
        Self { file, end: BLOCK, buffer: Vec::with_capacity(CHUNK) }
    }

    /// Adds all of `contents`, and tells `count` of each piece first. Long runs of zeros become holes.
    pub fn add_all(&mut self, mut contents: impl Read, count: impl Fn(u64) -> Result<()>) -> Result<Extent> {
        let mut extent = Extent { offset: self.end, size: 0 };
        loop {
            self.buffer.clear();
            let size = contents.by_ref().take(CHUNK as u64).read_to_end(&mut self.buffer)?;
            count(size as u64)?;
            if !is_zero(&self.buffer) {
                let offset = extent.offset + extent.size;
                self.file.write_all_at(&self.buffer, offset).context("cannot write the root")?;
            } else if size > 0 {
                self.file
                    .set_len(extent.offset + extent.size + size as u64)
                    .context("cannot write the root")?;
            }
            extent.size += size as u64;
            if size < CHUNK {
                self.end += extent.size.next_multiple_of(BLOCK);
                return Ok(extent);
            }
        }
    }

    /// Adds exactly `size` bytes, which the caller has counted.
    pub fn add(&mut self, contents: impl Read, size: u64) -> Result<Extent> {
        let extent = self.add_all(contents.take(size), |_| Ok(()))?;
        ensure!(extent.size == size, "it ends after {} of its {size} bytes", extent.size);
        Ok(extent)
    }

    /// Takes back what was added last.
    pub fn undo(&mut self, last: Extent) -> io::Result<()> {
        self.end = last.offset;
        self.file.set_len(self.end)
    }

    /// Moves the `live` extents down over all others, and cuts the file off behind them.
    ///
    /// Returns the block at which each then starts, and the number of blocks.
    pub fn compact(mut self, live: BTreeSet<Extent>) -> io::Result<(BTreeMap<Extent, u64>, u64)> {
        self.file.set_len(self.end)?;
        self.buffer.resize(2 * CHUNK, 0);
        let mut places = BTreeMap::new();
        let mut end = BLOCK;
        for extent in live {
            let size = extent.size.next_multiple_of(BLOCK);
            if extent.offset != end {
                for done in (0..size).step_by(CHUNK) {
                    self.copy(extent.offset + done, end + done, CHUNK.min((size - done) as usize))?;
                }
            }
            places.insert(extent, end / BLOCK);
            end += size;
        }
        self.file.set_len(end)?;
        Ok((places, end / BLOCK))
    }

    /// Leaves a hole alone if it is to hold zeros.
    fn copy(&mut self, from: u64, to: u64, size: usize) -> io::Result<()> {
        let (new, old) = self.buffer[..2 * size].split_at_mut(size);
        self.file.read_exact_at(new, from)?;
        if is_zero(new) {
            self.file.read_exact_at(old, to)?;
            if is_zero(old) {
                return Ok(());
            }
        }
        self.file.write_all_at(new, to)
    }
}
