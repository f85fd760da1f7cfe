//! A disk (virtio 1.2 section 5.2). Requests are served at once, on the thread of the vCPU that notifies.

use super::ring::{Chain, Ring};
use super::{Broken, Context, Description, Device};
use crate::sys;
use std::fs::{File, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::path::Path;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use zerocopy::{FromBytes, IntoBytes};

const SECTOR: u64 = 512;

/// A queue holds 1 MiB of scattered pages as one request, and when full takes half of the guest's default bounce buffer.
const QUEUE_SIZE: u16 = 512;
const MAX_SEGMENT_SIZE: u32 = 8 << 10;
/// The header and the status have a descriptor each.
const MAX_SEGMENTS: u32 = QUEUE_SIZE as u32 - 2;
const MAX_REQUEST: usize = 4 << 20;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    kind: u32,
    reserved: u32,
    sector: u64,
}

pub struct Block {
    file: File,
    sectors: u64,
    read_only: bool,
}

impl Block {
    pub fn open(path: &Path, read_only: bool) -> io::Result<Self> {
        let mut file = File::options().read(true).write(!read_only).open(path)?;
        match if read_only { file.try_lock_shared() } else { file.try_lock() } {
            Err(TryLockError::WouldBlock) => return Err(io::Error::other("it is in use as a disk already")),
            result => result?,
        }
        Ok(Self { sectors: file.seek(SeekFrom::End(0))? / SECTOR, file, read_only })
    }

    /// Moves `length` bytes from `sector` on, if they are whole sectors of the disk. `step` is told how many are
    /// done and where the rest lies in the file, and moves some more.
    fn transfer(
        &self,
        sector: u64,
        length: usize,
        step: impl Fn(usize, u64) -> io::Result<usize>,
    ) -> Option<()> {
        let end = sector.checked_add(length as u64 / SECTOR)?;
        (end <= self.sectors && (length as u64).is_multiple_of(SECTOR)).then_some(())?;
        let mut done = 0;
        while done < length {
            match step(done, sector * SECTOR + done as u64) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                moved => done += moved.ok().filter(|&moved| moved > 0)?,
            }
        }
        Some(())
    }

    /// `room` is the chain's, without the status.
    fn perform(&self, header: &Header, Chain { input, output, .. }: &Chain<'_>, room: usize) -> u32 {
        const DATA: usize = size_of::<Header>();
        let done = match header.kind {
            VIRTIO_BLK_T_IN => self.transfer(header.sector, room, |done, at| {
                sys::read_at(&self.file, output.part(done..room), at)
            }),
            VIRTIO_BLK_T_OUT => self.transfer(header.sector, input.len() - DATA, |done, at| {
                sys::write_at(&self.file, input.part(DATA + done..input.len()), at)
            }),
            VIRTIO_BLK_T_FLUSH => self.file.sync_data().ok(),
            _ => return VIRTIO_BLK_S_UNSUPP,
        };
        if done.is_some() { VIRTIO_BLK_S_OK } else { VIRTIO_BLK_S_IOERR }
    }
}

impl Device for Block {
    fn describe(&self) -> Description {
        let features = 1 << VIRTIO_BLK_F_SIZE_MAX | 1 << VIRTIO_BLK_F_SEG_MAX | 1 << VIRTIO_BLK_F_FLUSH;
        let features = features | u64::from(self.read_only) << VIRTIO_BLK_F_RO;
        let config = [self.sectors.as_bytes(), [MAX_SEGMENT_SIZE, MAX_SEGMENTS].as_bytes()].concat();
        Description { id: VIRTIO_ID_BLOCK, queues: 1, features, config }
    }

    fn queue_size(&self) -> u16 {
        QUEUE_SIZE
    }

    fn serve(&mut self, rings: &mut [Ring<'_>], _: &mut Context<'_>) -> Result<(), Broken> {
        while let Some(chain) = rings[0].pop(MAX_REQUEST)? {
            let header = chain.input.header().ok_or(Broken)?;
            let room = chain.room().checked_sub(1).ok_or(Broken)?;
            let status = self.perform(&header, &chain, room) as u8;
            chain.output.write(room, &[status]).ok_or(Broken)?;
            rings[0].finish_written(chain, room + 1)?;
        }
        Ok(())
    }
}
