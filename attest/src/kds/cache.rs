//! Answers on disk, one file for each URL.

use crate::MAX_INPUT_SIZE;
use sha2::{Digest, Sha256};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Cache {
    folder: PathBuf,
}

impl Cache {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder: folder.join("v1") }
    }

    pub fn read(&self, url: &str, max_age: Option<Duration>) -> Option<Vec<u8>> {
        let file = File::open(self.path(url)).ok()?;
        if let Some(max_age) = max_age {
            file.metadata().ok()?.modified().ok()?.elapsed().ok().filter(|&age| age < max_age)?;
        }
        let mut bytes = Vec::new();
        file.take(MAX_INPUT_SIZE as u64).read_to_end(&mut bytes).ok()?;
        Some(bytes)
    }

    pub fn write(&self, url: &str, bytes: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(bytes)?;
        file.persist(self.path(url))?;
        Ok(())
    }

    fn path(&self, url: &str) -> PathBuf {
        self.folder.join(hex::encode(Sha256::digest(url)))
    }
}
