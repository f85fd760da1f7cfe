//! A folder of this machine as the root.

use crate::digest::{Digest, Hashed};
use crate::limits::quoted;
use crate::store::{Extent, Store};
use crate::tree::{self, Id, Kind, Node, Tree, Xattr};
use anyhow::{Context, Result, ensure};
use rustix::fs::{FileType, OFlags, lgetxattr, llistxattr, major, minor};
use rustix::io::Errno;
use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// Linux's limit on an attribute's value, and on the list of their names.
const XATTR_BUFFER: usize = 64 << 10;

/// What counts of a folder's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    /// What any copy has: names, contents, and whether the owner may execute a file.
    Contents,
    /// Also owners, modes, extended attributes, hard links, and the times of files that are not empty.
    Attributes,
}

struct Reader<'a, 'b> {
    keep: Keep,
    tree: &'a mut Tree<'b>,
    store: &'a mut Store<'b>,
    /// Files with several names, by device and inode.
    linked: BTreeMap<(u64, u64), Id>,
    /// Equal files share their blocks, whether or not this copy of the folder has them as hard links.
    contents: BTreeMap<Digest, Extent>,
}

fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

/// Adds all below `top`, but for sockets, the output itself, and what is mounted on its folders.
pub fn read<'b>(
    top: &Path,
    keep: Keep,
    tree: &mut Tree<'b>,
    store: &mut Store<'b>,
    progress: &mut dyn FnMut(&str),
) -> Result<()> {
    progress("Reading the folder");
    let device = fs::metadata(top)?.dev();
    let output = identity(&store.file.metadata()?);
    let mut reader = Reader { keep, tree, store, linked: BTreeMap::new(), contents: BTreeMap::new() };
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        let unreadable =
            |path: &Path| format!("cannot read {}", quoted(top.join(path).as_os_str().as_bytes()));
        let names = fs::read_dir(top.join(&folder))
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
        let mut names: Vec<_> = names.with_context(|| unreadable(&folder))?;
        names.sort();
        for path in names.into_iter().map(|name| folder.join(name)) {
            let source = top.join(&path);
            let metadata = fs::symlink_metadata(&source).with_context(|| unreadable(&path))?;
            if identity(&metadata) == output {
                continue;
            }
            reader.add(path.as_os_str().as_bytes(), &source, &metadata).with_context(|| unreadable(&path))?;
            if metadata.is_dir() && metadata.dev() == device {
                folders.push(path);
            } else if metadata.is_dir() {
                progress(&format!(
                    "Leaving {} empty: it is another file system",
                    quoted(path.as_os_str().as_bytes())
                ));
            }
        }
    }
    Ok(())
}

impl Reader<'_, '_> {
    fn add(&mut self, path: &[u8], source: &Path, metadata: &Metadata) -> Result<()> {
        if let Some(&id) = self.linked.get(&identity(metadata)) {
            self.tree.budget.entry(path.len())?;
            return self.tree.link(path, id);
        }
        let device = || tree::device(major(metadata.rdev()), minor(metadata.rdev()));
        let kind = match FileType::from_raw_mode(metadata.mode()) {
            FileType::Directory => Kind::Folder,
            FileType::RegularFile => Kind::File(self.contents(source, metadata)?),
            FileType::Symlink => Kind::symlink(fs::read_link(source)?.as_os_str().as_bytes())?,
            FileType::CharacterDevice => Kind::CharacterDevice(device()?),
            FileType::BlockDevice => Kind::BlockDevice(device()?),
            FileType::Fifo => Kind::Fifo,
            FileType::Socket | FileType::Unknown => return Ok(()),
        };
        let node = match self.keep {
            Keep::Contents => {
                let permissions = match kind {
                    Kind::Folder if matches!(path, b"tmp" | b"var/tmp") => 0o1777,
                    Kind::Folder => 0o755,
                    Kind::Symlink(_) => 0o777,
                    _ if metadata.mode() & 0o100 != 0 => 0o755,
                    _ => 0o644,
                };
                Node::plain(kind, permissions)
            }
            Keep::Attributes => {
                // An engine makes folders, links and empty files anew for each container. Python needs the others' times.
                let is_dated = metadata.is_file() && metadata.len() > 0;
                Node {
                    kind,
                    permissions: (metadata.mode() & 0o7777) as u16,
                    uid: metadata.uid(),
                    gid: metadata.gid(),
                    mtime: if is_dated { (metadata.mtime(), metadata.mtime_nsec() as u32) } else { (0, 0) },
                    xattrs: xattrs(source)?,
                }
            }
        };
        self.tree.budget.entry(path.len() + node.weight())?;
        let id = self.tree.put(path, node)?;
        if self.keep == Keep::Attributes && !metadata.is_dir() && metadata.nlink() > 1 {
            self.linked.insert(identity(metadata), id);
        }
        Ok(())
    }

    fn contents(&mut self, source: &Path, metadata: &Metadata) -> Result<Extent> {
        if metadata.len() == 0 {
            return Ok(Extent::default());
        }
        self.tree.budget.data(metadata.len())?;
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let file = File::options().read(true).custom_flags(flags.bits().cast_signed()).open(source)?;
        ensure!(file.metadata()?.is_file(), "it changed while the folder was read");
        let mut file = Hashed::new(file, None);
        let added = self.store.add(&mut file, metadata.len())?;
        let first = *self.contents.entry(file.finish()).or_insert(added);
        if first != added {
            self.store.undo(added)?;
        }
        Ok(first)
    }
}

fn xattrs(source: &Path) -> Result<Box<[Xattr]>> {
    let mut buffer = [0; XATTR_BUFFER];
    let size = match llistxattr(source, &mut buffer[..]) {
        Err(Errno::NOTSUP) => 0,
        size => size?,
    };
    let names = buffer[..size].to_vec();
    let mut all = BTreeMap::new();
    for name in names.split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        let size = lgetxattr(source, name, &mut buffer[..])?;
        all.insert(name.to_vec(), buffer[..size].to_vec());
    }
    tree::xattrs(all)
}
