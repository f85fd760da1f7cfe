//! What is kept of a container between commands: a folder under `--root`, with a record and the gate.

use crate::process::{Birth, Process};
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, Path, PathBuf};
use std::str::FromStr;

const RECORD: &str = "record.json";
const VERSION: u32 = 1;

/// A name that `nsvsm container` takes, and so is safe as one part of a path.
#[derive(Clone, Debug, PartialEq)]
pub struct Id(String);

impl FromStr for Id {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        container_run::records::parse_name(text).map(Self).map_err(anyhow::Error::msg)
    }
}

impl Id {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Creating,
    Created,
    Running,
    Stopped,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    pub bundle: PathBuf,
    pub annotations: BTreeMap<String, String>,
    /// The folder that holds the built app. It goes with the container.
    pub workspace: Option<PathBuf>,
    /// The folder that was made for the receipt. It goes with the container only if it is empty.
    pub proof: Option<PathBuf>,
    pub process: Option<Birth>,
}

pub struct Container {
    folder: PathBuf,
    handle: File,
    pub record: Record,
}

impl Container {
    /// Takes the id, which must be free.
    pub fn new(root: &Path, id: &Id) -> Result<Self> {
        let folder = root.join(&id.0);
        let made = DirBuilder::new().recursive(true).mode(0o700).create(root);
        match made.and_then(|()| DirBuilder::new().mode(0o700).create(&folder)) {
            Err(_) if folder.is_dir() => bail!("container {} already exists", id.0),
            made => made.with_context(|| format!("cannot make {}", folder.display()))?,
        }
        Self::open(root, id)
    }

    pub fn exists(root: &Path, id: &Id) -> bool {
        root.join(&id.0).try_exists().unwrap_or(true)
    }

    pub fn open(root: &Path, id: &Id) -> Result<Self> {
        // podman and containerd know these words.
        ensure!(Self::exists(root, id), "container {} does not exist", id.0);
        let folder = path::absolute(root)?.join(&id.0);
        let handle = File::open(&folder).with_context(|| format!("cannot open {}", folder.display()))?;
        let record = match fs::read(folder.join(RECORD)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Record { version: VERSION, ..Record::default() }
            }
            bytes => serde_json::from_slice(&bytes?).context("the container's record is damaged")?,
        };
        ensure!(record.version == VERSION, "the container was created by a newer nsvsm-oci");
        Ok(Self { folder, handle, record })
    }

    /// Waits for any other command that has locked it.
    pub fn lock(&self) -> Result<()> {
        Ok(self.handle.lock()?)
    }

    /// Replaces the stored record at once.
    pub fn save(&self) -> Result<()> {
        let draft = self.folder.join("draft");
        fs::write(&draft, serde_json::to_vec(&self.record)?)
            .and_then(|()| fs::rename(&draft, self.folder.join(RECORD)))
            .with_context(|| format!("cannot write in {}", self.folder.display()))
    }

    /// It exists from the end of `create` until `start`.
    pub fn gate(&self) -> PathBuf {
        self.folder.join("gate")
    }

    pub fn process(&self) -> Result<Option<Process>> {
        self.record.process.map_or(Ok(None), Birth::find)
    }

    pub fn status(&self) -> Result<Status> {
        Ok(match self.process()? {
            Some(_) if self.gate().exists() => Status::Created,
            Some(_) => Status::Running,
            None if self.record.process.is_none() => Status::Creating,
            None => Status::Stopped,
        })
    }

    /// Ends its process too.
    pub fn remove(self) -> Result<()> {
        self.process()?.iter().try_for_each(Process::end)?;
        if let Some(proof) = &self.record.proof {
            // This fails if there is a receipt.
            let _ = fs::remove_dir(proof);
        }
        self.record.workspace.iter().chain([&self.folder]).try_for_each(|folder| {
            let gone =
                |error: io::Error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) };
            fs::remove_dir_all(folder)
                .or_else(gone)
                .with_context(|| format!("cannot remove {}", folder.display()))
        })
    }
}
