//! Our own edk2 package, which makes the TPM platform out of OvmfPkgX64.

use anyhow::Result;
use artifacts::Key;
use std::fs;
use std::path::Path;

const FOLDER: &str = "SvsmPkg";

macro_rules! embedded {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../SvsmPkg/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = embedded![
    "Boot.c",
    "Boot.h",
    "Boot.inf",
    "NoPresence.c",
    "NoPresence.inf",
    "RuntimeCall.c",
    "RuntimeCall.h",
    "Shim.c",
    "Shim.h",
    "Svsm.c",
    "Svsm.dsc.inc",
    "Svsm.h",
    "Svsm.inf",
    "Switch.nasm",
    "Tpm.c",
    "Tpm.inf",
    "Variables.c",
    "Variables.inf",
    "build.sh",
];

/// The last step of the TPM platform's recipe.
pub const BUILD: &str = "source SvsmPkg/build.sh";

pub fn add_to(key: Key) -> Key {
    FILES.iter().fold(key, |key, (name, text)| key.with(name).with(text))
}

pub fn write_into(workspace: &Path) -> Result<()> {
    let folder = workspace.join(FOLDER);
    fs::create_dir(&folder)?;
    FILES.iter().try_for_each(|(name, text)| Ok(fs::write(folder.join(name), text)?))
}
