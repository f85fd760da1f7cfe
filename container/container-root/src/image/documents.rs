//! What the builder needs of the JSON in OCI's and Docker's images. Go writes `null` for an empty list.

use crate::digest::Digest;
use crate::process::Settings;
use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::fmt;

const NAME_ANNOTATIONS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];

pub fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    serde_json::from_slice(text).context("it is malformed")
}

/// An image's manifest, or an index of manifests.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub schema_version: u32,
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    artifact_type: Option<String>,
    annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    fn annotation(&self, key: &str) -> Option<&str> {
        Some(self.annotations.as_ref()?.get(key)?)
    }

    /// The names that a layout has for it, the fullest first.
    pub fn names(&self) -> Vec<&str> {
        NAME_ANNOTATIONS.iter().filter_map(|key| self.annotation(key)).collect()
    }

    /// Whether it is a signature, an attestation or the like.
    pub fn is_attachment(&self) -> bool {
        self.artifact_type.as_deref().is_some_and(|kind| !is_configuration(kind))
            || self.annotation("vnd.docker.reference.type").is_some()
            || self.annotation("io.containerd.manifest.subject").is_some()
    }
}

/// Whether this is the media type of a container image's configuration.
pub fn is_configuration(media_type: &str) -> bool {
    matches!(
        media_type,
        "application/vnd.oci.image.config.v1+json" | "application/vnd.docker.container.image.v1+json"
    )
}

#[derive(Deserialize)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    pub fn is_ours(&self) -> bool {
        self.os == "linux" && self.architecture == "amd64"
    }

    /// The level of the instruction set that it needs.
    pub fn level(&self) -> &str {
        self.variant.as_deref().filter(|variant| !variant.is_empty()).unwrap_or("v1")
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}", self.os, self.architecture)
    }
}

#[derive(Deserialize)]
pub struct Configuration {
    #[serde(flatten)]
    pub platform: Platform,
    pub rootfs: Rootfs,
    pub config: Option<Settings>,
}

#[derive(Deserialize)]
pub struct Rootfs {
    pub diff_ids: Option<Vec<Digest>>,
}

/// One image in the `manifest.json` that `docker save` writes.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Saved {
    pub config: String,
    pub repo_tags: Option<Vec<String>>,
    pub layers: Option<Vec<String>>,
}
