//! The shared libraries that a program needs, by the word of this machine's `ldd`.

use crate::tool;
use anyhow::Result;
use std::path::Path;

/// What ldd says of a dynamically linked program.
pub fn listing(program: &Path) -> Result<String> {
    tool::output(tool::isolated("ldd").arg(program))
}

/// The same for a program that needs these `libraries`, and looks in these `folders` first. The loader is not shown
/// the program itself, which could name code for it to run.
pub fn listing_of(libraries: &[String], folders: &str) -> Result<String> {
    const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
    let mut command = tool::isolated(LOADER);
    command.args(["--library-path", folders, "--preload", &libraries.join(":"), "/bin/true"]);
    let mut listing = tool::output(command.env("LD_TRACE_LOADED_OBJECTS", "1"))?;
    for name in libraries {
        if !listing.split_whitespace().any(|word| word == name || word == LOADER && LOADER.ends_with(name)) {
            listing += &format!("{} => not found\n", name.escape_default());
        }
    }
    Ok(listing)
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
