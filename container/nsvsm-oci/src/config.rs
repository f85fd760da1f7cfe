//! A bundle's `config.json`, as the OCI runtime specification defines it.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

const MAX_SIZE: u64 = 16 << 20;

/// With these, containerd and then CRI-O and podman mark the container that holds a pod's namespaces.
const CONTAINER_TYPES: [&str; 2] = ["io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType"];
/// With these they give a container's pod.
const PODS: [&str; 2] = ["io.kubernetes.cri.sandbox-name", "io.kubernetes.cri-o.SandboxID"];

#[derive(Deserialize)]
pub struct Mount {
    pub destination: PathBuf,
    #[serde(default, rename = "type")]
    pub kind: String,
    #[serde(default)]
    pub source: PathBuf,
}

#[derive(Deserialize)]
pub struct Namespace {
    #[serde(rename = "type")]
    kind: String,
    /// Of the one to join. Without it, a new one is wanted.
    pub path: Option<PathBuf>,
}

pub struct Config(Value);

impl Config {
    pub fn read(bundle: &Path) -> Result<Self> {
        let path = bundle.join("config.json");
        let read = || {
            let mut bytes = Vec::new();
            File::open(&path)?.take(MAX_SIZE + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() as u64 <= MAX_SIZE, "it has more than {} MiB", MAX_SIZE >> 20);
            Self::new(serde_json::from_slice(&bytes)?)
        };
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn new(json: Value) -> Result<Self> {
        let config = Self(json);
        ensure!(config.get::<String>("/ociVersion")?.starts_with("1."), "its ociVersion is not 1.x");
        Ok(config)
    }

    /// The setting at a JSON pointer. One that is absent has its type's default.
    pub fn get<T: DeserializeOwned + Default>(&self, pointer: &str) -> Result<T> {
        let value = self.0.pointer(pointer).filter(|value| !value.is_null());
        value
            .map_or(Ok(T::default()), T::deserialize)
            .with_context(|| format!("{pointer} in config.json is wrong"))
    }

    pub fn annotations(&self) -> Result<BTreeMap<String, String>> {
        self.get("/annotations")
    }

    /// `None` if the container is to share L1's.
    pub fn namespace(&self, kind: &str) -> Result<Option<Namespace>> {
        let all: Vec<Namespace> = self.get("/linux/namespaces")?;
        let found = all.into_iter().find(|namespace| namespace.kind == kind);
        Ok(found.map(|it| Namespace { path: it.path.filter(|path| !path.as_os_str().is_empty()), ..it }))
    }

    pub fn is_sandbox(&self) -> Result<bool> {
        let annotations = self.annotations()?;
        Ok(CONTAINER_TYPES.iter().any(|key| annotations.get(*key).is_some_and(|kind| kind == "sandbox")))
    }

    /// Whether an engine would give the container `id` this host name unasked: its id's start, its pod's, or L1's.
    pub fn is_default_host_name(&self, id: &str, name: &str) -> Result<bool> {
        let annotations = self.annotations()?;
        Ok(name.len() >= 12 && id.starts_with(name)
            || PODS.iter().any(|key| annotations.get(*key).is_some_and(|pod| pod == name))
            || rustix::system::uname().nodename().to_bytes() == name.as_bytes())
    }
}
