//! Appends dm-verity's superblock and hash tree to a file system, as `veritysetup format --salt=-` would.

use crate::store::{BLOCK, CHUNK, is_zero};
use sha2::{Digest, Sha256};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const HASH_SIZE: u64 = 32;

/// Returns the root hash of the first `blocks` blocks of `file`.
pub fn append(file: &File, blocks: u64) -> io::Result<[u8; 32]> {
    let mut levels = Vec::new();
    let mut count = blocks;
    while count > 1 {
        count = count.div_ceil(BLOCK / HASH_SIZE);
        levels.push(count);
    }
    let end = blocks + 1 + levels.iter().sum::<u64>();
    file.set_len(end * BLOCK)?;
    file.write_all_at(&superblock(blocks), blocks * BLOCK)?;

    // The level that hashes the data lies last, and the top one first.
    let mut below = 0..blocks;
    let mut start = end;
    for count in levels {
        start -= count;
        hash_blocks(file, below.start * BLOCK, (below.end - below.start) * BLOCK, start * BLOCK)?;
        below = start..start + count;
    }
    let mut top = [0; BLOCK as usize];
    file.read_exact_at(&mut top, below.start * BLOCK)?;
    Ok(Sha256::digest(top).into())
}

fn hash_blocks(file: &File, from: u64, size: u64, to: u64) -> io::Result<()> {
    let of_zeros = Sha256::digest([0; BLOCK as usize]);
    let hash =
        |block: &[u8]| -> [u8; 32] { if is_zero(block) { of_zeros } else { Sha256::digest(block) }.into() };
    let mut buffer = vec![0; CHUNK];
    for done in (0..size).step_by(CHUNK) {
        let chunk = &mut buffer[..CHUNK.min((size - done) as usize)];
        file.read_exact_at(chunk, from + done)?;
        let hashes = Vec::from_iter(chunk.chunks(BLOCK as usize).map(hash));
        file.write_all_at(hashes.as_flattened(), to + done / BLOCK * HASH_SIZE)?;
    }
    Ok(())
}

/// The rest is zeros, which means no salt.
fn superblock(blocks: u64) -> Vec<u8> {
    let version = 1_u32.to_le_bytes();
    let hash_format = 1_u32.to_le_bytes();
    let uuid = [0; 16];
    let mut algorithm = [0; 32];
    algorithm[..6].copy_from_slice(b"sha256");
    let block_size = (BLOCK as u32).to_le_bytes();
    [
        &b"verity\0\0"[..],
        &version,
        &hash_format,
        &uuid,
        &algorithm,
        &block_size,
        &block_size,
        &blocks.to_le_bytes(),
    ]
    .concat()
}
