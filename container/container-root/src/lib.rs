//! Turns a container image into a read-only root with a dm-verity tree. See docs/reference/container-roots.md.
//!
//! Files' contents go straight into the output, and only their names and attributes stay in memory.

#![deny(missing_docs)]

mod compression;
mod digest;
mod erofs;
mod executable;
mod folder;
mod image;
mod layer;
mod limits;
mod process;
mod source;
mod store;
mod tar;
#[cfg(test)]
mod tests;
mod tree;
mod verity;

pub use process::Overrides;
pub use source::Source;

use anyhow::{Context, Result, anyhow};
use container_abi::{Image, Process, Root};
use limits::Budget;
use process::{Accounts, Settings};
use source::Form;
use std::fs::File;
use store::Store;
use tree::Tree;

/// A root that has been written, and what its source says about running it.
#[derive(Debug)]
pub struct Built {
    /// What identifies the output.
    pub root: Root,
    /// What identifies the source.
    pub image: Image,
    settings: Settings,
    accounts: Accounts,
}

impl Built {
    /// The process that `docker run` would start with these options.
    pub fn process(&self, overrides: &Overrides) -> Result<Process> {
        self.settings.process(overrides, &self.accounts)
    }
}

/// Writes the root of `source` to `out`, which must be empty and open for reading and writing.
///
/// `progress` gets short lines. Neither they nor an error hold control characters.
pub fn build(source: &Source, out: &mut File, progress: &mut dyn FnMut(&str)) -> Result<Built> {
    write_root(source, out, progress).map_err(|error| {
        anyhow!("cannot build {source}: {}", format!("{error:#}").replace(char::is_control, " "))
    })
}

fn write_root(source: &Source, out: &File, progress: &mut dyn FnMut(&str)) -> Result<Built> {
    let budget = Budget::default();
    let mut tree = Tree::new(&budget);
    let mut store = Store::new(out);
    let (image, settings) = match &source.0 {
        Form::Image(place) => image::unpack(place, &mut tree, &mut store, progress)?,
        Form::Folder(path, keep) => {
            folder::read(path, *keep, &mut tree, &mut store, progress)?;
            Default::default()
        }
        Form::Executable(path) => (Image::default(), executable::read(path, &mut tree, &mut store)?),
    };
    let accounts = Accounts::read(&tree, out)?;
    let blocks = erofs::write(&tree, store).context("cannot write the root")?;
    progress(&format!("Hashing a root of {}", limits::amount(blocks * Root::BLOCK_SIZE)));
    let hash = verity::append(out, blocks).context("cannot write the root")?;
    Ok(Built { root: Root { hash, blocks }, image, settings, accounts })
}
