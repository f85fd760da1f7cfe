//! The program's descriptors. Its numbers are not the worker's, so it can name none of the worker's own.

use crate::policy::Inode;
use confine_kernel::MAX_DESCRIPTORS;
use rustix::fs::{FileType, fstat};
use std::collections::BTreeSet;
use std::ffi::CString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use syscalls::Errno;

pub fn errno(error: rustix::io::Errno) -> Errno {
    Errno::new(error.raw_os_error())
}

/// How the program came by a file.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    /// It opened the file by a name, and that is no device. Only then may it change its mode, owner and times.
    pub named: bool,
    /// The worker has added O_NOFOLLOW, which the program must not see.
    pub follows: bool,
}

/// It stays open while a call uses it.
pub struct Open {
    pub fd: OwnedFd,
    pub kind: FileType,
    pub inode: Inode,
    /// Whether it is a file that had several names when it was opened.
    pub is_linked: bool,
    pub origin: Origin,
}

impl Open {
    pub fn new(fd: OwnedFd, origin: Origin) -> Arc<Self> {
        let status = fstat(&fd).ok();
        let kind = status.map_or(FileType::Unknown, |status| FileType::from_raw_mode(status.st_mode));
        let inode = status.map_or((0, 0), |status| (status.st_dev, status.st_ino));
        let is_linked = !kind.is_dir() && status.is_some_and(|status| status.st_nlink > 1);
        Arc::new(Self { fd, kind, inode, is_linked, origin })
    }

    /// A name for it that needs no lookup.
    pub fn link(&self) -> CString {
        CString::new(format!("/proc/self/fd/{}", self.raw())).expect("a number has no NUL")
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
    /// The numbers that it was duplicated from. A rule that refuses one of those holds for it too.
    pub aliases: Arc<BTreeSet<u64>>,
}

impl Entry {
    pub fn new(file: Arc<Open>, close_on_exec: bool) -> Self {
        Self { file, close_on_exec, aliases: Arc::default() }
    }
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

    pub fn files(&self) -> Vec<Arc<Open>> {
        self.table().iter().flatten().map(|entry| entry.file.clone()).collect()
    }

    /// Returns what had that number.
    pub fn replace(&self, number: u64, entry: Option<Entry>) -> Result<Option<Entry>, Errno> {
        self.table().get_mut(number as usize).map(|place| std::mem::replace(place, entry)).ok_or(Errno::EBADF)
    }

    /// For a call that has an effect before it needs the number.
    pub fn require_room(&self) -> Result<(), Errno> {
        self.table().iter().any(Option::is_none).then_some(()).ok_or(Errno::EMFILE)
    }

    /// The aliases of a duplicate of `number`.
    pub fn aliases_of(&self, number: u64) -> Result<Arc<BTreeSet<u64>>, Errno> {
        Ok(Arc::new(self.get(number)?.aliases.iter().copied().chain([number]).collect()))
    }

    /// Gives the file the first free number from `lowest` on.
    pub fn add(&self, entry: Entry, lowest: u64) -> Result<u64, Errno> {
        let mut table = self.table();
        let number =
            (lowest as usize..table.len()).find(|number| table[*number].is_none()).ok_or(Errno::EMFILE)?;
        table[number] = Some(entry);
        Ok(number as u64)
    }
}
