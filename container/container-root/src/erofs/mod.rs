//! Makes an uncompressed EROFS around the contents in the store.
//!
//! After the superblock come the files' contents, then the listings and link targets that are too long to lie beside
//! their inodes, and then the inodes. Those are in breadth-first order, so that the top folders share a few blocks,
//! and so do the files of one folder. Any change to these bytes changes the identity of every app.

mod format;

use crate::store::{BLOCK, CHUNK, Store};
use crate::tree::{Id, Kind, TOP, Tree};
use format::{Entry, Inode, SLOT, Superblock};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use zerocopy::IntoBytes;

/// The C library takes inode 0 for a deleted entry.
const FIRST_INODE: u64 = 2;

#[derive(Clone, Copy, Default)]
struct Place {
    parent: Id,
    links: u32,
    inode: u64,
    /// Among the long listings and targets.
    block: Option<u64>,
}

struct Plan<'a> {
    tree: &'a Tree<'a>,
    /// The nodes that have a name.
    order: Vec<Id>,
    /// By [`Id`].
    places: Vec<Place>,
    long_blocks: u64,
    inode_blocks: u64,
}

impl<'a> Plan<'a> {
    fn new(tree: &'a Tree) -> Self {
        let places = vec![Place::default(); tree.size()];
        let mut plan = Self { tree, order: vec![TOP], places, long_blocks: 0, inode_blocks: 0 };
        plan.count_links();
        plan.place_inodes();
        plan
    }

    fn count_links(&mut self) {
        self.places[TOP].links = 2;
        let mut done = 0;
        while let Some(&parent) = self.order.get(done) {
            for (_, id) in self.tree.children(parent) {
                if self.places[id].links == 0 {
                    self.order.push(id);
                }
                self.places[id].links += 1;
                if self.tree.node(id).is_folder() {
                    self.places[id] = Place { parent, links: 2, ..Place::default() };
                    self.places[parent].links += 1;
                }
            }
            done += 1;
        }
    }

    fn place_inodes(&mut self) {
        let mut end = FIRST_INODE * SLOT;
        for &id in &self.order {
            let mut size = (size_of::<Inode>() + format::xattrs(&self.tree.node(id).xattrs).0.len()) as u64;
            let data = self.data(id).len() as u64;
            if size + data < BLOCK {
                size += data;
            } else if data > 0 {
                self.places[id].block = Some(self.long_blocks);
                self.long_blocks += data.div_ceil(BLOCK);
            }
            // The top's number has only 16 bits, which the second block does not exceed.
            if end % BLOCK + size > BLOCK {
                end = end.next_multiple_of(BLOCK);
            }
            self.places[id].inode = end / SLOT;
            end += size.next_multiple_of(SLOT);
        }
        self.inode_blocks = end.div_ceil(BLOCK);
    }

    /// A folder's listing or a link's target. Its size does not depend on where inodes are placed.
    fn data(&self, id: Id) -> Vec<u8> {
        match &self.tree.node(id).kind {
            Kind::Symlink(target) => target.to_vec(),
            Kind::Folder => {
                let dots = [(&b"."[..], id), (b"..", self.places[id].parent)];
                let mut entries =
                    Vec::from_iter(self.tree.children(id).chain(dots).map(|(name, id)| Entry {
                        name,
                        inode: self.places[id].inode,
                        file_type: format::file_type(&self.tree.node(id).kind).1,
                    }));
                entries.sort_by_key(|entry| entry.name);
                format::listing(&entries)
            }
            _ => Vec::new(),
        }
    }

    /// An inode with all that lies beside it. `block` is where its data starts, if that lies elsewhere.
    fn inode(&self, id: Id, serial: u32, block: Option<u64>) -> Vec<u8> {
        let node = self.tree.node(id);
        let data = self.data(id);
        let inline = if block.is_none() { &data[..] } else { &[] };
        let (xattrs, xattr_count) = format::xattrs(&node.xattrs);
        let inode = Inode {
            format: if inline.is_empty() { format::PLAIN } else { format::INLINE }.into(),
            xattr_count: xattr_count.into(),
            mode: (format::file_type(&node.kind).0 | node.permissions).into(),
            size: if let Kind::File(extent) = node.kind { extent.size } else { data.len() as u64 }.into(),
            block_or_device: match node.kind {
                Kind::CharacterDevice(number) | Kind::BlockDevice(number) => number.into(),
                _ => (block.unwrap_or(0) as u32).into(),
            },
            serial: serial.into(),
            uid: node.uid.into(),
            gid: node.gid.into(),
            seconds: node.mtime.0.into(),
            nanoseconds: node.mtime.1.into(),
            links: self.places[id].links.into(),
            ..Inode::default()
        };
        [inode.as_bytes(), &xattrs, inline].concat()
    }
}

/// Completes the file system, and returns its size in blocks. The limits on a source keep that within 32 bits.
pub fn write(tree: &Tree, store: Store) -> io::Result<u64> {
    let plan = Plan::new(tree);
    let contents = |id| match tree.node(id).kind {
        Kind::File(extent) if extent.size > 0 => Some(extent),
        _ => None,
    };
    let file = store.file;
    let (file_blocks, first_long_block) =
        store.compact(plan.order.iter().copied().filter_map(contents).collect())?;
    let first_inode_block = first_long_block + plan.long_blocks;
    let blocks = first_inode_block + plan.inode_blocks;

    let mut out = BufWriter::with_capacity(CHUNK, file);
    let mut position = out.seek(SeekFrom::Start(first_long_block * BLOCK))?;
    let mut write_at = |offset: u64, bytes: &[u8]| {
        out.write_all(&[0; BLOCK as usize][..(offset - position) as usize])?;
        position = offset + bytes.len() as u64;
        out.write_all(bytes)
    };
    let long_block = |id: Id| plan.places[id].block.map(|block| first_long_block + block);
    for &id in &plan.order {
        if let Some(block) = long_block(id) {
            write_at(block * BLOCK, &plan.data(id))?;
        }
    }
    write_at(first_inode_block * BLOCK, &[])?;
    for (serial, &id) in (1..).zip(&plan.order) {
        let block = contents(id).map(|extent| file_blocks[&extent]).or(long_block(id));
        write_at(first_inode_block * BLOCK + plan.places[id].inode * SLOT, &plan.inode(id, serial, block))?;
    }
    write_at(blocks * BLOCK, &[])?;
    out.flush()?;

    let superblock = Superblock {
        magic: format::MAGIC.into(),
        block_bits: BLOCK.ilog2() as u8,
        top_inode: (plan.places[TOP].inode as u16).into(),
        inodes: (plan.order.len() as u64).into(),
        blocks: (blocks as u32).into(),
        first_inode_block: (first_inode_block as u32).into(),
        ..Superblock::default()
    };
    file.write_all_at(superblock.as_bytes(), format::SUPERBLOCK_OFFSET)?;
    Ok(blocks)
}
