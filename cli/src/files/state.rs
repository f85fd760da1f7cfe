//! The value of `--state`: the file in which a VM keeps its TPM and its UEFI variables.

use super::claims::{Identity, Role, claim, destination, protect};
use super::is_standard;
use crate::failure::{Failure, OrBadInput};
use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
use snp_abi::state::{FILE_SIZE, Header};
use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;
use zerocopy::IntoBytes;

/// A state file that is fit for a boot, or is yet to be made.
pub struct StateFile {
    /// As the user gave it.
    name: PathBuf,
    /// Without links.
    pub place: PathBuf,
    contents: Contents,
}

#[derive(Clone, Copy, PartialEq)]
enum Contents {
    Missing,
    Blank,
    Used,
}

impl StateFile {
    /// Only the SVSM can tell whether the contents are whole. This catches the wrong file, and one that is in use.
    pub fn check(path: &Path) -> Result<Self, Failure> {
        claim(Identity::of_path(path), Role::Output, path)?;
        protect(&image_beside(path))?;
        let examine = || {
            let is_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/");
            ensure!(!is_standard(path) && !is_folder, "it must be a regular file");
            let place = destination(path)?;
            let contents = if place.try_exists()? {
                examine(&place)?
            } else {
                tempfile::tempfile_in(folder_of(&place)).map(|_| Contents::Missing)?
            };
            Ok(Self { name: path.into(), place, contents })
        };
        examine().or_cannot("use the state file", path)
    }

    /// Where the default image that made the state is kept.
    pub fn image(&self) -> PathBuf {
        image_beside(&self.name)
    }

    /// Makes a missing file. `default_image` is kept beside one that is still blank.
    pub fn prepare(&self, default_image: Option<&[u8]>) -> Result<()> {
        if self.contents == Contents::Missing {
            // Every block is written, so that a full disk cannot fail the TPM later.
            let mut blank = vec![0; FILE_SIZE];
            blank[..size_of::<Header>()].copy_from_slice(Header::blank().as_bytes());
            create(&self.place, &blank)?;
        }
        let name = self.name.display();
        match (self.contents, default_image) {
            (Contents::Used, _) => {}
            (_, None) => eprintln!("note: {name} gets a new TPM"),
            (_, Some(image)) => {
                create(&destination(&self.image())?, image)?;
                eprintln!("note: {name} gets a new TPM. Keep {name}.igvm with it: no other image opens it");
            }
        }
        Ok(())
    }
}

fn image_beside(state: &Path) -> PathBuf {
    state.with_added_extension("igvm")
}

fn folder_of(place: &Path) -> &Path {
    place.parent().unwrap_or(place)
}

fn examine(place: &Path) -> Result<Contents> {
    let metadata = place.metadata()?;
    ensure!(metadata.is_file(), "it is not a regular file");
    // Root could open it for writing whatever its mode.
    ensure!(
        !metadata.permissions().readonly(),
        "its mode lets nobody write, and every boot changes the state"
    );
    let file = File::options().read(true).write(true).open(place)?;
    // QEMU holds the lock while a VM runs. This one ends with `file`.
    if let Err(Errno::AGAIN | Errno::ACCESS) = fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
        bail!("another VM has it open");
    }
    let mut start = Vec::new();
    file.take(size_of::<Header>() as u64).read_to_end(&mut start)?;
    let remedy = "Restore it from a backup, or for a new TPM name a file that does not exist";
    let size = metadata.len();
    ensure!(size != 0, "it is empty. {remedy}");
    ensure!(start.starts_with(&Header::MAGIC), "it is no state file, or is damaged. {remedy}");
    ensure!(size >= FILE_SIZE as u64, "it is damaged: it has {size} of {FILE_SIZE} bytes. {remedy}");
    Ok(if start == Header::blank().as_bytes() { Contents::Blank } else { Contents::Used })
}

/// Whole or not at all, and never in place of a file that another run has made meanwhile.
fn create(place: &Path, contents: &[u8]) -> Result<()> {
    let write = || {
        let mut file = NamedTempFile::new_in(folder_of(place))?;
        file.write_all(contents)?;
        file.as_file().sync_all()?;
        match file.persist_noclobber(place) {
            Err(refusal) if refusal.error.kind() == ErrorKind::AlreadyExists => {
                bail!("another run has just made it")
            }
            result => result?,
        };
        Ok(File::open(folder_of(place))?.sync_all()?)
    };
    write().with_context(|| format!("cannot create {}", place.display()))
}
