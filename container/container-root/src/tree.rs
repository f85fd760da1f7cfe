//! The root's names and attributes. Paths are followed here and never on this machine, so none can lead outside.

use crate::limits::{Budget, MAX_LINKS, MAX_NAME, MAX_PATH, quoted};
use crate::store::Extent;
use anyhow::{Result, bail, ensure};
use std::collections::{BTreeMap, BTreeSet};

/// A node's place in its tree.
pub type Id = usize;
/// The top folder.
pub const TOP: Id = 0;

/// Of all the extended attributes of one file, in bytes, with 8 more for each.
const MAX_XATTRS: usize = 64 << 10;

#[derive(Clone, Debug)]
pub enum Kind {
    Folder,
    File(Extent),
    Symlink(Box<[u8]>),
    /// With its number as Linux encodes it in 32 bits.
    CharacterDevice(u32),
    BlockDevice(u32),
    Fifo,
}

impl Kind {
    /// A symbolic link, if Linux could hold it.
    pub fn symlink(target: &[u8]) -> Result<Self> {
        ensure!(
            (1..=MAX_PATH).contains(&target.len()) && !target.contains(&0),
            "a link's target must have 1 to {MAX_PATH} bytes and no NUL"
        );
        Ok(Self::Symlink(target.into()))
    }
}

/// Encodes a device's number.
pub fn device(major: u32, minor: u32) -> Result<u32> {
    ensure!(major < 1 << 12 && minor < 1 << 20, "Linux has no device {major}:{minor}");
    Ok((minor >> 8 << 20) | (major << 8) | (minor & 0xff))
}

/// An extended attribute, whose name is split as EROFS stores it.
#[derive(Clone, Debug)]
pub struct Xattr {
    pub namespace: u8,
    pub name: Box<[u8]>,
    pub value: Box<[u8]>,
}

/// Keeps those attributes that Linux can show, but for SELinux's and overlayfs's, which are about another machine.
pub fn xattrs(all: BTreeMap<Vec<u8>, Vec<u8>>) -> Result<Box<[Xattr]>> {
    let mut kept = Vec::new();
    let mut size = 0;
    for (name, value) in all {
        let dot = name.iter().position(|&byte| byte == b'.').map_or(0, |dot| dot + 1);
        let (namespace, rest): (u8, &[u8]) = match name.split_at(dot) {
            (_, b"") | (b"security.", b"selinux") => continue,
            (b"trusted." | b"user.", rest) if rest.starts_with(b"overlay.") => continue,
            (b"user.", rest) => (1, rest),
            (b"system.", b"posix_acl_access") => (2, b""),
            (b"system.", b"posix_acl_default") => (3, b""),
            (b"trusted.", rest) => (4, rest),
            (b"security.", rest) => (6, rest),
            _ => continue,
        };
        ensure!(name.len() <= MAX_NAME && !name.contains(&0), "{} is no attribute's name", quoted(&name));
        size += 8 + name.len() + value.len();
        ensure!(size <= MAX_XATTRS, "its extended attributes take more than {} KiB", MAX_XATTRS >> 10);
        kept.push(Xattr { namespace, name: rest.into(), value: value.into() });
    }
    Ok(kept.into())
}

/// A file of any kind, which may have several names.
#[derive(Clone, Debug)]
pub struct Node {
    pub kind: Kind,
    /// The low 12 bits of the mode.
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    /// Seconds and nanoseconds.
    pub mtime: (i64, u32),
    pub xattrs: Box<[Xattr]>,
}

impl Node {
    /// One that root owns, from the start of 1970.
    pub fn plain(kind: Kind, permissions: u16) -> Self {
        Self { kind, permissions, uid: 0, gid: 0, mtime: (0, 0), xattrs: Box::default() }
    }

    pub fn is_folder(&self) -> bool {
        matches!(self.kind, Kind::Folder)
    }

    /// About how many bytes it keeps on the heap.
    pub fn weight(&self) -> usize {
        let target = if let Kind::Symlink(target) = &self.kind { target.len() } else { 0 };
        target + self.xattrs.iter().map(|xattr| 96 + xattr.name.len() + xattr.value.len()).sum::<usize>()
    }
}

/// A path without empty names, `.` and `..`, which stops at the top. The top's own path is empty.
pub fn clean(path: &[u8]) -> Result<Vec<u8>> {
    ensure!(path.len() <= MAX_PATH && !path.contains(&0), "a path may have {MAX_PATH} bytes and no NUL");
    let mut names = Vec::new();
    for name in path.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    Ok(names.join(&b'/'))
}

/// The folder and the last name of a clean path.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.iter().rposition(|&byte| byte == b'/').map_or((b"", path), |at| (&path[..at], &path[at + 1..]))
}

/// Nodes that have lost their last name stay, out of reach.
pub struct Tree<'a> {
    pub budget: &'a Budget,
    nodes: Vec<Node>,
    names: BTreeMap<(Id, Box<[u8]>), Id>,
}

/// A path that is being followed.
struct Walk {
    /// From below the top to where the walk stands.
    trail: Vec<Id>,
    /// What is left of the path, backwards.
    rest: Vec<u8>,
    links: usize,
}

impl Walk {
    fn new(path: &[u8]) -> Self {
        Self { trail: Vec::new(), rest: path.iter().rev().copied().collect(), links: 0 }
    }

