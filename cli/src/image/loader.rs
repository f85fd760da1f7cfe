//! The options by which a command turns an IGVM file into a launch.

use crate::failure::{Failure, OrBadInput, bad_input};
use crate::files;
use anyhow::{anyhow, bail};
use clap::Args;
use igvm_images::{Error, Launches, Loader, Plan, ZeroPages, check_ovmf, is_igvm};
use std::path::Path;

/// The ways in which hosts differ on an image's digest.
#[derive(Args, Clone, Copy, Default, PartialEq)]
#[command(about = None, long_about = None)]
pub(crate) struct LoaderOptions {
    /// The order in which an IGVM file is launched. A nested guest's image always has the file's.
    #[arg(long, value_enum, value_name = "ORDER", default_value = "qemu")]
    pub loader: Loader,
    /// How the host launches a page for which the file has no data.
    #[arg(long, value_enum, value_name = "KIND", default_value = "normal")]
    pub zero_pages: ZeroPages,
}

impl LoaderOptions {
    /// The launch of `file`. Says on standard error if it has two digests, or if QEMU would refuse it.
    pub(crate) fn predict(&self, path: &Path, file: &[u8]) -> Result<Plan, Error> {
        let launches = Launches::read(file, self.zero_pages)?;
        if let Some(refusal) = self.refusal(&launches) {
            eprintln!("note: {} would not launch: {refusal}", path.display());
        }
        Ok(self.choose(path, launches))
    }

    /// The launch of `file`, to run it. Says on standard error if it has two digests, and fails where QEMU
    /// does. A file that cannot be read gives an [`Error`] to downcast to.
    pub(crate) fn launch(&self, path: &Path, file: &[u8]) -> anyhow::Result<Plan> {
        let launches = Launches::read(file, self.zero_pages)?;
        if let Some(refusal) = self.refusal(&launches) {
            bail!("{refusal}. --loader file launches it all the same");
        }
        Ok(self.choose(path, launches))
    }

    /// Reads the file at `path` and says nothing.
    pub(super) fn launches(&self, path: &Path) -> Result<Launches, Failure> {
        Launches::read(&read_igvm(path)?, self.zero_pages).or_cannot("use", path)
    }

    /// For a command that was given no IGVM file.
    pub(crate) fn refuse(&self) -> Result<(), Failure> {
        if *self == Self::default() {
            Ok(())
        } else {
            bad_input("--loader and --zero-pages are for an IGVM file")
        }
    }

    fn refusal(&self, launches: &Launches) -> Option<String> {
        launches.qemu_refusals().into_iter().next().filter(|_| self.loader == Loader::Qemu)
    }

    fn choose(&self, path: &Path, launches: Launches) -> Plan {
        if launches.difference().is_some() {
            let (used, option, other) = match self.loader {
                Loader::Qemu => ("QEMU's", "file", Loader::File),
                Loader::File => ("the file's", "qemu", Loader::Qemu),
            };
            eprintln!(
                "note: {} has two launch digests. Using {used} order; --loader {option} gives {}",
                path.display(),
                hex::encode(launches.plan(other).measure())
            );
        }
        launches.into_plan(self.loader)
    }
}

/// Reads an image for a command that takes no plain OVMF.
pub(super) fn read_igvm(path: &Path) -> Result<Vec<u8>, Failure> {
    let file = files::read_image(path)?;
    if !is_igvm(&file) && check_ovmf(&file).is_ok() {
        let cause = anyhow!(
            "it is a plain OVMF, not an IGVM file, so QEMU's options decide its launch and its policy. \
             `nsvsm image measure` and `nsvsm image diff` take it with those"
        );
        return Err(cause).or_cannot("use", path);
    }
    Ok(file)
}
