//! The program's descriptors. Its numbers are not the worker's, so it can name none of the worker's own.

use confine_abi::MAX_DESCRIPTORS;
use rustix::fs::{FileType, fstat};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use syscalls::Errno;

pub fn errno(error: rustix::io::Errno) -> Errno {
    Errno::new(error.raw_os_error())
}

/// It stays open while a call or a mapping uses it.
pub struct Open {
    pub fd: OwnedFd,
    pub kind: FileType,
    /// With its device.
    pub inode: (u64, u64),
    /// Whether the policy lets the program change its mode, its owner and its times.
    pub changeable: bool,
}

impl Open {
    pub fn new(fd: OwnedFd, changeable: bool) -> Arc<Self> {
        let status = fstat(&fd).ok();
        let kind = status.map_or(FileType::Unknown, |status| FileType::from_raw_mode(status.st_mode));
        let inode = status.map_or((0, 0), |status| (status.st_dev, status.st_ino));
        Arc::new(Self { fd, kind, inode, changeable })
    }

    pub fn raw(&self) -> u64 {
        self.fd.as_raw_fd() as u64
    }

    /// Whether reads and writes end without waiting for anyone.
    pub fn is_prompt(&self) -> bool {
        matches!(self.kind, FileType::RegularFile | FileType::Directory | FileType::BlockDevice)
    }
}

#[derive(Clone)]
pub struct Entry {
    pub file: Arc<Open>,
    /// Only remembered: the program cannot execute another.
    pub close_on_exec: bool,
}

#[derive(Clone)]
pub struct Descriptors(Arc<Mutex<Vec<Option<Entry>>>>);

impl Descriptors {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(vec![None; MAX_DESCRIPTORS])))
    }

    fn table(&self) -> MutexGuard<'_, Vec<Option<Entry>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, number: u64) -> Result<Entry, Errno> {
        self.table().get(number as usize).cloned().flatten().ok_or(Errno::EBADF)
    }

    /// Returns what had that number.
    pub fn replace(&self, number: u64, entry: Option<Entry>) -> Result<Option<Entry>, Errno> {
        self.table().get_mut(number as usize).map(|place| std::mem::replace(place, entry)).ok_or(Errno::EBADF)
    }

    /// Gives the file the first free number from `lowest` on.
    pub fn add(&self, file: Arc<Open>, close_on_exec: bool, lowest: u64) -> Result<u64, Errno> {
        let mut table = self.table();
        let number =
            (lowest as usize..table.len()).find(|number| table[*number].is_none()).ok_or(Errno::EMFILE)?;
        table[number] = Some(Entry { file, close_on_exec });
        Ok(number as u64)
    }
}
