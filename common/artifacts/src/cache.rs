//! Folders named after a hash of their inputs, each made once and whole, and checked whenever it is used.

use crate::{Scratch, seal};
use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use std::fs::{self, DirBuilder, File, Metadata, Permissions, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, io};

/// Part of every key. Raise it when the meaning of existing entries changes.
const FORMAT_VERSION: &str = "1";
const KEY_DIGITS: usize = 16;
/// The mode bit that lets users rename only their own files in a folder.
const STICKY: u32 = 0o1000;
const OPEN_TO_ALL: u32 = 0o002;
/// Making an entry removes others of the same name that have been unused for this long.
const STALE_AFTER: Duration = Duration::from_secs(14 * 24 * 60 * 60);

/// A hash of everything that decides an entry's contents.
#[derive(Clone)]
pub struct Key(Sha256);

impl Default for Key {
    fn default() -> Self {
        Self(Sha256::new()).with(FORMAT_VERSION)
    }
}

impl Key {
    /// Adds one input. Its length counts, so no two lists of inputs run together.
    #[must_use]
    pub fn with(mut self, input: impl AsRef<[u8]>) -> Self {
        let input = input.as_ref();
        self.0.update((input.len() as u64).to_le_bytes());
        self.0.update(input);
        self
    }

    /// Adds the names and contents of the files under `folder`, except hidden ones and cargo's `target`.
    pub fn with_tree(mut self, folder: &Path) -> Result<Self> {
        for path in visible_children(folder)? {
            self = self.with(path.file_name().unwrap_or_default().as_encoded_bytes());
            self = if path.is_dir() { self.with_tree(&path)? } else { self.with_file(&path)? };
        }
        Ok(self.with("/"))
    }

    /// Adds a file's contents, and not its name.
    pub fn with_file(self, path: &Path) -> Result<Self> {
        Ok(self.with(fs::read(path).with_context(|| format!("cannot read {}", path.display()))?))
    }

    fn digits(&self) -> String {
        hex::encode(&self.0.clone().finalize()[..KEY_DIGITS / 2])
    }
}

pub(crate) fn visible_children(folder: &Path) -> Result<Vec<PathBuf>> {
    let list = || -> io::Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = entry.file_name();
            if !name.as_encoded_bytes().starts_with(b".") && name != "target" {
                paths.push(entry.path());
            }
        }
        paths.sort();
        Ok(paths)
    };
    list().with_context(|| format!("cannot list {}", folder.display()))
}

fn is_open_to_all(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.mode() & OPEN_TO_ALL != 0)
}

/// This user, and the owner of the cache.
fn trusted(cache: &Metadata) -> [u32; 2] {
    [rustix::process::geteuid().as_raw(), cache.uid()]
}

fn is_folder_of(path: &Path, users: [u32; 2]) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir() && users.contains(&metadata.uid()))
}

/// The path in an environment variable, unless that is unset or empty.
pub fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// A folder that several processes may use at once, and that may be deleted between runs.
#[derive(Clone, Debug)]
pub struct Cache {
    root: PathBuf,
    /// The folder above `root`, if everyone may write to it, and who is trusted there: this user and the folder's owner.
    common: Option<(PathBuf, [u32; 2])>,
}

impl Cache {
    /// Opens `$NSVSM_CACHE`, else `$XDG_CACHE_HOME/nested-svsm`, else `~/.cache/nested-svsm`.
    pub fn open() -> Result<Self> {
        let root = variable("NSVSM_CACHE").or_else(Self::usual_root);
        Self::at(&root.context("there is no place for the cache: set NSVSM_CACHE or HOME")?)
    }

    /// Where the cache is unless `$NSVSM_CACHE` names another place.
    pub fn usual_root() -> Option<PathBuf> {
        let caches = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")))?;
        Some(caches.join("nested-svsm"))
    }

    /// Opens the cache in `root`, which is made if there is none. If everyone may write there, each user gets a
    /// folder in it, so that none can plant a kernel or firmware for another.
    pub fn at(root: &Path) -> Result<Self> {
        let context =
            || format!("cannot create the cache {}; NSVSM_CACHE names another place", root.display());
        let root = std::path::absolute(root).with_context(context)?;
        DirBuilder::new().recursive(true).mode(0o775).create(&root).with_context(context)?;
        let metadata = root.metadata().with_context(context)?;
        if !is_open_to_all(&root) {
            return Ok(Self { root, common: None });
        }
        if metadata.mode() & STICKY == 0 {
            fs::set_permissions(&root, Permissions::from_mode(metadata.mode() | STICKY)).with_context(
                || {
                    format!(
                        "any user could replace what is in the cache {}: it needs `chmod +t`",
                        root.display()
                    )
                },
            )?;
        }
        let trusted @ [user, _] = trusted(&metadata);
        let own = root.join(format!("user-{user}"));
        match DirBuilder::new().recursive(true).mode(0o700).create(&own) {
            Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => {}
            result => {
                result.with_context(context)?;
                ensure!(
                    is_folder_of(&own, trusted) && !is_open_to_all(&own),
                    "other users could change {}; NSVSM_CACHE names another place for the cache",
                    own.display()
                );
            }
        }
        Ok(Self { root: own, common: Some((root, trusted)) })
    }

