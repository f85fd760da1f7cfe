//! The shared libraries that a program needs, by the word of this machine's `ldd`.

use crate::tool;
use anyhow::Result;
use std::path::Path;

/// What ldd says of a dynamically linked program.
pub fn listing(program: &Path) -> Result<String> {
    tool::output(tool::isolated("ldd").arg(program))
}

/// The libraries in a listing that this machine lacks.
pub fn missing(listing: &str) -> Vec<String> {
    listing.lines().filter_map(|line| line.trim().strip_suffix(" => not found")).map(str::to_owned).collect()
}

/// Where each library in a listing goes in another root, and where it is here. The loader keeps its path, and
/// the rest go where it looks without a cache.
pub fn libraries(listing: &str) -> impl Iterator<Item = (String, &str)> {
    listing.lines().filter_map(|line| {
        let (library, _address) = line.trim().rsplit_once(" (0x")?;
        match library.split_once(" => ") {
            Some((name, source)) if !name.contains('/') => Some((format!("/lib/{name}"), source)),
            Some((path, source)) => Some((path.to_owned(), source)),
            None => library.starts_with('/').then(|| (library.to_owned(), library)),
        }
    })
}
