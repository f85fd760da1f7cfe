//! The folder of a built app.

use anyhow::{Context, Result, ensure};
use container_abi::{GUEST_FILE, INITDATA_FILE, Initdata, ROOT_FILE};
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

const VERSION: u32 = 1;

/// How the guest is kept from L1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// By the permissions of a VMPL.
    Vmpl,
    /// By a memory key of its own.
    Keyed,
}

impl Kind {
    /// As files and messages spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Vmpl => "vmpl",
            Self::Keyed => "keyed",
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Label {
    kind: Kind,
}

/// What `nsvsm container build` wrote.
pub struct App {
    /// It has the [`Self::FILES`].
    pub folder: PathBuf,
    /// The root's file, or a disk with the same contents.
    pub root: PathBuf,
    /// Which of the two generic guests it has.
    pub kind: Kind,
    /// Its identity.
    pub initdata: Initdata,
}

impl App {
    /// The file that marks the folder as an app's, and gives its version.
    pub const LABEL_FILE: &str = "nsvsm-app.toml";
    /// All of its files.
    pub const FILES: [&str; 4] = [Self::LABEL_FILE, INITDATA_FILE, GUEST_FILE, ROOT_FILE];

    /// The text of [`Self::LABEL_FILE`].
    pub fn label(kind: Kind) -> String {
        format!("version = {VERSION}\nkind = \"{}\"\n", kind.name())
    }

    /// Whether `folder` claims to be one.
    pub fn is_in(folder: &Path) -> bool {
        folder.join(Self::LABEL_FILE).exists()
    }

    /// Reads the small files, and sees that the others are there.
    pub fn open(folder: &Path) -> Result<Self> {
        fs::metadata(folder)?;
        ensure!(Self::is_in(folder), "it is not a folder that `nsvsm container build` wrote");
        // The app may be a stranger's, whose guest would be given whatever a link leads to.
        for name in Self::FILES {
            let facts =
                fs::symlink_metadata(folder.join(name)).with_context(|| format!("cannot read its {name}"))?;
            ensure!(facts.is_file(), "its {name} is a link, or otherwise not a regular file");
        }
        let Label { kind } =
            text::toml(&read(folder, Self::LABEL_FILE)?, VERSION).context(Self::LABEL_FILE)?.contents;
        let initdata = Self::identity(folder)?;
        Ok(Self { folder: folder.into(), root: folder.join(ROOT_FILE), kind, initdata })
    }

    /// Reads the description alone.
    pub fn identity(folder: &Path) -> Result<Initdata> {
        let bytes = read(folder, INITDATA_FILE)?;
        let initdata =
            Initdata::parse(text::decode(&bytes).unwrap_or_default().into()).context(INITDATA_FILE)?;
        ensure!(
            Initdata::new(initdata.description())?.text().as_bytes() == bytes,
            "the exact bytes of {INITDATA_FILE} are the app's identity, and an editor or git has changed them"
        );
        Ok(initdata)
    }
}

fn read(folder: &Path, name: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let limit = Initdata::MAX_SIZE as u64 + 1;
    let file = File::open(folder.join(name)).and_then(|file| file.take(limit).read_to_end(&mut bytes));
    file.map(|_| bytes).with_context(|| format!("cannot read its {name}"))
}
