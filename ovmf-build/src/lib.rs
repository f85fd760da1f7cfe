//! OVMF with SVSM support and without SMM, built from Debian's pinned edk2 source.

#![deny(missing_docs)]

mod files;
mod pin;

use anyhow::{Context, Result};
use artifacts::{Cache, PinnedSource, step, tool};
use files::File;
use std::fs;
use std::path::{Path, PathBuf};

const IMAGE: &str = "OVMF.fd";
const SOURCE: PinnedSource = PinnedSource {
    package: "edk2",
    suite: pin::SUITE,
    version: pin::VERSION,
    tarballs: pin::TARBALLS,
    variable: "NSVSM_EDK2_SOURCE",
};

/// Which of edk2's platforms an `OVMF.fd` is of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Platform {
    /// OvmfPkgX64, which boots anything.
    Ovmf,
    /// AmdSev, which boots only a kernel, initrd and command line whose hashes are in the launch image.
    AmdSev,
    /// OvmfPkgX64 for an SVSM with a vTPM and a variable store: it measures what it boots, and has Secure Boot.
    Tpm,
}

impl Platform {
    /// The path of our `OVMF.fd`, built if it is not cached. The two pinned tarballs come from the folder `tarballs`,
    /// else from the one that `$NSVSM_EDK2_SOURCE` names, else from Debian.
    pub fn build(self, cache: &Cache, tarballs: Option<&Path>) -> Result<PathBuf> {
        let name = self.name();
        let key =
            self.files().fold(SOURCE.key(), |key, (path, text)| key.with(path).with(text)).with(toolchain()?);
        let entry = cache.entry(name, &key, |entry| {
            let tarballs = SOURCE.get(cache, tarballs)?;
            let title = format!("Building OVMF ({name}) from edk2 {} (once, several minutes)", pin::VERSION);
            step(&title, || self.compile(&tarballs, &entry.join(IMAGE))).context("cannot build OVMF")
        })?;
        Ok(entry.join(IMAGE))
    }

    fn name(self) -> &'static str {
        match self {
            Self::Ovmf => "ovmf",
            Self::AmdSev => "amdsev",
            Self::Tpm => "tpm-ovmf",
        }
    }

    fn own_files(self) -> &'static [File] {
        match self {
            Self::Ovmf => files::OVMF,
            Self::AmdSev => files::AMD_SEV,
            Self::Tpm => files::TPM,
        }
    }

    fn files(self) -> impl Iterator<Item = &'static File> {
        files::COMMON.iter().chain(self.own_files())
    }

    fn compile(self, tarballs: &[PathBuf], output: &Path) -> Result<()> {
        let folder = tool::build_folder("ovmf")?;
        for (path, text) in self.files() {
            let path = folder.path().join(path);
            path.parent().map(fs::create_dir_all).transpose()?;
            fs::write(path, text)?;
        }
        let mut command = tool::isolated("bash");
        command.arg(files::COMMON[0].0).args(tarballs).arg(output).arg(self.own_files()[0].0);
        tool::run(command.current_dir(&folder).env("HOME", folder.path()))
    }
}

/// The files that a folder with the source must hold.
pub fn tarball_names() -> impl Iterator<Item = &'static str> {
    pin::TARBALLS.into_iter().map(|(name, _)| name)
}

/// The versions of the tools whose output ends up in the image.
fn toolchain() -> Result<String> {
    [("gcc", "--version"), ("ld", "--version"), ("nasm", "-v"), ("iasl", "-v")]
        .iter()
        .map(|(program, flag)| tool::output(tool::isolated(program).arg(flag)))
        .collect()
}
