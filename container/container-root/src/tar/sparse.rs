//! GNU's four ways to store a file without its holes.

use super::fields::{Block, MAX_EXTENSION, Records, SIZE, decimal};
use crate::limits::Budget;
use crate::store::Extent;
use anyhow::{Context, Result, ensure};
use std::io::{self, Read};

const MALFORMED: &str = "its map of holes is malformed";
const TOO_LONG: &str = "its map of holes has more than 1 MiB";

pub struct Map {
    /// With the holes.
    pub size: u64,
    /// What is not a hole, in order.
    pub pieces: Vec<Extent>,
}

/// Reads the map of a sparse file. If that is a part of the data, it is taken off `stored`.
pub fn map(
    header: &Block,
    records: &Records,
    from: &mut impl Read,
    stored: &mut u64,
    budget: &Budget,
) -> Result<Option<Map>> {
    let mut blocks = 0;
    let mut next_block = || {
        blocks += 1;
        ensure!(blocks * SIZE <= MAX_EXTENSION, TOO_LONG);
        budget.data(SIZE as u64)?;
        Block::read(from)
    };
    let recorded_size = records.number("GNU.sparse.realsize")?.or(records.number("GNU.sparse.size")?);
    let (size, numbers) = match recorded_size {
        _ if header.kind() == b'S' => (header.number(483..495)?, in_headers(header, next_block)?),
        None => return Ok(None),
        Some(size) if records.get("GNU.sparse.major") == Some(b"1") => {
            let numbers = in_data(&mut next_block)?;
            *stored = stored.checked_sub((blocks * SIZE) as u64).context(MALFORMED)?;
            (size, numbers)
        }
        Some(size) => (size, in_records(records)?),
    };
    let (pairs, odd) = numbers.as_chunks();
    let pieces = Vec::from_iter(pairs.iter().map(|&[offset, size]| Extent { offset, size }));
    let mut end = 0;
    for piece in &pieces {
        ensure!((end..=size).contains(&piece.offset) && piece.size <= size - piece.offset, MALFORMED);
        end = piece.offset + piece.size;
    }
    ensure!(odd.is_empty() && pieces.iter().map(|piece| piece.size).sum::<u64>() == *stored, MALFORMED);
    Ok(Some(Map { size, pieces }))
}

/// The old form: 4 pairs in the header and 21 in each further block, each time followed by a flag for more.
fn in_headers(header: &Block, mut next_block: impl FnMut() -> Result<Block>) -> Result<Vec<u64>> {
    let mut numbers = Vec::new();
    let mut take = |block: &Block, start: usize, pairs: usize| -> Result<bool> {
        for at in (start..).step_by(24).take(pairs).take_while(|&at| block.0[at] != 0) {
            numbers.extend([block.number::<u64>(at..at + 12)?, block.number(at + 12..at + 24)?]);
        }
        Ok(block.0[start + 24 * pairs] != 0)
    };
    let mut more = take(header, 386, 4)?;
    while more {
        more = take(&next_block()?, 0, 21)?;
    }
    Ok(numbers)
}

/// Versions 0.0 and 0.1: a record for each number, or one for all.
fn in_records(records: &Records) -> Result<Vec<u64>> {
    let keys = [&b"GNU.sparse.offset"[..], b"GNU.sparse.numbytes", b"GNU.sparse.map"];
    let lists = records.all().filter(|(key, list)| keys.contains(key) && !list.is_empty());
    lists.flat_map(|(_, list)| list.split(|&byte| byte == b',')).map(decimal).collect()
}

/// Version 1.0: lines before the data, of which the first counts the pairs.
fn in_data(mut next_block: impl FnMut() -> Result<Block>) -> Result<Vec<u64>> {
    let mut numbers = Vec::new();
    let mut line = Vec::new();
    loop {
        for byte in next_block()?.0 {
            if byte != b'\n' {
                line.push(byte);
                continue;
            }
            numbers.push(decimal(&line).context(MALFORMED)?);
            line.clear();
            if numbers[0].checked_mul(2) == Some(numbers.len() as u64 - 1) {
                return Ok(numbers.split_off(1));
            }
        }
    }
}

/// A sparse file's bytes, and then zeros without end.
pub struct Contents<'a, R> {
    data: R,
    pieces: &'a [Extent],
    position: u64,
}

impl<'a, R> Contents<'a, R> {
    pub fn new(data: R, pieces: &'a [Extent]) -> Self {
        Self { data, pieces, position: 0 }
    }
}

impl<R: Read> Read for Contents<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.pieces.first().is_some_and(|piece| piece.offset + piece.size <= self.position) {
            self.pieces = &self.pieces[1..];
        }
        let next = self.pieces.first().unwrap_or(&Extent { offset: u64::MAX, size: 0 });
        let room = buffer.len() as u64;
        let count = if self.position < next.offset {
            let count = room.min(next.offset - self.position) as usize;
            buffer[..count].fill(0);
            count
        } else {
            self.data.read(&mut buffer[..room.min(next.offset + next.size - self.position) as usize])?
        };
        self.position += count as u64;
        Ok(count)
    }
}
