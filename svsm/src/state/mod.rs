//! The programs' lasting state, on a disk that is not trusted. See docs/reference/state-file.md.
//!
//! A change goes to the slot that the header does not name, and counts once a new header names it. So the disk holds a
//! whole state at every moment, and what the header names is never half written: if that does not open, it is damaged.

pub mod ata;
mod key;

pub use key::{Chip, Keys};

use aes_gcm::{AeadInPlace, Aes256Gcm, KeyInit};
use core::mem::offset_of;
use sha2::{Digest, Sha384};
use snp_abi::program::{MAX_STATE, Role};
use snp_abi::state::{Header, Part, SECTOR, Seal, slot_offset};
use snp_abi::termination::Termination;
use svsm_ext::Unavailable;
use zerocopy::IntoBytes;

/// The room for one program's state.
pub type Buffer = [u8; MAX_STATE];

/// A disk. Offsets and lengths are whole sectors.
pub trait Disk {
    /// Fills `bytes`.
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Unavailable>;
    /// Until the next flush, any of the sectors may be lost.
    fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Unavailable>;
    /// Returns once all that was written would survive a loss of power.
    fn flush(&self) -> Result<(), Unavailable>;
}

/// A program's new state: the first `size` bytes of a buffer, which storing overwrites.
pub struct Change<'a> {
    /// Whose it is.
    pub role: Role,
    /// The bytes after the state are never stored.
    pub buffer: &'a mut Buffer,
    /// In bytes.
    pub size: usize,
}

/// An open state file.
pub struct Store {
    /// As the disk has it, but with the running security version. `None` after a failure, when the disk may have either
    /// of two headers, and so no slot is known to be free.
    header: Option<Header>,
    key: [u8; 32],
}

impl Store {
    /// Reads each program's state into its buffer, and returns their sizes, which are 0 in a blank file. It writes nothing.
    ///
    /// The first commit must have the changes of all programs, since it may be under another key.
    pub fn open(
        disk: &dyn Disk,
        keys: &dyn Keys,
        buffers: [&mut Buffer; 2],
    ) -> Result<(Self, [usize; 2]), Termination> {
        let mut header = Header::default();
        disk.read(0, header.as_mut_bytes()).map_err(|Unavailable| Termination::SVSM_STATE_DISK)?;
        let derive = |version| keys.derive(version).map_err(|Unavailable| Termination::SVSM_NO_STATE_KEY);
        let running = keys.running_version();
        let key = derive(running)?;
        if header.as_bytes() != Header::blank().as_bytes() {
            check(&header, running)?;
            let old_key =
                if header.security_version == running { key } else { derive(header.security_version)? };
            open(&old_key, &header.seal, sealed_bytes(&header), &mut [])
                .ok_or(Termination::SVSM_STATE_FOREIGN)?;
            for ((role, part), buffer) in Role::ALL.into_iter().zip(&header.parts).zip(buffers) {
                read_part(disk, &old_key, role, part, buffer)?;
            }
        }
        // A VM that was killed may have left this header only in the host's cache, and the older one's slots are next to go.
        disk.flush().map_err(|Unavailable| Termination::SVSM_STATE_DISK)?;
        header.security_version = running;
        Ok((Self { header: Some(header), key }, header.parts.map(|part| part.size as usize)))
    }

    /// Stores all of `changes` or none. After one failure, every later commit fails.
    pub fn commit(
        &mut self,
        disk: &dyn Disk,
        keys: &dyn Keys,
        changes: &mut [Change<'_>],
    ) -> Result<(), Unavailable> {
        let mut header = self.header.take().ok_or(Unavailable)?;
        for Change { role, buffer, size } in changes {
            let sectors = buffer.get_mut(..size.next_multiple_of(SECTOR)).ok_or(Unavailable)?;
            let (state, padding) = sectors.split_at_mut(*size);
            padding.fill(0);
            let part = &mut header.parts[*role as usize];
            *part = Part { slot: part.slot ^ 1, size: *size as u32, seal: self.seal(keys, &[], state)? };
            disk.write(slot_offset(*role, part.slot), sectors)?;
        }
        header.seal = self.seal(keys, sealed_bytes(&header), &mut [])?;
        header.checksum = checksum(&header);
        disk.flush()?;
        disk.write(0, header.as_bytes())?;
        disk.flush()?;
        self.header = Some(header);
        Ok(())
    }

    /// The nonce is random, since the host can roll any counter back.
    #[inline(never)]
    fn seal(&self, keys: &dyn Keys, associated: &[u8], bytes: &mut [u8]) -> Result<Seal, Unavailable> {
        let nonce = keys.nonce()?;
        let tag =
            Aes256Gcm::new(&self.key.into()).encrypt_in_place_detached(&nonce.into(), associated, bytes);
        Ok(Seal { nonce, tag: tag.map_err(|_| Unavailable)?.into() })
    }
}

fn check(header: &Header, running: u32) -> Result<(), Termination> {
    if header.magic != Header::MAGIC || header.checksum != checksum(header) {
        return Err(Termination::SVSM_STATE_DAMAGED);
    }
    if header.version != Header::VERSION || header.security_version > running {
        return Err(Termination::SVSM_STATE_NEWER);
    }
    Ok(())
}

fn read_part(
    disk: &dyn Disk,
    key: &[u8; 32],
    role: Role,
    part: &Part,
    buffer: &mut Buffer,
) -> Result<(), Termination> {
    let size = part.size as usize;
    let sectors = buffer.get_mut(..size.next_multiple_of(SECTOR)).ok_or(Termination::SVSM_STATE_DAMAGED)?;
    disk.read(slot_offset(role, part.slot), sectors).map_err(|Unavailable| Termination::SVSM_STATE_DISK)?;
    open(key, &part.seal, &[], &mut sectors[..size]).ok_or(Termination::SVSM_STATE_DAMAGED)
}

#[inline(never)]
fn open(key: &[u8; 32], seal: &Seal, associated: &[u8], bytes: &mut [u8]) -> Option<()> {
    let cipher = Aes256Gcm::new(key.into());
    cipher.decrypt_in_place_detached(&seal.nonce.into(), associated, bytes, &seal.tag.into()).ok()
}

fn sealed_bytes(header: &Header) -> &[u8] {
    &header.as_bytes()[..offset_of!(Header, seal)]
}

#[inline(never)]
fn checksum(header: &Header) -> [u8; 48] {
    Sha384::digest(&header.as_bytes()[..offset_of!(Header, checksum)]).into()
}
