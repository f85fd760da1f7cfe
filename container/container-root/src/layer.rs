//! Applies one layer to the tree, as the OCI image specification says.

use crate::limits::{Budget, quoted};
use crate::store::{BLOCK, Store};
use crate::tar::{self, Contents, Item};
use crate::tree::{self, Id, Kind, Node, Tree};
use anyhow::{Context, Result, ensure};
use std::collections::BTreeSet;
use std::io::{self, Read};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// The most that may follow an archive's end. Writers pad to a record, which is usually 10 KiB.
const MAX_TRAILER: u64 = 16 << 20;

/// A layer whose files' contents are in the store.
#[derive(Default)]
pub struct Layer {
    whiteouts: Vec<Vec<u8>>,
    items: Vec<(Vec<u8>, Item)>,
}

impl Layer {
    /// Reads an uncompressed layer to its very end.
    pub fn read(from: &mut impl Read, store: &mut Store, budget: &Budget) -> Result<Self> {
        let mut layer = Self::default();
        while let Some(mut entry) = tar::next(from, budget)? {
            if let Item::Node(Node { kind: Kind::File(extent), .. }) = &mut entry.item {
                let size = extent.size;
                let added =
                    budget.data(size.div_ceil(BLOCK).saturating_mul(BLOCK)).and_then(|()| {
                        match &entry.pieces {
                            Some(pieces) => store.add(Contents::new(&mut *from, pieces), size),
                            None => store.add(&mut *from, size),
                        }
                    });
                *extent = added.with_context(|| quoted(&entry.path))?;
            }
            io::copy(&mut from.take(entry.padding()), &mut io::sink())?;
            let (folder, name) = tree::split(&entry.path);
            // AUFS keeps its own books in such folders.
            if folder.split(|&byte| byte == b'/').any(|name| name.starts_with(WHITEOUT)) {
                continue;
            }
            if name.starts_with(WHITEOUT) {
                layer.whiteouts.push(entry.path);
            } else {
                layer.items.push((entry.path, entry.item));
            }
        }
        let trailer = io::copy(&mut from.take(MAX_TRAILER + 1), &mut io::sink())?;
        ensure!(trailer <= MAX_TRAILER, "more than {} MiB follow the archive's end", MAX_TRAILER >> 20);
        budget.data(trailer)?;
        Ok(layer)
    }

    /// Whiteouts go first wherever they stand, since they hide only what lower layers hold.
    pub fn apply(self, tree: &mut Tree) -> Result<()> {
        // A layer can move a file, with a hard link to it and a whiteout.
        let lower_targets = Vec::from_iter(self.items.iter().map(|(_, item)| match item {
            Item::HardLink(target) => tree.find(target).ok().flatten(),
            Item::Node(_) => None,
        }));
        if !self.whiteouts.is_empty() {
            self.hide(tree)?;
        }
        for ((path, item), lower_target) in self.items.into_iter().zip(lower_targets) {
            put(tree, &path, item, lower_target).with_context(|| quoted(&path))?;
        }
        Ok(())
    }

    fn hide(&self, tree: &mut Tree) -> Result<()> {
        // A folder that replaces a link is often marked as opaque, which says nothing about the link's target.
        let replaced = self.items.iter().filter_map(|(path, _)| tree.find(path).ok().flatten());
        let replaced =
            BTreeSet::from_iter(replaced.filter(|&id| matches!(tree.node(id).kind, Kind::Symlink(_))));
        let mut hidden = Vec::new();
        for path in &self.whiteouts {
            let (folder, name) = tree::split(path);
            let folder = tree.follow(folder, &replaced).with_context(|| quoted(path))?;
            hidden.extend(folder.map(|folder| (folder, name)));
        }
        for (folder, name) in hidden {
            if name == OPAQUE {
                tree.empty(folder);
            } else {
                tree.remove(folder, &name[WHITEOUT.len()..]);
            }
        }
        Ok(())
    }
}

/// Adds an entry. A hard link whose target is gone takes `lower_target`.
pub fn put(tree: &mut Tree, path: &[u8], item: Item, lower_target: Option<Id>) -> Result<()> {
    match item {
        Item::Node(node) => tree.put(path, node).map(drop),
        Item::HardLink(target) => {
            let id = tree.find(&target)?.or(lower_target);
            tree.link(
                path,
                id.with_context(|| format!("it is a hard link to {}, which is missing", quoted(&target)))?,
            )
        }
    }
}
