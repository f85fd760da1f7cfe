//! Where the records are kept: one for each 2 MiB chunk whose pages agree, and a leaf of 512 for the rest.
//!
//! Leaves come from the heap up to a limit, then from pages that L1 deposited. The host can hide those, so
//! a record that cannot be read counts as poisoned, and one that cannot be written poisons its chunk.

use super::{Record, Span, State};
use crate::Platform;
use crate::error::PageError;
use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;
use snp_abi::{Frame, Gpa, PageSize};
use zerocopy::{FromZeros, IntoBytes};

const CHUNK_PAGES: u64 = PageSize::Size2M.pages();
const DEFAULT_HEAP_LEAVES: usize = 8192;

/// The most deposited pages that may lie unused.
const MAX_SPARE: usize = 1024;

type Leaf = [Record; CHUNK_PAGES as usize];

#[derive(Clone, Hash)]
enum Chunk {
    Uniform(Record),
    Heap(Box<Leaf>),
    Deposited(Frame),
}

#[derive(Clone, Hash)]
struct Region {
    first_chunk: u64,
    chunks: Vec<Chunk>,
}

#[derive(Clone, Hash)]
pub struct Table {
    /// Ascending.
    regions: Vec<Region>,
    heap_leaves_left: usize,
    spare: Vec<Frame>,
}

fn index_in_leaf(frame: Frame) -> usize {
    (frame.number() % CHUNK_PAGES) as usize
}

fn address_in_leaf(leaf: Frame, frame: Frame) -> Gpa {
    Gpa(leaf.start().0 | index_in_leaf(frame) as u64)
}

impl Table {
    /// Records the page numbers in `memory` as L1's and invalid, but for those in `hole`.
    pub fn new(
        platform: &dyn Platform,
        mut memory: Vec<Range<u64>>,
        hole: Range<u64>,
    ) -> Result<Self, PageError> {
        memory.retain(|pages| !pages.is_empty());
        memory.sort_unstable_by_key(|pages| pages.start);
        let mut table =
            Self { regions: Vec::new(), heap_leaves_left: DEFAULT_HEAP_LEAVES, spare: Vec::new() };
        table.spare.try_reserve_exact(MAX_SPARE).map_err(|_| PageError::NoMemory)?;
        for pages in memory {
            table.cover(pages.start / CHUNK_PAGES..pages.end.div_ceil(CHUNK_PAGES))?;
            table.fill(platform, pages.start..pages.end.min(hole.start))?;
            table.fill(platform, pages.start.max(hole.end)..pages.end)?;
        }
        Ok(table)
    }

    /// Adds those of `chunks` that lie above all that the table has.
    fn cover(&mut self, chunks: Range<u64>) -> Result<(), PageError> {
        let top =
            self.regions.last().map_or(0, |last| last.first_chunk.saturating_add(last.chunks.len() as u64));
        let mut region = Region { first_chunk: chunks.start.max(top), chunks: Vec::new() };
        let count = chunks.end.saturating_sub(region.first_chunk) as usize;
        if count > 0 {
            region.chunks.try_reserve_exact(count).map_err(|_| PageError::NoMemory)?;
            region.chunks.resize_with(count, || Chunk::Uniform(Record::new(State::Absent)));
            self.regions.try_reserve(1).map_err(|_| PageError::NoMemory)?;
            self.regions.push(region);
        }
        Ok(())
    }

    fn fill(&mut self, platform: &dyn Platform, mut pages: Range<u64>) -> Result<(), PageError> {
        while let Some(frame) = Frame::from_number(pages.start).filter(|_| !pages.is_empty()) {
            let span = Span::largest(frame, pages.end.saturating_sub(pages.start));
            self.reserve(platform, span)?;
            self.set(platform, span, Record::new(State::L1Invalid));
            pages.start = span.end();
        }
        Ok(())
    }

    pub fn limit_heap(&mut self, bytes: usize) {
        self.heap_leaves_left = bytes.checked_div(size_of::<Leaf>()).unwrap_or(0);
    }

    /// The indices of the region and of the chunk in it.
    fn locate(&self, frame: Frame) -> Option<(usize, usize)> {
        let chunk = frame.number() / CHUNK_PAGES;
        let region = self.regions.partition_point(|region| region.first_chunk <= chunk).checked_sub(1)?;
        Some((region, chunk.checked_sub(self.regions.get(region)?.first_chunk)? as usize))
    }

    fn chunk(&self, frame: Frame) -> Option<&Chunk> {
        let (region, chunk) = self.locate(frame)?;
        self.regions.get(region)?.chunks.get(chunk)
    }

