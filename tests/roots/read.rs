//! Builds a root, and lists it and a folder in the same terms.

use crate::harness::{Folder, assert_contains};
use container_root::{Built, Source};
use fs_core::FileDevice;
use fs_erofs::Filesystem;
use rustix::fs::{FileType, lgetxattr, llistxattr};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tempfile::NamedTempFile;

pub struct Root {
    pub built: Built,
    pub file: NamedTempFile,
}

pub fn try_build(source: impl AsRef<OsStr>) -> anyhow::Result<Root> {
    let mut file = NamedTempFile::new().unwrap();
    let built = container_root::build(&Source::parse(source.as_ref())?, file.as_file_mut(), &mut |_| {})?;
    Ok(Root { built, file })
}

#[track_caller]
pub fn build(source: impl AsRef<OsStr>) -> Root {
    try_build(source).unwrap()
}

#[track_caller]
pub fn refused(source: impl AsRef<OsStr>, cause: &str) {
    let Err(error) = try_build(source) else { panic!("it was built, despite: {cause}") };
    let message = format!("{error:#}");
    assert_contains(&message, cause);
    assert!(!message.contains(char::is_control) && message.len() < 1000, "{message:?}");
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    pub mode: u32,
    pub owner: (u32, u32),
    pub mtime: (i64, i64),
    /// A file's hash, or a link's target.
    pub contents: String,
    pub device: u64,
    pub xattrs: BTreeMap<String, Vec<u8>>,
    pub links: u64,
    /// The first in order of the names of the same inode.
    pub first_name: PathBuf,
}

pub type Listing = BTreeMap<PathBuf, Facts>;

pub fn hash(contents: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(contents))
}

fn with_first_names(found: BTreeMap<PathBuf, (u64, Facts)>) -> Listing {
    let mut first_names = BTreeMap::new();
    let named = found.into_iter().map(|(path, (inode, facts))| {
        let first_name = first_names.entry(inode).or_insert(path.clone()).clone();
        (path, Facts { first_name, ..facts })
    });
    named.collect()
}

impl Root {
    pub fn path(&self) -> &str {
        self.file.path().to_str().unwrap()
    }

    /// Paths are relative, and the top's is empty.
    pub fn list(&self) -> Listing {
        let system = Filesystem::open(Arc::new(FileDevice::open(self.path()).unwrap())).unwrap();
        let mut found = BTreeMap::new();
        let mut pending = vec![(PathBuf::new(), system.root_inode().unwrap())];
        while let Some((path, inode)) = pending.pop() {
            let xattrs = system.xattrs(&inode).unwrap().into_iter();
            let mut facts = Facts {
                mode: inode.mode.into(),
                owner: (inode.uid, inode.gid),
                mtime: (inode.mtime.cast_signed(), inode.mtime_nsec.into()),
                xattrs: xattrs.map(|(name, value)| (String::from_utf8(name).unwrap(), value)).collect(),
                links: inode.nlink.into(),
                ..Facts::default()
            };
            match FileType::from_raw_mode(facts.mode) {
                FileType::Directory => {
                    let names = system.read_dir(&inode).unwrap().into_iter().map(|entry| entry.name);
                    for name in names.filter(|name| name != b"." && name != b"..") {
                        pending.push((
                            path.join(OsStr::from_bytes(&name)),
                            system.lookup(&inode, &name).unwrap(),
                        ));
                    }
                }
                FileType::RegularFile => {
                    let mut contents = vec![0; inode.size as usize];
                    system.read_file(&inode, 0, &mut contents).unwrap();
                    facts.contents = hash(contents);
                }
                FileType::Symlink => {
                    facts.contents = system.read_symlink_target(&inode).unwrap().escape_ascii().to_string();
                }
                _ => facts.device = inode.raw_u.into(),
            }
            found.insert(path, (inode.nid, facts));
        }
        with_first_names(found)
    }

    /// All paths but the top's, with spaces between them.
    pub fn names(&self) -> String {
        Vec::from_iter(self.list().keys().skip(1).map(|path| path.display().to_string())).join(" ")
    }
}

pub fn list_folder(top: &Path) -> Listing {
    let mut found = BTreeMap::new();
    let mut pending = vec![PathBuf::new()];
    let mut buffer = vec![0; 1 << 16];
    while let Some(path) = pending.pop() {
        let source = top.join(&path);
        let metadata = source.symlink_metadata().unwrap();
        let mut facts = Facts {
            mode: metadata.mode(),
            owner: (metadata.uid(), metadata.gid()),
            mtime: (metadata.mtime(), metadata.mtime_nsec()),
            device: metadata.rdev(),
            links: metadata.nlink(),
            ..Facts::default()
        };
        let size = llistxattr(&source, &mut buffer[..]).unwrap();
        for name in String::from_utf8(buffer[..size].to_vec()).unwrap().split_terminator('\0') {
            let size = lgetxattr(&source, name, &mut buffer[..]).unwrap();
            facts.xattrs.insert(name.into(), buffer[..size].into());
        }
        facts.xattrs.remove("security.selinux");
        if metadata.is_dir() {
            let entries = Vec::from_iter(source.read_dir().unwrap().map(Result::unwrap));
            // Not every file system counts a folder's links.
            facts.links =
                2 + entries.iter().filter(|entry| entry.file_type().unwrap().is_dir()).count() as u64;
            pending.extend(entries.iter().map(|entry| path.join(entry.file_name())));
        } else if metadata.is_file() {
            facts.contents = hash(fs::read(&source).unwrap());
        } else if metadata.is_symlink() {
            facts.contents = source.read_link().unwrap().as_os_str().as_bytes().escape_ascii().to_string();
        }
        found.insert(path, (metadata.ino(), facts));
    }
    with_first_names(found)
}

/// Compares `root` with what umoci makes of the image `layout:app` in `folder`.
#[track_caller]
pub fn assert_umoci_agrees(folder: &Folder, root: &Root) {
    let start = folder.path("layout").metadata().unwrap().mtime();
    let is_rootless = !rustix::process::geteuid().is_root();
    let unpack = format!("umask 022; umoci raw unpack --rootless={is_rootless} --image layout:app unpacked");
    folder.run("sh", &["-c", &unpack]).exits(0);
    folder.run("fsck.erofs", &["--extract", root.path()]).exits(0);
    let mut ours = root.list();
    let mut theirs = list_folder(&folder.path("unpacked"));
    assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(theirs.keys()));
    for ((path, ours), theirs) in ours.iter_mut().zip(theirs.values_mut()) {
        // umoci leaves the time of day on a folder that no entry describes, and on the one that it makes it in.
        if theirs.mtime.0 >= start && FileType::from_raw_mode(ours.mode).is_dir() {
            assert!(ours.mtime.0 < start);
            theirs.mtime = ours.mtime;
        }
        // An ordinary user can give a file no other owner and no capability, and can make no device.
        if is_rootless && ours.device != 0 {
            continue;
        } else if is_rootless {
            theirs.owner = ours.owner;
            theirs.xattrs.remove("user.rootlesscontainers");
            ours.xattrs.retain(|name, _| name.starts_with("user.") || theirs.xattrs.contains_key(name));
        }
        assert_eq!(ours, theirs, "{path:?}");
    }
}