    /// An absolute path.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The folder that was opened. If everyone may write there, [`Self::root`] lies in it.
    pub fn top(&self) -> &Path {
        self.common.as_ref().map_or(&self.root, |(common, _)| common)
    }

    /// Whether any user could have written `file`, which is at `path`, in a folder of some cache. Nothing is changed.
    pub fn may_be_planted(path: &Path, file: &Metadata) -> bool {
        let [folder, top] = [1, 2].map(|level| path.ancestors().nth(level).unwrap_or(path));
        let is_trusted = top.metadata().is_ok_and(|top| trusted(&top).contains(&file.uid()));
        file.mode() & OPEN_TO_ALL != 0 || !is_trusted && (is_open_to_all(folder) || is_open_to_all(top))
    }

    /// The folder of that name among those that all users share, if there is one that no stranger has made.
    fn in_common(&self, name: &str) -> Option<PathBuf> {
        let (common, trusted) = self.common.as_ref()?;
        Some(common.join(name)).filter(|folder| is_folder_of(folder, *trusted))
    }

    /// Returns the folder of an entry. If there is none yet or it has changed, `make` fills an empty folder, which
    /// becomes the entry only on success. Other processes that want the same entry wait meanwhile.
    pub fn entry(&self, name: &str, key: &Key, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let file_name = format!("{name}-{}", key.digits());
        if let Some(folder) = self.in_common(&file_name)
            && !is_open_to_all(&folder)
            && seal::is_intact(&folder)
        {
            return Ok(folder);
        }
        let folder = self.root.join(file_name);
        if !seal::is_intact(&folder) {
            let _lock = self.lock(name)?;
            if !seal::is_intact(&folder) {
                if seal::is_sealed(&folder) {
                    eprintln!("{} has changed since it was made, so it is made again", folder.display());
                }
                self.make(&folder, make)?;
                self.remove_stale(name);
            }
        }
        // A read-only cache is still usable, so failing to record the use is no error.
        let _ = File::open(&folder).and_then(|folder| folder.set_modified(SystemTime::now()));
        Ok(folder)
    }

    fn make(&self, folder: &Path, make: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let context = || format!("cannot create {}", folder.display());
        let scratch = Scratch::within(&self.root, "entry")?;
        let partial = scratch.path().join("new");
        fs::create_dir(&partial).with_context(context)?;
        make(&partial)?;
        seal::seal(&partial).with_context(context)?;
        if folder.exists() {
            fs::rename(folder, scratch.path().join("old")).with_context(context)?;
        }
        fs::rename(&partial, folder).with_context(context)
    }

    /// The entries that have changed since they were made.
    pub fn damaged_entries(&self) -> Result<Vec<PathBuf>> {
        let mut entries = visible_children(&self.root)?;
        entries.retain(|entry| seal::is_sealed(entry) && !seal::is_intact(entry));
        Ok(entries)
    }

