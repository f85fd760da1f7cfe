//! OVMF with SVSM support and without SMM, built from Debian's pinned edk2 source.

#![deny(missing_docs)]

mod pin;

use anyhow::{Context, Result};
use artifacts::{Cache, PinnedSource, step, tool};
use std::path::{Path, PathBuf};

const RECIPE: &str = include_str!("../build.sh");
const IMAGE: &str = "OVMF.fd";
const SOURCE: PinnedSource = PinnedSource {
    package: "edk2",
    suite: pin::SUITE,
    version: pin::VERSION,
    tarballs: pin::TARBALLS,
    variable: "NSVSM_EDK2_SOURCE",
};

/// Which of edk2's platforms an `OVMF.fd` is of.
#[derive(Clone, Copy)]
pub enum Platform {
    /// OvmfPkgX64, which boots anything.
    Ovmf,
    /// AmdSev, which boots only a kernel, initrd and command line whose hashes are in the launch image.
    AmdSev,
}

impl Platform {
    /// The path of our `OVMF.fd`, built if it is not cached. The two pinned tarballs come from the folder `tarballs`,
    /// else from the one that `$NSVSM_EDK2_SOURCE` names, else from Debian.
    pub fn build(self, cache: &Cache, tarballs: Option<&Path>) -> Result<PathBuf> {
        let name = if matches!(self, Self::Ovmf) { "ovmf" } else { "amdsev" };
        let entry = cache.entry(name, &SOURCE.key().with(RECIPE).with(toolchain()?), |entry| {
            let tarballs = SOURCE.get(cache, tarballs)?;
            let title = format!("Building OVMF ({name}) from edk2 {} (once, several minutes)", pin::VERSION);
            step(&title, || build(name, &tarballs, &entry.join(IMAGE))).context("cannot build OVMF")
        })?;
        Ok(entry.join(IMAGE))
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

fn build(platform: &str, tarballs: &[PathBuf], output: &Path) -> Result<()> {
    let folder = tool::build_folder("ovmf")?;
    let mut command = tool::isolated("bash");
    command.args(["-c", RECIPE, "build.sh"]).args(tarballs);
    tool::run(command.arg(output).arg(platform).current_dir(&folder).env("HOME", folder.path()))
}
