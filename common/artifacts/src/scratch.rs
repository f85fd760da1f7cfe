//! Temporary folders that even a killed process does not leave for long.

use anyhow::{Context, Result};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, io};
use tempfile::TempDir;

const PREFIX: &str = "nsvsm-";
/// A folder with this file is one of these. It is in use for as long as the folder is locked.
const MARK: &str = ".nsvsm-scratch";

/// For its owner alone, and removed when dropped. Making one removes those beside it whose processes have died.
pub struct Scratch {
    folder: TempDir,
    _lock: File,
}

impl Scratch {
    /// In `$TMPDIR`.
    pub fn new(name: &str) -> Result<Self> {
        Self::within(&env::temp_dir(), name)
    }

    /// Its path has the same length each time.
    pub fn within(parent: &Path, name: &str) -> Result<Self> {
        let create = || -> io::Result<Self> {
            // First, since that may be what makes room.
            sweep(parent);
            let folder = tempfile::Builder::new()
                .prefix(&format!("{PREFIX}{name}-"))
                .rand_bytes(6)
                .permissions(Permissions::from_mode(0o700))
                .tempdir_in(parent)?;
            let lock = File::open(&folder)?;
            lock.lock()?;
            File::create(folder.path().join(MARK))?;
            Ok(Self { folder, _lock: lock })
        };
        create().with_context(|| format!("cannot create a temporary folder in {}", parent.display()))
    }

    /// The folder, which has one hidden file from the start.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Leaves the folder to the user.
    pub fn keep(&mut self) -> io::Result<()> {
        self.folder.disable_cleanup(true);
        fs::remove_file(self.path().join(MARK))
    }
}

impl AsRef<Path> for Scratch {
    fn as_ref(&self) -> &Path {
        self.path()
    }
}

/// Only frees space, so errors are ignored.
fn sweep(parent: &Path) {
    let user = rustix::process::geteuid().as_raw();
    let is_ours = |entry: &fs::DirEntry| {
        entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
            && entry.metadata().is_ok_and(|found| found.is_dir() && found.uid() == user)
    };
    let folders =
        fs::read_dir(parent).into_iter().flatten().flatten().filter(is_ours).map(|entry| entry.path());
    for path in folders.filter(|path: &PathBuf| path.join(MARK).exists()) {
        if let Ok(folder) = File::open(&path)
            && folder.try_lock().is_ok()
        {
            let _ = fs::remove_dir_all(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_folder_of_a_dead_process_is_removed() {
        let parent = tempfile::tempdir().unwrap();
        let [live, mut kept] = [(); 2].map(|()| Scratch::within(parent.path(), "a").unwrap());
        kept.keep().unwrap();
        let kept_path = kept.path().to_owned();
        drop(kept);
        let [dead, foreign] = ["nsvsm-a-dead", "nsvsm-demo"].map(|name| parent.path().join(name));
        [&dead, &foreign].iter().try_for_each(fs::create_dir).unwrap();
        File::create(dead.join(MARK)).unwrap();

        drop(Scratch::within(parent.path(), "b").unwrap());
        assert_eq!([live.path(), &kept_path, &foreign, &dead].map(Path::exists), [true, true, true, false]);
    }
}