    /// Excludes other holders of `name` until the file is dropped or its process dies.
    pub(crate) fn lock(&self, name: &str) -> Result<File> {
        let path = self.root.join(format!("{name}.lock"));
        let lock = || -> io::Result<File> {
            let file = File::create(&path)?;
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => {
                    crate::step(&format!("Waiting for another process to make {name}"), || file.lock())?;
                }
                Err(TryLockError::Error(error)) => return Err(error),
            }
            Ok(file)
        };
        lock().with_context(|| format!("cannot lock {}", path.display()))
    }

    /// Only frees space, so errors are ignored.
    fn remove_stale(&self, name: &str) {
        for path in visible_children(&self.root).unwrap_or_default() {
            let digits =
                path.file_name().and_then(|file| file.to_str()?.strip_prefix(name)?.strip_prefix('-'));
            let same_name = digits.is_some_and(|key| key.len() == KEY_DIGITS && hex::decode(key).is_ok());
            let age = || path.metadata().ok()?.modified().ok()?.elapsed().ok();
            if same_name && age().is_some_and(|age| age > STALE_AFTER) {
                let _ = fs::remove_dir_all(&path);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use anyhow::bail;
    use std::os::unix::fs::symlink;
    use std::sync::atomic::{AtomicUsize, Ordering};

    fn cache() -> (tempfile::TempDir, Cache) {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::at(&folder.path().join("a cache")).unwrap();
        (folder, cache)
    }

    #[test]
    fn concurrent_users_make_an_entry_once() {
        let (_folder, cache) = cache();
        let made = AtomicUsize::new(0);
        let make = |folder: &Path| {
            made.fetch_add(1, Ordering::Relaxed);
            Ok(fs::write(folder.join("file"), "whole")?)
        };
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let entry = cache.entry("thing", &Key::default(), make).unwrap();
                    assert_eq!(fs::read(entry.join("file")).unwrap(), b"whole");
                });
            }
        });
        assert_eq!(made.into_inner(), 1);
    }

    #[test]
    fn a_failed_attempt_leaves_nothing_in_the_entry() {
        let (_folder, cache) = cache();
        let failed = cache.entry("thing", &Key::default(), |folder| {
            fs::write(folder.join("half"), "")?;
            bail!("interrupted")
        });
        assert!(failed.is_err());
        let entry = cache.entry("thing", &Key::default(), |_| Ok(())).unwrap();
        assert!(visible_children(&entry).unwrap().is_empty());
        assert_eq!(visible_children(cache.root()).unwrap().len(), ["the entry", "its lock"].len());
    }

    #[test]
    fn an_entry_that_has_changed_in_any_way_is_made_again() {
        let (_folder, cache) = cache();
        let make = |folder: &Path| {
            fs::create_dir(folder.join("inner"))?;
            Ok(fs::write(folder.join("inner/file"), "whole")?)
        };
        let damages: [fn(&Path) -> io::Result<()>; 4] = [
            |file| fs::write(file, "whale"),
            |file| fs::remove_file(file),
            |file| fs::rename(file, file.with_extension("old")),
            |file| fs::write(file.with_file_name(".extra"), ""),
        ];
        for damage in damages {
            let entry = cache.entry("thing", &Key::default(), make).unwrap();
            assert!(cache.damaged_entries().unwrap().is_empty());
            assert_eq!(fs::read(entry.join("inner/file")).unwrap(), b"whole");
            damage(&entry.join("inner/file")).unwrap();
            assert_eq!(cache.damaged_entries().unwrap(), [entry]);
        }
    }

    #[test]
    fn where_everyone_may_write_a_strangers_entries_are_not_used() {
        let (_folder, closed) = cache();
        let marked = |cache: &Cache, name, mark| {
            cache.entry(name, &Key::default(), |folder| Ok(fs::write(folder.join("mark"), mark)?)).unwrap()
        };
        let [old, loose] = [("old", 0o755), ("loose", 0o777)].map(|(name, mode)| {
            let entry = marked(&closed, name, "first");
            fs::set_permissions(&entry, Permissions::from_mode(mode)).unwrap();
            entry
        });
        fs::set_permissions(closed.root(), Permissions::from_mode(0o777)).unwrap();
        let mut open = Cache::at(closed.root()).unwrap();
        assert_eq!(closed.root().metadata().unwrap().mode() & STICKY, STICKY);
        assert_eq!([open.root().parent(), Some(open.top())], [Some(closed.root()); 2]);
        assert_eq!(marked(&open, "old", "second"), old);
        assert_ne!(marked(&open, "loose", "second"), loose);
        assert!(marked(&open, "new", "first").starts_with(open.root()));

        // To another user, in a folder of a third, the old entry is a stranger's.
        open.common.as_mut().unwrap().1.iter_mut().for_each(|user| *user += 1);
        assert_eq!(fs::read(marked(&open, "old", "second").join("mark")).unwrap(), b"second");

        fs::remove_dir_all(open.root()).unwrap();
        symlink(old, open.root()).unwrap();
        assert!(Cache::at(closed.root()).unwrap_err().to_string().contains("other users could change"));
    }

    #[test]
    fn only_stale_entries_of_the_same_name_are_removed() {
        let (_folder, cache) = cache();
        let make = |name, input| cache.entry(name, &Key::default().with(input), |_| Ok(())).unwrap();
        let stale = make("thing", "1");
        let recent = make("thing", "2");
        let other = make("thing-two", "1");
        for path in [&stale, &other] {
            File::open(path).unwrap().set_modified(SystemTime::now() - 2 * STALE_AFTER).unwrap();
        }
        make("thing", "3");
        assert_eq!([stale.exists(), recent.exists(), other.exists()], [false, true, true]);
    }

    #[test]
    fn keys_tell_where_one_input_ends() {
        assert_ne!(
            Key::default().with("ab").with("c").digits(),
            Key::default().with("a").with("bc").digits()
        );
    }

    #[test]
    fn a_tree_key_follows_names_and_contents_but_not_hidden_files() {
        let folder = tempfile::tempdir().unwrap();
        let after_writing = |name, text| {
            fs::write(folder.path().join(name), text).unwrap();
            Key::default().with_tree(folder.path()).unwrap().digits()
        };
        let first = after_writing("a", "1");
        assert_eq!(after_writing(".swap", "1"), first);
        assert_ne!(after_writing("a", "2"), first);
        assert_eq!(after_writing("a", "1"), first);
        assert_ne!(after_writing("b", ""), first);
    }
}
