//! The pieces of an image, and the places that hold them.

use super::documents::Descriptor;
use crate::digest::{Digest, Hashed};
use crate::limits::{MAX_DOCUMENT, amount};
use anyhow::{Result, ensure};
use std::io::Read;

/// What is known of a piece before it is read.
pub struct Blob {
    /// Within an archive or a layout.
    pub path: String,
    /// The layers in Docker's older archives have only their diff_ids.
    pub digest: Option<Digest>,
    pub size: u64,
    /// A registry serves manifests and indexes apart from the rest.
    pub is_manifest: bool,
}

impl Blob {
    pub fn new(descriptor: &Descriptor) -> Self {
        let Descriptor { digest, size, .. } = descriptor;
        Self { path: digest.path(), digest: Some(digest.clone()), size: *size, is_manifest: false }
    }

    /// Fails unless `read` has seen exactly this blob.
    pub fn check<R>(&self, read: Hashed<R>) -> Result<()> {
        ensure!(read.size >= self.size, "it ends after {} of its {} bytes", read.size, self.size);
        ensure!(read.size == self.size, "it has more than its {} bytes", self.size);
        self.digest.as_ref().map_or(Ok(()), |digest| read.check(digest))
    }
}

pub trait Blobs {
    /// The blob's bytes, unchecked.
    fn open(&mut self, blob: &Blob) -> Result<Box<dyn Read + '_>>;

    /// All of a small blob, checked.
    fn document(&mut self, blob: &Blob) -> Result<Vec<u8>> {
        ensure!(blob.size <= MAX_DOCUMENT, "it has more than {}", amount(MAX_DOCUMENT));
        let mut stream = Hashed::new(self.open(blob)?.take(blob.size + 1), blob.digest.as_ref());
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes)?;
        blob.check(stream).map(|()| bytes)
    }
}
