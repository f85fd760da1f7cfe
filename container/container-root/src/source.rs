//! What a user's SOURCE names.

use crate::compression::Compression;
use crate::folder::Keep;
use crate::image::{Place, Reference};
use crate::limits::quoted;
use crate::tar;
use anyhow::{Context, Result, bail, ensure};
use std::ffi::OsStr;
use std::fmt;
use std::fs::{self, File, Metadata};
use std::io::{ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

const ARCHIVE_ENDINGS: [&str; 5] = [".tar", ".tgz", ".gz", ".zst", ".oci"];

/// An image in an archive, a layout or a registry, or else a folder or an executable.
#[derive(Clone, Debug)]
pub struct Source(pub(crate) Form);

#[derive(Clone, Debug)]
pub enum Form {
    Image(Place),
    Folder(PathBuf, Keep),
    Executable(PathBuf),
}

impl Source {
    /// Looks at no more than the start of a local file, and asks no registry.
    pub fn parse(text: &OsStr) -> Result<Self> {
        let text = text.as_bytes();
        ensure!(!text.is_empty(), "the source is empty: name an image, a folder or an executable");
        let form = match split_at_colon(text) {
            Some((b"oci-archive" | b"docker-archive", rest)) => {
                let (path, name) = with_name(rest);
                ensure!(!inspect(&path)?.is_dir(), "{} is a folder; an OCI layout is oci:DIR", shown(&path));
                Form::Image(Place::Archive(path, name))
            }
            Some((b"oci", rest)) => {
                let (path, name) = with_name(rest);
                inspect(&path)?;
                ensure!(is_layout(&path), "{} is not a folder with oci-layout and index.json", shown(&path));
                Form::Image(Place::Layout(path, name))
            }
            Some((b"rootfs", rest)) => {
                let path = path(rest);
                ensure!(inspect(path)?.is_dir(), "{} is not a folder", shown(path));
                Form::Folder(path.into(), Keep::Attributes)
            }
            Some((b"docker", [b'/', b'/', rest @ ..])) => {
                Form::Image(Place::Registry(Reference::parse(&String::from_utf8_lossy(rest))?))
            }
            Some((b"docker-daemon" | b"containers-storage", _)) => {
                bail!(
                    "an engine's own store cannot be read: save the image with `docker save` or `podman save`"
                )
            }
            _ => bare(path(text))?,
        };
        Ok(Self(form))
    }

    /// The local file or folder, if any.
    pub fn path(&self) -> Option<&Path> {
        match &self.0 {
            Form::Image(Place::Registry(_)) => None,
            Form::Image(Place::Archive(path, _) | Place::Layout(path, _))
            | Form::Folder(path, _)
            | Form::Executable(path) => Some(path),
        }
    }
}

/// The path or the reference, with no control characters.
impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.0 {
            Form::Image(Place::Registry(reference)) => reference.fmt(formatter),
            _ => formatter.write_str(&self.path().map(shown).unwrap_or_default()),
        }
    }
}

fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn shown(path: &Path) -> String {
    path.to_string_lossy().replace(char::is_control, "?")
}

fn split_at_colon(text: &[u8]) -> Option<(&[u8], &[u8])> {
    text.iter().position(|&byte| byte == b':').map(|at| (&text[..at], &text[at + 1..]))
}

/// Splits `PATH[:NAME]`. Both may hold colons, so the longest path that exists counts.
fn with_name(text: &[u8]) -> (PathBuf, Option<String>) {
    let mut ends = (0..=text.len()).rev().filter(|&at| text.get(at).is_none_or(|&byte| byte == b':'));
    let end = ends.find(|&end| path(&text[..end]).exists()).unwrap_or(text.len());
    let name = text.get(end + 1..).filter(|name| !name.is_empty());
    (path(&text[..end]).into(), name.map(|name| String::from_utf8_lossy(name).into_owned()))
}

fn inspect(path: &Path) -> Result<Metadata> {
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("{}: no such file or folder", quoted(shown(path)))
        }
        found => found.with_context(|| format!("cannot read {}", shown(path))),
    }
}

fn is_layout(folder: &Path) -> bool {
    ["oci-layout", "index.json"].iter().all(|name| folder.join(name).is_file())
}

/// A reference that cannot be a mistyped path: it has a port, a tag or a digest, and nothing local starts like it.
fn plain_reference(text: &Path) -> Option<Reference> {
    let text = text.to_str()?;
    let reference = Reference::parse(text).ok()?;
    let is_local = Path::new(&reference.host).symlink_metadata().is_ok()
        || ARCHIVE_ENDINGS.iter().any(|ending| reference.repository.ends_with(ending));
    (text.contains(':') && !is_local).then_some(reference)
}

fn bare(path: &Path) -> Result<Form> {
    if let Some(reference) = plain_reference(path) {
        return Ok(Form::Image(Place::Registry(reference)));
    }
    if path.is_relative() && !path.starts_with(".") && path.try_exists().is_ok_and(|exists| !exists) {
        bail!("{}: no such file or folder; an image in a registry is HOST/NAME:TAG", quoted(shown(path)));
    }
    let metadata = inspect(path)?;
    if metadata.is_dir() && is_layout(path) {
        return Ok(Form::Image(Place::Layout(path.into(), None)));
    } else if metadata.is_dir() {
        return Ok(Form::Folder(path.into(), Keep::Contents));
    } else if metadata.file_type().is_fifo() {
        return Ok(Form::Image(Place::Archive(path.into(), None)));
    }
    let name = shown(path);
    ensure!(metadata.is_file(), "{name} is neither a file nor a folder");
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(512).read_to_end(&mut start));
    read.with_context(|| format!("cannot read {name}"))?;
    if tar::is_archive(&start) || Compression::of(&start).is_some() {
        Ok(Form::Image(Place::Archive(path.into(), None)))
    } else if start.starts_with(b"\x7fELF") {
        // 64 bits and little-endian, and then the type and the machine.
        let is_ours = start[4..].starts_with(&[2, 1]) && matches!(start.get(16..20), Some([2 | 3, 0, 62, 0]));
        ensure!(is_ours, "{name} is not a program for linux/amd64");
        Ok(Form::Executable(path.into()))
    } else if start.starts_with(b"#!") {
        bail!(
            "{name} is a script, which needs its interpreter: put it in an image that has one, and name that image"
        )
    } else {
        bail!("{name} is neither an image's archive nor an executable for linux/amd64")
    }
}