    fn here(&self) -> Id {
        self.trail.last().copied().unwrap_or(TOP)
    }
}

impl<'a> Tree<'a> {
    pub fn new(budget: &'a Budget) -> Self {
        Self { budget, nodes: vec![Node::plain(Kind::Folder, 0o755)], names: BTreeMap::new() }
    }

    pub fn node(&self, id: Id) -> &Node {
        &self.nodes[id]
    }

    /// One more than the greatest [`Id`].
    pub fn size(&self) -> usize {
        self.nodes.len()
    }

    /// In the order of their bytes.
    pub fn children(&self, folder: Id) -> impl Iterator<Item = (&[u8], Id)> {
        let range = (folder, Box::default())..(folder + 1, Box::default());
        self.names.range(range).map(|((_, name), id)| (&**name, *id))
    }

    fn child(&self, folder: Id, name: &[u8]) -> Option<Id> {
        self.names.get(&(folder, name.into())).copied()
    }

    pub fn remove(&mut self, folder: Id, name: &[u8]) {
        self.names.remove(&(folder, name.into()));
    }

    /// Removes all that a folder holds.
    pub fn empty(&mut self, folder: Id) {
        self.names
            .extract_if((folder, Box::default())..(folder + 1, Box::default()), |_, _| true)
            .for_each(drop);
    }

    /// Goes on to the path's end, or up to a name that is missing or one of the `barred` links, which it returns.
    fn walk(&self, walk: &mut Walk, barred: &BTreeSet<Id>) -> Result<Option<Vec<u8>>> {
        while !walk.rest.is_empty() {
            self.budget.step()?;
            let name = Vec::from_iter(std::iter::from_fn(|| walk.rest.pop().filter(|&byte| byte != b'/')));
            match &name[..] {
                b"" | b"." => {}
                b".." => drop(walk.trail.pop()),
                _ => {
                    let Some(id) = self.child(walk.here(), &name).filter(|id| !barred.contains(id)) else {
                        return Ok(Some(name));
                    };
                    let Kind::Symlink(target) = &self.nodes[id].kind else {
                        walk.trail.push(id);
                        continue;
                    };
                    walk.links += 1;
                    ensure!(walk.links <= MAX_LINKS, "its path has more than {MAX_LINKS} symbolic links");
                    if target.starts_with(b"/") {
                        walk.trail.clear();
                    }
                    walk.rest.push(b'/');
                    walk.rest.extend(target.iter().rev());
                }
            }
        }
        Ok(None)
    }

    /// What a path leads to, through any symbolic links but the `barred` ones.
    pub fn follow(&self, path: &[u8], barred: &BTreeSet<Id>) -> Result<Option<Id>> {
        let mut walk = Walk::new(path);
        Ok(self.walk(&mut walk, barred)?.is_none().then(|| walk.here()))
    }

    /// The contents of the regular file that a path leads to.
    pub fn contents(&self, path: &[u8]) -> Result<Option<Extent>> {
        Ok(match self.follow(path, &BTreeSet::new())?.map(|id| &self.nodes[id].kind) {
            Some(Kind::File(extent)) => Some(*extent),
            _ => None,
        })
    }

    /// What a clean path names, which may be a symbolic link.
    pub fn find(&self, path: &[u8]) -> Result<Option<Id>> {
        let (folder, name) = split(path);
        Ok(self.follow(folder, &BTreeSet::new())?.and_then(|folder| self.child(folder, name)))
    }

    fn make_folders(&mut self, path: &[u8]) -> Result<Id> {
        let mut walk = Walk::new(path);
        loop {
            let missing = self.walk(&mut walk, &BTreeSet::new())?;
            ensure!(self.nodes[walk.here()].is_folder(), "a part of its path is not a folder");
            let Some(name) = missing else { return Ok(walk.here()) };
            self.budget.entry(name.len())?;
            self.nodes.push(Node::plain(Kind::Folder, 0o755));
            self.name(walk.here(), &name, self.nodes.len() - 1)?;
            walk.trail.push(self.nodes.len() - 1);
        }
    }

    fn name(&mut self, folder: Id, name: &[u8], id: Id) -> Result<()> {
        ensure!(name.len() <= MAX_NAME, "a name has more than {MAX_NAME} bytes");
        self.names.insert((folder, name.into()), id);
        Ok(())
    }

    /// Puts `node` at a clean path in place of what is there. A folder over a folder keeps its contents.
    pub fn put(&mut self, path: &[u8], node: Node) -> Result<Id> {
        let (folder, name) = split(path);
        let folder = self.make_folders(folder)?;
        let old = if path.is_empty() { Some(TOP) } else { self.child(folder, name) };
        match old {
            Some(id) if node.is_folder() && self.nodes[id].is_folder() => {
                self.nodes[id] = node;
                Ok(id)
            }
            Some(TOP) => bail!("the top of the root must be a folder"),
            _ => {
                self.nodes.push(node);
                self.name(folder, name, self.nodes.len() - 1)?;
                Ok(self.nodes.len() - 1)
            }
        }
    }

    /// Gives a node a further name.
    pub fn link(&mut self, path: &[u8], id: Id) -> Result<()> {
        ensure!(!path.is_empty() && !self.nodes[id].is_folder(), "a folder cannot have a hard link");
        let (folder, name) = split(path);
        let folder = self.make_folders(folder)?;
        self.name(folder, name, id)
    }
}
