//! Picks one image for linux/amd64 out of what an archive, a layout or an index offers.

use super::blobs::{Blob, Blobs};
use super::documents::{self, Descriptor, Manifest, Platform, Saved};
use super::local::Local;
use crate::digest::Digest;
use crate::limits::quoted;
use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeSet;

const MAX_NESTING: usize = 8;

/// One image's blobs.
pub struct Parts {
    /// Of its manifest.
    pub digest: Option<Digest>,
    pub configuration: Blob,
    pub layers: Vec<Blob>,
}

/// Docker's newer archives are OCI layouts too, and only in that form do they have a manifest's digest.
pub fn in_local(local: &mut Local, name: Option<&str>) -> Result<Parts> {
    let index: Option<Manifest> = local.json("index.json")?;
    let mut offered = index.and_then(|index| index.manifests).unwrap_or_default();
    offered.retain(|descriptor| !descriptor.is_attachment());
    if offered.is_empty() {
        let saved = local.json("manifest.json")?.context(
            "it holds no image: there is none in an index.json or a manifest.json; if it is a root's files, \
             unpack it and name the folder",
        )?;
        return in_saved(local, saved, name);
    }
    let offered = named(offered, name, Descriptor::names)?;
    let chosen = for_our_platform(&offered)?;
    let is_rival = |other: &Descriptor| {
        let platforms_tell = other.platform.is_some() && other.names() == chosen.names();
        other.digest != chosen.digest
            && other.platform.as_ref().is_none_or(Platform::is_ours)
            && !platforms_tell
    };
    ensure!(!offered.iter().any(is_rival), several(&offered, Descriptor::names));
    let text = manifest(local, chosen)?;
    in_manifest(local, chosen.digest.clone(), &text)
}

/// Follows indexes down from the document `text`, which has this digest.
pub fn in_manifest(blobs: &mut dyn Blobs, mut digest: Digest, text: &[u8]) -> Result<Parts> {
    let mut text = text.to_vec();
    for _ in 0..MAX_NESTING {
        let found: Manifest = documents::parse(&text).with_context(|| format!("the manifest {digest}"))?;
        ensure!(found.schema_version == 2, "the manifest has schema {}, and not 2", found.schema_version);
        match (found.manifests, found.config) {
            (Some(offered), None) => {
                let chosen = for_our_platform(&offered)?;
                text = manifest(blobs, chosen)?;
                digest = chosen.digest.clone();
            }
            (None, Some(configuration)) => {
                let kind = &configuration.media_type;
                ensure!(
                    documents::is_configuration(kind),
                    "it is not a container image but {}",
                    quoted(kind)
                );
                let layers = found.layers.unwrap_or_default();
                ensure!(
                    !layers.iter().any(|layer| layer.media_type.ends_with("+encrypted")),
                    "it is encrypted"
                );
                let layers = layers.iter().map(Blob::new).collect();
                return Ok(Parts { digest: Some(digest), configuration: Blob::new(&configuration), layers });
            }
            _ => bail!("{digest} must be either an image's manifest or an index"),
        }
    }
    bail!("its indexes are nested more than {MAX_NESTING} deep")
}

fn manifest(blobs: &mut dyn Blobs, descriptor: &Descriptor) -> Result<Vec<u8>> {
    let blob = Blob { is_manifest: true, ..Blob::new(descriptor) };
    blobs.document(&blob).with_context(|| format!("the manifest {}", descriptor.digest))
}

/// The first of those that need the least of a processor. One that names no platform comes last.
fn for_our_platform(offered: &[Descriptor]) -> Result<&Descriptor> {
    let images = || offered.iter().filter(|descriptor| !descriptor.is_attachment());
    let ours = images().filter(|image| image.platform.as_ref().is_none_or(Platform::is_ours));
    ours.min_by_key(|image| (image.platform.is_none(), image.platform.as_ref().map(Platform::level)))
        .with_context(|| {
            let platforms = images().filter_map(|image| Some(image.platform.as_ref()?.to_string()));
            format!("the image is for {}, and only linux/amd64 runs", list(platforms))
        })
}

fn in_saved(local: &Local, saved: Vec<Saved>, name: Option<&str>) -> Result<Parts> {
    fn tags(image: &Saved) -> Vec<&str> {
        image.repo_tags.iter().flatten().map(String::as_str).collect()
    }
    let saved = named(saved, name, tags)?;
    let image = saved.first().context("its manifest.json lists no image")?;
    ensure!(saved.iter().all(|other| other.config == image.config), several(&saved, tags));
    // A file is named after its digest, but for a layer that ends in .tar.
    let blob = |path: &String| -> Result<Blob> {
        let digits = path.rsplit(['/', ':']).next().unwrap_or_default().trim_end_matches(".json");
        let digest = Digest::try_from(format!("sha256:{digits}")).ok();
        Ok(Blob { digest, ..local.blob(path)?.with_context(|| format!("{} is missing", quoted(path)))? })
    };
    let layers = image.layers.iter().flatten().map(blob).collect::<Result<_>>()?;
    Ok(Parts { digest: None, configuration: blob(&image.config)?, layers })
}

/// Those with exactly this name, or else those for which it is short.
fn named<T>(mut offered: Vec<T>, name: Option<&str>, names: fn(&T) -> Vec<&str>) -> Result<Vec<T>> {
    let Some(name) = name else { return Ok(offered) };
    let is_exact = offered.iter().any(|image| names(image).contains(&name));
    let endings = [format!("/{name}"), format!("/{name}:latest")];
    let matches = |known: &str| {
        if is_exact {
            known == name
        } else {
            endings.iter().any(|ending| format!("/{known}").ends_with(ending))
        }
    };
    let all = list(offered.iter().flat_map(names));
    offered.retain(|image| names(image).into_iter().any(matches));
    ensure!(!offered.is_empty(), "it has no image named {}; its names are: {all}", quoted(name));
    Ok(offered)
}

fn several<T>(offered: &[T], names: fn(&T) -> Vec<&str>) -> String {
    format!("it holds several images, so add :NAME; its names are: {}", list(offered.iter().flat_map(names)))
}

fn list(items: impl Iterator<Item = impl AsRef<[u8]>>) -> String {
    let items = Vec::from_iter(BTreeSet::from_iter(items.map(quoted)).into_iter().take(20));
    if items.is_empty() { "none".into() } else { items.join(", ") }
}
