//! L1's list of containers: a folder for each, which its supervisor keeps locked while it lives.

use crate::Kind;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

const FOLDER: &str = "/var/lib/nsvsm/containers";
const STATE_FILE: &str = "state.json";
/// With it, the path of a socket still fits.
const MAX_NAME: usize = 64;

/// The files that take a detached container's standard output and error.
pub const LOG_FILES: [&str; 2] = ["stdout", "stderr"];
/// The file that takes its receipt.
pub const RECEIPT_FILE: &str = "receipt.json";

/// Reads a container's name.
pub fn parse_name(text: &str) -> Result<String, String> {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
    let fits = is_plain && text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.len() <= MAX_NAME;
    let rule = || {
        format!("a name has up to {MAX_NAME} letters, digits, _ . and -, and starts with a letter or a digit")
    };
    fits.then(|| text.into()).ok_or_else(rule)
}

/// Where a container is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// Its guest is booting.
    Starting,
    /// Its workload has started.
    Running,
    /// It has a status.
    Exited,
    /// Its supervisor was killed, or L1 was restarted.
    Lost,
}

/// What is known of a container.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct State {
    /// Of this format.
    pub version: u32,
    /// No other container has it.
    pub name: String,
    /// Where it is in its life.
    pub phase: Phase,
    /// The supervisor's process.
    pub pid: u32,
    /// Whether its output goes to [`LOG_FILES`], and its record outlasts it.
    pub detached: bool,
    /// The app's folder, for people.
    pub app: String,
    /// The app's description.
    pub initdata: String,
    /// The guest's.
    pub kind: Kind,
    /// In bytes.
    pub memory: u64,
    /// The number of vCPUs.
    pub cpus: u8,
    /// As `--publish` takes them.
    pub ports: Vec<String>,
    /// What `container run` would have exited with.
    pub status: Option<u8>,
    /// Why it failed, or has no receipt.
    pub message: Option<String>,
}

impl State {
    /// The only version so far.
    pub const VERSION: u32 = 1;

    /// Whether its supervisor lives.
    pub fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Starting | Phase::Running)
    }

    /// It has the [`LOG_FILES`] and the [`RECEIPT_FILE`].
    pub fn folder(&self) -> PathBuf {
        Path::new(FOLDER).join(&self.name)
    }
}

/// Keeps others from adding, removing or reading records until it is dropped.
fn lock_all() -> Result<File> {
    let lock = || {
        DirBuilder::new().recursive(true).create(FOLDER)?;
        // VMMs reach their sockets here, whatever root's umask is. Nobody else may open it, and so hold its lock.
        for folder in Path::new(FOLDER).ancestors().take(2) {
            fs::set_permissions(folder, Permissions::from_mode(0o711))?;
        }
        let folder = File::open(FOLDER)?;
        folder.lock().map(|()| folder)
    };
    lock().with_context(|| format!("cannot use {FOLDER}, which needs root"))
}

/// `None` if there is none, or none that is worth keeping, which is then removed.
fn read(name: &str) -> Result<Option<State>> {
    let path = Path::new(FOLDER).join(name);
    let is_live = match File::open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        folder => matches!(folder?.try_lock_shared(), Err(TryLockError::WouldBlock)),
    };
    let state: Option<State> = match fs::read(path.join(STATE_FILE)) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        bytes => Some(
            serde_json::from_slice(&bytes?).with_context(|| format!("cannot read the record of {name}"))?,
        ),
    };
    match state {
        Some(state) if state.version != State::VERSION => bail!("the record of {name} needs a newer nsvsm"),
        Some(state) if is_live || state.phase == Phase::Exited && state.detached => Ok(Some(state)),
        Some(state) if state.detached => Ok(Some(State { phase: Phase::Lost, ..state })),
        _ => Ok(fs::remove_dir_all(path).map(|()| None)?),
    }
}

/// Whether there may be a container of that name. Anyone can ask.
pub fn exists(name: &str) -> bool {
    Path::new(FOLDER).join(name).exists()
}

/// The container of that name.
pub fn find(name: &str) -> Result<State> {
    let _lock = lock_all()?;
    read(name)?.with_context(|| format!("there is no container named {name}"))
}

/// All of them, by name.
pub fn list() -> Result<Vec<State>> {
    if !Path::new(FOLDER).exists() {
        return Ok(Vec::new());
    }
    let _lock = lock_all()?;
    let names = fs::read_dir(FOLDER)?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let mut states = names.filter_map(|name| read(&name).transpose()).collect::<Result<Vec<_>>>()?;
    states.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(states)
}

/// Removes the record of a container that has ended, with its logs and its receipt.
pub fn remove(name: &str) -> Result<()> {
    let _lock = lock_all()?;
    let state = read(name)?.with_context(|| format!("there is no container named {name}"))?;
    ensure!(!state.is_live(), "{name} is running: stop it first");
    Ok(fs::remove_dir_all(state.folder())?)
}

/// A supervisor's own record. Dropping it removes the record, unless the container is detached and has started.
pub struct Record {
    state: State,
    has_started: bool,
    _lock: File,
}

impl Record {
    /// Fails if the name is taken.
    pub fn create(state: State) -> Result<Self> {
        let _all = lock_all()?;
        if let Some(other) = read(&state.name)? {
            let remedy = if other.is_live() { "stop" } else { "remove" };
            bail!(
                "a container is named {0} already: choose another name, or `nsvsm container {remedy} {0}`",
                other.name
            );
        }
        fs::create_dir(state.folder())?;
        fs::set_permissions(state.folder(), Permissions::from_mode(0o711))?;
        let lock = File::open(state.folder())?;
        lock.lock()?;
        let record = Self { state, has_started: false, _lock: lock };
        record.save(STATE_FILE, &serde_json::to_vec(&record.state)?)?;
        Ok(record)
    }

    /// What it says.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// Changes what it says.
    pub fn update(&mut self, change: impl FnOnce(&mut State)) -> Result<()> {
        change(&mut self.state);
        self.has_started |= self.state.phase == Phase::Running;
        self.save(STATE_FILE, &serde_json::to_vec(&self.state)?)
    }

    /// Writes a file in its folder whole, for root alone.
    pub fn save(&self, name: &str, contents: &[u8]) -> Result<()> {
        let save = || -> Result<()> {
            let mut file = tempfile::NamedTempFile::new_in(self.state.folder())?;
            file.write_all(contents)?;
            file.as_file().sync_all()?;
            Ok(file.persist(self.state.folder().join(name)).map(drop)?)
        };
        save().with_context(|| format!("cannot write {name} in {}", self.state.folder().display()))
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        if !(self.state.detached && self.has_started) {
            let _all = lock_all();
            // What is left of it goes at the next look.
            let _ = fs::remove_dir_all(self.state.folder());
        }
    }
}
