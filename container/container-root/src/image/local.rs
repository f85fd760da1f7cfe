//! The files of a layout or an archive, which are read where they lie.

use super::blobs::{Blob, Blobs};
use super::documents;
use crate::compression::{self, Compression};
use crate::layer;
use crate::limits::{Budget, quoted};
use crate::store::{Extent, Section, Store};
use crate::tar::{self, Item};
use crate::tree::{Kind, Node, Tree};
use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

pub enum Local<'a> {
    Folder(PathBuf),
    /// With the place of each member in the file. Docker stores a repeated layer as a symbolic link.
    Archive(File, Tree<'a>),
}

impl<'a> Local<'a> {
    /// Lists an archive. One that is compressed or comes through a pipe is first copied into the store.
    pub fn archive(
        path: &Path,
        store: &mut Store,
        budget: &'a Budget,
        progress: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        let mut file = File::open(path)?;
        let metadata = file.metadata()?;
        let mut whole = Extent { offset: 0, size: metadata.len() };
        let mut start = [0; 16];
        if metadata.is_file() {
            budget.stored_in(whole.size);
            file.read_exact_at(&mut start, 0).context("it is too short for an archive")?;
        }
        if !metadata.is_file() || Compression::of(&start).is_some() {
            progress("Reading the archive");
            whole = store.add_all(compression::expand(file)?, |size| budget.data(size))?;
            file = store.file.try_clone()?;
        }
        let mut members = Tree::new(budget);
        let mut archive = Section { file: &file, rest: whole };
        while let Some(mut entry) = tar::next(&mut archive, budget)? {
            ensure!(entry.pieces.is_none(), "{} is stored as a sparse file", quoted(&entry.path));
            ensure!(entry.stored <= archive.rest.size, "the archive is cut short in {}", quoted(&entry.path));
            if let Item::Node(Node { kind: Kind::File(extent), .. }) = &mut entry.item {
                extent.offset = archive.rest.offset;
            }
            archive.skip(entry.stored + entry.padding());
            layer::put(&mut members, &entry.path, entry.item, None).with_context(|| quoted(&entry.path))?;
        }
        Ok(Self::Archive(file, members))
    }

    /// The regular file at `path`, if there is one.
    pub fn blob(&self, path: &str) -> Result<Option<Blob>> {
        let size = match self {
            Self::Archive(_, members) => members.contents(path.as_bytes())?.map(|extent| extent.size),
            Self::Folder(folder) => match fs::metadata(inside(folder, path)?) {
                Err(error) if error.kind() == ErrorKind::NotFound => None,
                found => Some(found?).filter(fs::Metadata::is_file).map(|metadata| metadata.len()),
            },
        };
        Ok(size.map(|size| Blob { path: path.into(), digest: None, size, is_manifest: false }))
    }

    /// The document at `path`, if there is one.
    pub fn json<T: DeserializeOwned>(&mut self, path: &'static str) -> Result<Option<T>> {
        let blob = self.blob(path)?;
        blob.map(|blob| documents::parse(&self.document(&blob)?)).transpose().context(path)
    }
}

fn inside(folder: &Path, path: &str) -> Result<PathBuf> {
    ensure!(
        path.split('/').all(|name| !matches!(name, "" | "..")),
        "{} leads out of the layout",
        quoted(path)
    );
    Ok(folder.join(path))
}

impl Blobs for Local<'_> {
    fn open(&mut self, blob: &Blob) -> Result<Box<dyn Read + '_>> {
        let found = self.blob(&blob.path)?.with_context(|| format!("{} is missing", quoted(&blob.path)))?;
        ensure!(found.size == blob.size, "it has {} bytes and should have {}", found.size, blob.size);
        Ok(match self {
            Self::Folder(folder) => Box::new(File::open(inside(folder, &blob.path)?)?),
            Self::Archive(file, members) => {
                Box::new(Section { file, rest: members.contents(blob.path.as_bytes())?.unwrap_or_default() })
            }
        })
    }
}
