//! Reading the user's files within a limit.

use super::claims::{Identity, Role, claim};
use super::is_standard;
use crate::failure::{Failure, OrBadInput};
use anyhow::{Context, ensure};
use igvm_images::MAX_FILE_SIZE;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::path::Path;

/// Plain OVMF is the largest thing that may stand in an image's place.
const MAX_OTHER_SIZE: u64 = 16 << 20;

/// The path `-` is standard input.
fn open(path: &Path) -> Result<File, Failure> {
    let standard = || io::stdin().as_fd().try_clone_to_owned().map(File::from);
    if is_standard(path) { standard() } else { File::open(path) }.or_cannot("read", path)
}

fn open_as_input(path: &Path) -> Result<File, Failure> {
    let file = open(path)?;
    claim(Identity::of_file(&file.metadata().or_cannot("read", path)?), Role::Input, path)?;
    Ok(file)
}

/// Appends the rest of `file`.
fn read_rest(file: File, mut bytes: Vec<u8>, limit: u64) -> anyhow::Result<Vec<u8>> {
    let too_large = || format!("it is larger than the limit of {limit} bytes");
    let size = file.metadata()?.len();
    ensure!(size <= limit, too_large());
    bytes
        .try_reserve_exact(size as usize)
        .ok()
        .with_context(|| format!("there is no memory for its {size} bytes"))?;
    file.take(limit.saturating_add(1)).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limit, too_large());
    Ok(bytes)
}

/// Reads a file of at most `limit` bytes.
pub fn read(path: &Path, limit: u64) -> Result<Vec<u8>, Failure> {
    read_rest(open_as_input(path)?, Vec::new(), limit).or_cannot("read", path)
}

/// Reads an IGVM file or an executable, or else a small file. A disk image that is named by mistake is not read.
pub fn read_image(path: &Path) -> Result<Vec<u8>, Failure> {
    image(open_as_input(path)?).or_cannot("read", path)
}

/// The same, for an image that this command may write again if `may_replace` says so of its contents.
pub fn read_to_replace(path: &Path, may_replace: impl FnOnce(&[u8]) -> bool) -> Result<Vec<u8>, Failure> {
    let file = open(path)?;
    let identity = Identity::of_file(&file.metadata().or_cannot("read", path)?);
    let bytes = image(file).or_cannot("read", path)?;
    if !may_replace(&bytes) {
        claim(identity, Role::Input, path)?;
    }
    Ok(bytes)
}

fn image(file: File) -> anyhow::Result<Vec<u8>> {
    let mut start = Vec::new();
    (&file).take(4).read_to_end(&mut start)?;
    if igvm_images::is_igvm(&start) || start == b"\x7fELF" {
        return read_rest(file, start, MAX_FILE_SIZE);
    }
    read_rest(file, start, MAX_OTHER_SIZE).context("it is neither an IGVM file nor an executable")
}

/// Passes all of a file to `sink`, a piece at a time.
pub fn copy_to(path: &Path, sink: &mut impl Write) -> Result<(), Failure> {
    let mut file = BufReader::with_capacity(1 << 17, open_as_input(path)?);
    io::copy(&mut file, sink).map(drop).or_cannot("read", path)
}

/// The hash of a file of at most `limit` bytes, which is never in memory as a whole.
pub fn sha256(path: &Path, limit: u64) -> Result<[u8; 32], Failure> {
    let file = open_as_input(path)?;
    let hash = || {
        let too_large = || format!("it is larger than the limit of {limit} bytes");
        ensure!(file.metadata()?.len() <= limit, too_large());
        let mut stream = file.take(limit + 1);
        let hash = artifacts::sha256(&mut stream)?;
        ensure!(stream.limit() > 0, too_large());
        Ok(hash)
    };
    hash().or_cannot("read", path)
}
