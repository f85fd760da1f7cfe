//! What the proxy kernel reads to fill the program's pages.

use super::descriptors::{Open, errno};
use confine_abi::MAX_DESCRIPTORS;
use confine_abi::shared::SLOT_BYTES;
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{pread, retry_on_intr};
use std::sync::Arc;
use syscalls::Errno;

/// By handle: from 1 the bytes that the program starts from, then the files that it maps.
pub struct Mapped {
    fixed: Vec<Vec<u8>>,
    files: Vec<Option<Arc<Open>>>,
}

impl Mapped {
    pub fn new(fixed: Vec<Vec<u8>>) -> Self {
        Self { fixed, files: vec![None; MAX_DESCRIPTORS] }
    }

    fn index(&self, handle: u64) -> usize {
        (handle as usize).wrapping_sub(self.fixed.len() + 1)
    }

    /// A file that is mapped already keeps its handle.
    pub fn add(&mut self, file: Arc<Open>) -> Result<u64, Errno> {
        if !file.is_prompt() || file.kind.is_dir() {
            return Err(Errno::ENODEV);
        }
        if fcntl_getfl(&file.fd).map_err(errno)?.intersects(OFlags::WRONLY | OFlags::PATH) {
            return Err(Errno::EACCES);
        }
        let known =
            self.files.iter().position(|known| known.as_ref().is_some_and(|known| Arc::ptr_eq(known, &file)));
        let index = known.or_else(|| self.files.iter().position(Option::is_none)).ok_or(Errno::ENFILE)?;
        self.files[index] = Some(file);
        Ok((self.fixed.len() + 1 + index) as u64)
    }

    pub fn remove(&mut self, handle: u64) {
        let index = self.index(handle);
        self.files.get_mut(index).map(Option::take);
    }

    pub fn read(&self, handle: u64, offset: u64, length: u64) -> Result<Vec<u8>, Errno> {
        let length = SLOT_BYTES.min(length as usize);
        if let Some(bytes) = self.fixed.get((handle as usize).wrapping_sub(1)) {
            let rest = bytes.get(offset as usize..).unwrap_or_default();
            return Ok(rest[..length.min(rest.len())].to_vec());
        }
        let file = self.files.get(self.index(handle)).and_then(Option::as_ref).ok_or(Errno::EBADF)?;
        let mut bytes = vec![0; length];
        let count = retry_on_intr(|| pread(&file.fd, bytes.as_mut_slice(), offset)).map_err(errno)?;
        bytes.truncate(count);
        Ok(bytes)
    }
}
