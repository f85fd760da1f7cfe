//! The scratch disk. It is swap space, so that it needs no file system, and the workload's writes spill onto it.
//!
//! Each block is encrypted with AES-GCM, under a key that is drawn here. The disk has no header. The blocks' tags
//! stay in the guest's own memory, so L1 cannot even put back an older version of a block.

use crate::{mapper, sys, system};
use anyhow::{Context, Result};
use container_abi::protocol::SCRATCH_PER_MEMORY;
use rustix::rand::{GetRandomFlags, getrandom};
use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read, Write};
use zerocopy::IntoBytes;

const DISK: &str = "/dev/vdb";
const TAGS: &str = "/dev/ram0";
const BLOCK: usize = 4096;
/// GCM's nonce and its tag.
const TAG_SIZE: usize = 12 + 16;
/// For dm-integrity's superblock and its unused journal.
const OVERHEAD: u64 = 1 << 20;

pub fn attach(size: u64) -> Result<()> {
    let tags = (size / SCRATCH_PER_MEMORY + OVERHEAD).next_multiple_of(BLOCK as u64);
    system::load_modules("scratch")?;
    system::load_module("brd", &format!("rd_nr=1 rd_size={}", tags >> 10))?;
    // A page that was not there yet would be needed just when memory is short.
    write(TAGS, io::repeat(0).take(tags))?;

    let mut key = [0; 32];
    (getrandom(&mut key, GetRandomFlags::empty())? == key.len())
        .then_some(())
        .context("cannot draw a key")?;
    let disk = mapper::create("linear", size, &format!("{DISK} 0"))
        .context("the scratch disk is missing or too short")?;
    let options = format!("3 meta_device:{TAGS} block_size:{BLOCK} journal_sectors:1");
    let tagged = mapper::create("integrity", size, &format!("{disk} 0 {TAG_SIZE} D {options}"))?;
    let options = format!("2 integrity:{TAG_SIZE}:aead sector_size:{BLOCK}");
    let table = format!("capi:gcm(aes)-random {} 0 {tagged} 0 {options}", hex::encode(key));
    let plain = mapper::create("crypt", size, &table)?;

    write(&plain, &swap_header(size)[..])?;
    sys::swap_on(&CString::new(plain)?).context("cannot use the scratch disk")
}

fn write(device: &str, mut contents: impl Read) -> io::Result<()> {
    let mut file = io::BufWriter::with_capacity(1 << 20, File::options().write(true).open(device)?);
    io::copy(&mut contents, &mut file)?;
    file.flush()?;
    file.get_ref().sync_all()
}

/// Linux's `union swap_header`: a version, the last page's number, and a mark.
fn swap_header(size: u64) -> [u8; BLOCK] {
    const MARK: &[u8] = b"SWAPSPACE2";
    let mut page = [0; BLOCK];
    page[1024..1032].copy_from_slice([1, (size / BLOCK as u64 - 1) as u32].as_bytes());
    page[BLOCK - MARK.len()..].copy_from_slice(MARK);
    page
}
