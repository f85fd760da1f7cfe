//! `nsvsm image inspect`.

mod launch;
mod layout;

use super::loader::{LoaderOptions, read_igvm};
use crate::document::{Document, Format};
use crate::failure::{OrBadInput, Outcome};
use clap::Args;
use igvm_images::{Error, FileInfo};
use launch::Launch;
use serde::Serialize;
use std::fmt;
use std::path::PathBuf;

#[derive(Args)]
pub struct Arguments {
    /// The IGVM file, or - for standard input.
    file: PathBuf,
    #[command(flatten)]
    loader: LoaderOptions,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Inspection {
    igvm_version: u32,
    file_bytes: usize,
    platforms: Vec<String>,
    /// `None` if the file is not for SEV-SNP.
    launch: Option<Launch>,
}

impl Document for Inspection {
    const FORMAT: &str = "nested-svsm-image";
}

pub fn run(arguments: &Arguments) -> Outcome {
    let file = read_igvm(&arguments.file)?;
    let info = FileInfo::read(&file).or_cannot("use", &arguments.file)?;
    let plan = match arguments.loader.predict(&arguments.file, &file) {
        Err(Error::NotSnp) => None,
        result => Some(result.or_cannot("use", &arguments.file)?),
    };
    Ok(arguments.format.print(&Inspection {
        igvm_version: info.format_version,
        file_bytes: file.len(),
        platforms: info.platforms,
        launch: plan.as_ref().map(Launch::of),
    })?)
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Format       IGVM {}, {} bytes", self.igvm_version, self.file_bytes)?;
        writeln!(f, "Platforms    {}", self.platforms.join(", "))?;
        self.launch.iter().try_for_each(|launch| launch.fmt(f))
    }
}
