//! The options by which a command turns an IGVM file or a plain OVMF into a launch.

use super::loader::LoaderOptions;
use super::ovmf::{BootOptions, MachineOptions};
use crate::failure::{Failure, OrBadInput, bad_input};
use crate::files;
use anyhow::Context;
use clap::Args;
use igvm_images::{OvmfLaunch, Plan, check_ovmf, is_igvm};
use std::path::Path;

/// How a host launches a file. Each option is for one kind of file, and is refused for the other.
#[derive(Args)]
#[command(about = None, long_about = None)]
pub(crate) struct LaunchOptions {
    #[command(flatten)]
    pub loader: LoaderOptions,
    #[command(flatten)]
    pub machine: MachineOptions,
    #[command(flatten)]
    pub boot: BootOptions,
}

impl LaunchOptions {
    /// The launch of `file`, which was read from `path`: an IGVM file or a plain OVMF.
    pub(crate) fn predict(&self, path: &Path, file: &[u8]) -> Result<Plan, Failure> {
        self.check(&[(path, file)])?;
        let launch = (!is_igvm(file)).then(|| self.ovmf(path)).transpose()?;
        self.plan(path, file, launch.as_ref())
    }

    /// Reads two files and gives their launches. Each option goes to those of them that it is for.
    pub(crate) fn pair(&self, paths: [&Path; 2]) -> Result<[Plan; 2], Failure> {
        let contents = [files::read_image(paths[0])?, files::read_image(paths[1])?];
        let files = [0, 1].map(|index| (paths[index], contents[index].as_slice()));
        self.check(&files)?;
        let ovmf = files.iter().find(|(_, file)| !is_igvm(file));
        let launch = ovmf.map(|(path, _)| self.ovmf(path)).transpose()?;
        let [first, second] = files.map(|(path, file)| self.plan(path, file, launch.as_ref()));
        Ok([first?, second?])
    }

    /// Refuses a file of neither kind, and an option that is for none of `files`.
    pub(crate) fn check(&self, files: &[(&Path, &[u8])]) -> Result<(), Failure> {
        let others: Vec<_> = files.iter().filter(|(_, file)| !is_igvm(file)).collect();
        for (path, file) in &others {
            check_ovmf(file).context("it is not an IGVM file, nor a plain OVMF").or_cannot("use", path)?;
        }
        if others.len() == files.len() {
            self.loader.refuse()?;
        }
        if others.is_empty() {
            self.machine.refuse()?;
            if self.boot.kernel.is_some() {
                return bad_input(
                    "--kernel is for a plain OVMF: an IGVM file gets its kernel hashes when it is built",
                );
            }
        }
        Ok(())
    }

    /// How the plain OVMF at `path` is launched.
    fn ovmf(&self, path: &Path) -> Result<OvmfLaunch, Failure> {
        let machine = self.machine.launch().or_cannot("use", path)?;
        Ok(OvmfLaunch { kernel: self.boot.hashes()?, ..machine })
    }

    fn plan(&self, path: &Path, file: &[u8], launch: Option<&OvmfLaunch>) -> Result<Plan, Failure> {
        match launch.filter(|_| !is_igvm(file)) {
            Some(launch) => Plan::from_ovmf(file, launch),
            None => self.loader.predict(path, file),
        }
        .or_cannot("use", path)
    }
}
