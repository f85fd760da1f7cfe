//! An uncompressed initramfs, built in memory.

use anyhow::{Context, Result};
use artifacts::Scratch;
use artifacts::ldd::{self, libraries};
use cpio::NewcBuilder;
use cpio::newc::{ModeFileType, trailer};
use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io::Write;
use std::path::Path;

#[derive(Clone, Default)]
pub struct Initramfs {
    bytes: Vec<u8>,
    paths: HashSet<String>,
}

impl Initramfs {
    /// Adds an executable file and the folders above it, unless the path is taken.
    pub fn add(&mut self, path: &str, contents: &[u8]) -> Result<()> {
        let path = path.trim_start_matches('/');
        for (end, _) in path.match_indices('/') {
            self.entry(&path[..end], ModeFileType::Directory, &[])?;
        }
        self.entry(path, ModeFileType::Regular, contents)
    }

    pub fn add_file(&mut self, path: &str, source: &Path) -> Result<()> {
        self.add(path, &fs::read(source).with_context(|| format!("cannot read {}", source.display()))?)
    }

    /// Adds a file with the shared libraries that it needs: those in `own`, and else this machine's.
    pub fn add_program(
        &mut self,
        path: &str,
        contents: &[u8],
        own: &BTreeMap<String, Vec<u8>>,
    ) -> Result<()> {
        self.add(path, contents)?;
        for (path, source) in libraries(&ldd(contents)?) {
            if let Some(library) = path.strip_prefix("/lib/").and_then(|name| own.get(name)) {
                self.add(&path, library)?;
            } else if !self.paths.contains(path.trim_start_matches('/')) {
                self.add_file(&path, Path::new(source))?;
            }
        }
        Ok(())
    }

    /// Adds `program` as `nsvsm`.
    pub fn add_nsvsm(&mut self, program: &Path) -> Result<()> {
        let contents = fs::read(program).with_context(|| format!("cannot read {}", program.display()))?;
        self.add_program("bin/nsvsm", &contents, &BTreeMap::new())
    }

    /// Adds `/dev/null`, without which a Rust program that has no console does not start.
    pub fn add_null_device(&mut self) -> Result<()> {
        self.entry("dev", ModeFileType::Directory, &[])?;
        let header = NewcBuilder::new("dev/null").mode(0o666).rdev_major(1).rdev_minor(3);
        header.set_mode_file_type(ModeFileType::Char).write(&mut self.bytes, 0).finish()?;
        Ok(())
    }

    pub fn finish(self) -> Result<Vec<u8>> {
        Ok(trailer(self.bytes)?)
    }

    fn entry(&mut self, path: &str, kind: ModeFileType, contents: &[u8]) -> Result<()> {
        if self.paths.insert(path.to_owned()) {
            let size = contents.len().try_into().with_context(|| format!("{path} is larger than 4 GiB"))?;
            let header = NewcBuilder::new(path).ino(self.paths.len() as u32).mode(0o755);
            let mut writer = header.set_mode_file_type(kind).write(&mut self.bytes, size);
            writer.write_all(contents)?;
            writer.finish()?;
        }
        Ok(())
    }
}

/// What ldd says of `program`, which is nothing unless it is linked dynamically.
fn ldd(program: &[u8]) -> Result<String> {
    if !program.starts_with(b"\x7fELF") {
        return Ok(String::new());
    }
    let folder = Scratch::new("ldd")?;
    let file = folder.path().join("program");
    fs::write(&file, program)?;
    let listing = ldd::listing(&file).unwrap_or_default();
    Ok(without_neighbours(&listing, folder.path()))
}

/// What a run path such as `$ORIGIN/../lib` finds from the temporary `folder` is anyone's file, so it does
/// not count as found.
fn without_neighbours(listing: &str, folder: &Path) -> String {
    let line = |line: &str| match line.split_once(" => ") {
        Some((name, source)) if Path::new(source).starts_with(folder) => format!("{name} => not found\n"),
        _ => format!("{line}\n"),
    };
    listing.lines().map(line).collect()
}

/// The shared libraries that `program` needs and this machine lacks.
pub fn missing_libraries(program: &[u8]) -> Result<Vec<String>> {
    Ok(ldd::missing(&ldd(program)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_libraries_that_are_files_are_taken() {
        let listing = "\tlinux-vdso.so.1 (0x7ffc)\n\tlibc.so.6 => /a b/libc.so.6 (0x7f00)\n\
                       \tlibgone.so => not found\n\t/lib64/ld.so.2 (0x7f01)\n\
                       \tlibplanted.so => /tmp/x/../lib/libplanted.so (0x7f02)\n";
        assert_eq!(
            libraries(&without_neighbours(listing, Path::new("/tmp/x"))).collect::<Vec<_>>(),
            [("/lib/libc.so.6".into(), "/a b/libc.so.6"), ("/lib64/ld.so.2".into(), "/lib64/ld.so.2")]
        );
    }
}
