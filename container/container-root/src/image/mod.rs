//! Finds an image wherever it is kept, and applies its layers.

mod blobs;
mod documents;
mod download;
mod http;
mod local;
mod reference;
mod registry;
mod select;

pub use reference::Reference;

use crate::compression;
use crate::digest::{Digest, Hashed};
use crate::layer::Layer;
use crate::limits::{Budget, amount, quoted};
use crate::process::Settings;
use crate::store::{CHUNK, Store};
use crate::tree::Tree;
use anyhow::{Context, Result, ensure};
use blobs::{Blob, Blobs};
use container_abi::Image;
use documents::Configuration;
use local::Local;
use registry::Registry;
use select::Parts;
use std::collections::BTreeMap;
use std::io::{self, BufReader, Read};
use std::path::PathBuf;

const MAX_LAYERS: usize = 1000;

/// Where an image is. An archive or a layout with several needs the name of one.
#[derive(Clone, Debug)]
pub enum Place {
    Archive(PathBuf, Option<String>),
    Layout(PathBuf, Option<String>),
    Registry(Reference),
}

/// Fills `tree` with the image's files.
pub fn unpack(
    place: &Place,
    tree: &mut Tree,
    store: &mut Store,
    progress: &mut dyn FnMut(&str),
) -> Result<(Image, Settings)> {
    let budget = tree.budget;
    let in_local = |mut local, name: &Option<String>| -> Result<(Parts, Box<dyn Blobs>)> {
        Ok((select::in_local(&mut local, name.as_deref())?, Box::new(local)))
    };
    let (parts, mut blobs) = match place {
        Place::Archive(path, name) => in_local(Local::archive(path, store, budget, progress)?, name)?,
        Place::Layout(path, name) => in_local(Local::Folder(path.clone()), name)?,
        Place::Registry(reference) => {
            progress(&format!("Fetching {reference}"));
            let mut registry = Registry::new(reference)?;
            let (digest, manifest) = registry.top_manifest()?;
            (select::in_manifest(&mut registry, digest, &manifest)?, Box::new(registry) as _)
        }
    };
    let text = blobs.document(&parts.configuration).context("the image's configuration")?;
    let Configuration { platform, rootfs, config } =
        documents::parse(&text).context("the image's configuration")?;
    ensure!(
        platform.is_ours(),
        "the image is for {}, and only linux/amd64 runs",
        quoted(platform.to_string())
    );
    let diff_ids = rootfs.diff_ids.unwrap_or_default();
    let count = parts.layers.len();
    ensure!(count <= MAX_LAYERS, "the image has more than {MAX_LAYERS} layers");
    ensure!(diff_ids.len() == count, "the image has {count} layers and {} diff_ids", diff_ids.len());

    let sizes = BTreeMap::from_iter(parts.layers.iter().map(|blob| (&blob.path, blob.size)));
    budget.stored_in(sizes.into_values().fold(0, u64::saturating_add));
    for (number, (blob, diff_id)) in (1..).zip(parts.layers.iter().zip(&diff_ids)) {
        progress(&format!("Reading layer {number} of {count} ({})", amount(blob.size)));
        let layer = read_layer(&mut *blobs, blob, diff_id, store, budget);
        layer.and_then(|layer| layer.apply(tree)).with_context(|| format!("layer {number}"))?;
    }
    let id = parts.configuration.digest.unwrap_or_else(|| Digest::of(&text));
    let image = Image { digest: parts.digest.as_ref().map(Digest::to_string), id: Some(id.to_string()) };
    Ok((image, config.unwrap_or_default()))
}

fn read_layer(
    blobs: &mut dyn Blobs,
    blob: &Blob,
    diff_id: &Digest,
    store: &mut Store,
    budget: &Budget,
) -> Result<Layer> {
    let mut stored = Hashed::new(blobs.open(blob)?.take(blob.size.saturating_add(1)), blob.digest.as_ref());
    let layer = compression::expand(budget.packed(&mut stored)).and_then(|plain| {
        let mut plain =
            BufReader::with_capacity(CHUNK / 4, Hashed::new(budget.expanded(plain), Some(diff_id)));
        let layer = Layer::read(&mut plain, store, budget)?;
        plain.into_inner().check(diff_id).context("it does not match its diff_id")?;
        Ok(layer)
    });
    // If the blob is damaged, that is the cause of whatever else went wrong.
    match io::copy(&mut stored, &mut io::sink()) {
        Ok(_) => blob.check(stored).and(layer),
        Err(error) => layer.and(Err(error.into())),
    }
}
