//! Writing files whole or not at all.

use super::claims::{Identity, Role, claim, destination};
use super::is_standard;
use crate::failure::{Failure, OrBadInput};
use anyhow::{Context, Result, bail, ensure};
use atomic_write_file::AtomicWriteFile;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A file that this command is going to write. Nothing is there before that, not even after a kill.
pub struct Output {
    /// As the user gave it.
    pub name: PathBuf,
    pub(super) target: Target,
}

pub(super) enum Target {
    /// Replaced in one step. The path has no links.
    File(PathBuf),
    /// A standard stream, a pipe or a device, which is written in place.
    Stream(File),
}

/// The standard stream that `path` names, as `-` and `/dev/stderr` do.
fn standard_stream(path: &Path) -> io::Result<Option<File>> {
    for stream in [io::stdout().as_fd(), io::stderr().as_fd()] {
        let stream = File::from(stream.try_clone_to_owned()?);
        let own = stream.metadata()?;
        if is_standard(path)
            || path.metadata().is_ok_and(|named| (named.dev(), named.ino()) == (own.dev(), own.ino()))
        {
            return Ok(Some(stream));
        }
    }
    Ok(None)
}

impl Output {
    /// Fails at once if `path` is an input, another output, or no place for a file. `-` is standard output.
    pub fn new(path: &Path) -> Result<Self, Failure> {
        let context = || format!("cannot write {}", path.display());
        let stream = standard_stream(path).with_context(context)?;
        let identity = match &stream {
            Some(stream) if is_standard(path) => Identity::of_standard_output(&stream.metadata()?),
            _ => Identity::of_path(path),
        };
        claim(identity, Role::Output, path)?;
        let target = || match stream {
            Some(stream) => Ok(Target::Stream(stream)),
            None if path.metadata().is_ok_and(|existing| !existing.is_file()) => {
                Ok(Target::Stream(File::options().write(true).open(path)?))
            }
            None => {
                ensure!(!path.as_os_str().as_encoded_bytes().ends_with(b"/"), "it names a folder");
                let place = destination(path)?;
                AtomicWriteFile::open(&place)?.discard()?;
                Ok(Target::File(place))
            }
        };
        Ok(Self { target: target().with_context(context)?, name: path.into() })
    }

    /// Whether it is a regular file, beside which others may go.
    pub fn is_file(&self) -> bool {
        matches!(self.target, Target::File(_))
    }

    /// Replaces what the file holds.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        write_all(&[(self, bytes)])
    }

    /// Removes what an earlier run has left there, so that it cannot pass for this one's.
    pub fn clear(&self) -> Result<()> {
        match &self.target {
            Target::File(place) if place.exists() => fs::remove_file(place).with_context(|| self.failure()),
            _ => Ok(()),
        }
    }

    pub(super) fn failure(&self) -> String {
        format!("cannot write {}", self.name.display())
    }

    /// An empty file to fill and read, for contents that are too large for memory. Committing it replaces this one.
    pub fn draft(&self) -> Result<AtomicWriteFile> {
        let Target::File(place) = &self.target else { bail!("{}: it is not a regular file", self.failure()) };
        AtomicWriteFile::options().read(true).open(place).with_context(|| self.failure())
    }

    fn stage(&self, bytes: &[u8]) -> io::Result<Option<AtomicWriteFile>> {
        let Target::File(place) = &self.target else { return Ok(None) };
        let mut file = AtomicWriteFile::open(place)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        Ok(Some(file))
    }
}

/// Writes files that belong together. None is replaced until all have found room.
pub fn write_all(outputs: &[(&Output, &[u8])]) -> Result<()> {
    let staged = outputs.iter().map(|(output, bytes)| output.stage(bytes).with_context(|| output.failure()));
    let staged = staged.collect::<Result<Vec<_>>>()?;
    for (output, bytes) in outputs {
        if let Target::Stream(stream) = &output.target {
            { stream }.write_all(bytes).with_context(|| output.failure())?;
        }
    }
    for ((output, _), file) in outputs.iter().zip(staged) {
        file.map(AtomicWriteFile::commit).transpose().with_context(|| output.failure())?;
    }
    Ok(())
}

/// Makes a folder for files that belong together, and keeps other runs out of it until the result is dropped.
pub fn folder(path: &Path) -> Result<File, Failure> {
    let lock = || {
        ensure!(!is_standard(path), "several files go there, so standard output will not do");
        fs::create_dir_all(path)?;
        let folder = File::open(path)?;
        let is_taken = matches!(folder.try_lock(), Err(fs::TryLockError::WouldBlock));
        ensure!(!is_taken, "another run is writing there: wait for it, or name another with --out");
        Ok(folder)
    };
    lock().or_cannot("use the folder", path)
}
