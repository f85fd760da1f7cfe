//! `nsvsm image`: commands on IGVM files.

mod build;
mod check;
mod digests;
mod inspect;
mod linux;
mod measure;
mod recipe;
mod sign;

use crate::failure::{Failure, OrBadInput, Outcome};
use crate::files;
use anyhow::Context;
use clap::{Args, Subcommand, ValueEnum};
use igvm_images::{MAX_FILE_SIZE, Plan, ZeroPages};
use sha2::{Digest, Sha256};
use std::path::Path;

#[derive(Subcommand)]
pub enum Command {
    /// Builds the SVSM's image from a recipe, or a nested guest's from its executable.
    Build(build::Arguments),
    /// Shows an IGVM file's platforms, policy, ID block and layout.
    Inspect(inspect::Arguments),
    /// Prints the SEV-SNP launch digest of an IGVM file in hex.
    Measure(measure::Arguments),
    /// Names the first page or field that makes two launch digests differ. Exits with 1 if they do.
    Diff(measure::DiffArguments),
    /// Adds an ID block, signed with the owner's key.
    Sign(sign::Arguments),
    /// Checks an IGVM file against KVM's constraints, its ID block and an expected digest.
    Check(check::Arguments),
    /// Builds the shipped images and compares them with the digests in the source tree.
    Digests(digests::Arguments),
}

pub fn run(command: Command) -> Outcome {
    match command {
        Command::Build(arguments) => build::run(&arguments),
        Command::Inspect(arguments) => inspect::run(&arguments),
        Command::Measure(arguments) => measure::run(&arguments),
        Command::Diff(arguments) => measure::diff(&arguments),
        Command::Sign(arguments) => sign::run(&arguments),
        Command::Check(arguments) => check::run(&arguments),
        Command::Digests(arguments) => digests::run(&arguments),
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum ZeroPageKind {
    /// As a measured page of zeros.
    Normal,
    /// With the page type ZERO.
    Native,
}

/// The one way in which hosts differ on an image's digest.
#[derive(Args)]
struct Loader {
    /// How the host launches a page for which the file has no data.
    #[arg(long, value_enum, value_name = "KIND", default_value = "normal")]
    zero_pages: ZeroPageKind,
}

impl Loader {
    fn zero_pages(&self) -> ZeroPages {
        match self.zero_pages {
            ZeroPageKind::Normal => ZeroPages::Normal,
            ZeroPageKind::Native => ZeroPages::Native,
        }
    }

    fn plan(&self, path: &Path) -> Result<Plan, Failure> {
        usable(path, Plan::from_igvm_with(&files::read(path, MAX_FILE_SIZE)?, self.zero_pages()))
    }
}

/// Blames the file at `path` for an error.
fn usable<T>(path: &Path, result: Result<T, igvm_images::Error>) -> Result<T, Failure> {
    result.with_context(|| format!("cannot use {}", path.display())).or_bad_input()
}

/// Exactly `N` bytes in hex, with or without `0x`.
fn parse_hex<const N: usize>(text: &str) -> Result<[u8; N], String> {
    let (digits, mut bytes) = (text.trim(), [0; N]);
    let digits = digits.strip_prefix("0x").unwrap_or(digits);
    hex::decode_to_slice(digits, &mut bytes).map_err(|_| format!("it must be {} hex digits", 2 * N))?;
    Ok(bytes)
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}