    fn chunk_mut(&mut self, frame: Frame) -> Option<&mut Chunk> {
        let (region, chunk) = self.locate(frame)?;
        self.regions.get_mut(region)?.chunks.get_mut(chunk)
    }

    /// The record of every page in `span`, or `None` if they differ.
    pub fn get(&self, platform: &dyn Platform, span: Span) -> Option<Record> {
        match (self.chunk(span.frame), span.size) {
            (None, _) => Some(Record::new(State::Absent)),
            (Some(Chunk::Uniform(record)), _) => Some(*record),
            (Some(_), PageSize::Size2M) => None,
            (Some(Chunk::Heap(leaf)), PageSize::Size4K) => leaf.get(index_in_leaf(span.frame)).copied(),
            (Some(Chunk::Deposited(leaf)), PageSize::Size4K) => {
                let mut record = Record::POISONED;
                let read = platform.read(address_in_leaf(*leaf, span.frame), record.as_mut_bytes());
                Some(read.map_or(Record::POISONED, |()| record))
            }
        }
    }

    /// Makes room for the next [`Self::set`] of `span`.
    pub fn reserve(&mut self, platform: &dyn Platform, span: Span) -> Result<(), PageError> {
        let (Some(&Chunk::Uniform(record)), PageSize::Size4K) = (self.chunk(span.frame), span.size) else {
            return Ok(());
        };
        let left = self.heap_leaves_left.checked_sub(1);
        let chunk = match left.and_then(|left| Some((left, Leaf::new_box_zeroed().ok()?))) {
            Some((left, mut leaf)) => {
                self.heap_leaves_left = left;
                leaf.fill(record);
                Chunk::Heap(leaf)
            }
            None => {
                let page = self.spare.pop().ok_or(PageError::NoMemory)?;
                let leaf: Leaf = [record; CHUNK_PAGES as usize];
                platform.write(page.start(), leaf.as_bytes()).map_err(|_| PageError::NoMemory)?;
                Chunk::Deposited(page)
            }
        };
        self.replace(span.frame, chunk);
        Ok(())
    }

    /// Changes the record, or failing that poisons the whole chunk.
    pub fn set(&mut self, platform: &dyn Platform, span: Span, record: Record) {
        let uniform = match span.size {
            PageSize::Size2M => Ok(true),
            PageSize::Size4K => {
                self.reserve(platform, span).and_then(|()| self.set_in_leaf(platform, span.frame, record))
            }
        };
        match uniform {
            Ok(false) => {}
            Ok(true) => self.replace(span.frame, Chunk::Uniform(record)),
            Err(_) => self.replace(span.frame, Chunk::Uniform(Record::POISONED)),
        }
    }

    /// Returns whether the whole leaf now holds `record`.
    fn set_in_leaf(
        &mut self,
        platform: &dyn Platform,
        frame: Frame,
        record: Record,
    ) -> Result<bool, PageError> {
        let uniform = |leaf: &Leaf| leaf.iter().rev().all(|other| *other == record);
        match self.chunk_mut(frame) {
            Some(Chunk::Heap(leaf)) => {
                *leaf.get_mut(index_in_leaf(frame)).ok_or(PageError::Address)? = record;
                Ok(uniform(leaf))
            }
            Some(Chunk::Deposited(page)) => {
                let mut leaf = Leaf::new_zeroed();
                platform.write(address_in_leaf(*page, frame), record.as_bytes())?;
                platform.read(page.start(), leaf.as_mut_bytes())?;
                Ok(uniform(&leaf))
            }
            Some(Chunk::Uniform(_)) | None => Err(PageError::Address),
        }
    }

    fn replace(&mut self, frame: Frame, chunk: Chunk) {
        match self.chunk_mut(frame).map(|slot| core::mem::replace(slot, chunk)) {
            Some(Chunk::Heap(_)) => self.heap_leaves_left = self.heap_leaves_left.saturating_add(1),
            Some(Chunk::Deposited(page)) => self.add_spare(page),
            Some(Chunk::Uniform(_)) | None => {}
        }
    }

    pub fn has_spare(&self) -> bool {
        !self.spare.is_empty()
    }

    pub fn accepts_spare(&self, pages: u64) -> bool {
        pages <= MAX_SPARE.saturating_sub(self.spare.len()) as u64
    }

    /// A page that finds no room in the list stays the SVSM's, unused.
    pub fn add_spare(&mut self, page: Frame) {
        if self.spare.try_reserve(1).is_ok() {
            self.spare.push(page);
        }
    }

    pub fn take_spare(&mut self) -> Option<Frame> {
        self.spare.pop()
    }
}
