//! `nsvsm image digests`: the committed launch digests of the shipped images.

use super::build::{self, SvsmOptions};
use super::recipe::{self, Recipe};
use crate::failure::{Failure, OrBadInput, Outcome};
use crate::files;
use anyhow::{Context, anyhow, ensure};
use clap::Args;
use igvm_images::Plan;
use nsvsm_artifacts::source_root;
use nsvsm_vm::Parts;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

const FILE: &str = "igvm-images/digests.toml";
const VERSION: u32 = 1;

/// The `measured` recipe has no digest until someone gives it a kernel.
const RECIPES: [&str; 2] = ["release", "debug"];
const GUEST: &str = "sample";

#[derive(Args)]
pub struct Arguments {
    /// Rewrites igvm-images/digests.toml instead.
    #[arg(long)]
    update: bool,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Digests {
    version: u32,
    /// OVMF depends on the distribution's C compiler. Its hash tells that cause from the others.
    ovmf_sha256: String,
    svsm_sha256: String,
    pub measurements: BTreeMap<String, String>,
}

impl Digests {
    /// As they were committed when this program was built.
    pub fn built_in() -> anyhow::Result<Self> {
        Self::parse(include_bytes!("../../../igvm-images/digests.toml"))
    }

    fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        let digests: Self = toml::from_slice(bytes)?;
        ensure!(digests.version == VERSION, "it has version {}, not {VERSION}", digests.version);
        Ok(digests)
    }

    fn build() -> Result<Self, Failure> {
        let mut digests = Self { version: VERSION, ..Self::default() };
        for name in RECIPES {
            let recipe = Recipe::shipped(Path::new(name)).context("a shipped recipe is missing")??;
            let mut built = build::svsm(recipe, &SvsmOptions::default())?;
            digests.ovmf_sha256 = built.inputs.remove("ovmf").unwrap_or_default();
            digests.svsm_sha256 = built.inputs.remove("svsm").unwrap_or_default();
            digests.measurements.insert(name.into(), hex::encode(built.plan.measure()));
        }
        let guest = Plan::from_igvm(&Parts::open()?.guest_image(GUEST)?)?;
        digests.measurements.insert(GUEST.into(), hex::encode(guest.measure()));
        Ok(digests)
    }
}

impl fmt::Display for Digests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "# The launch digests of the shipped images. `nsvsm image digests --update` writes this file."
        )?;
        writeln!(f, "version = {}\novmf_sha256 = \"{}\"", self.version, self.ovmf_sha256)?;
        writeln!(f, "svsm_sha256 = \"{}\"\n\n[measurements]", self.svsm_sha256)?;
        self.measurements.iter().try_for_each(|(name, digest)| writeln!(f, "{name} = \"{digest}\""))
    }
}

pub fn run(arguments: &Arguments) -> Outcome {
    let path = source_root()?.join(FILE);
    if arguments.update {
        files::write(&path, Digests::build()?.to_string().as_bytes())?;
        writeln!(io::stdout(), "Wrote {FILE}")?;
        return Ok(ExitCode::SUCCESS);
    }
    let committed = Digests::parse(&files::read(&path, recipe::MAX_SIZE as u64)?);
    let committed = committed.with_context(|| format!("cannot use {FILE}")).or_bad_input()?;
    let built = Digests::build()?;
    for (name, digest) in &built.measurements {
        match committed.measurements.get(name).map_or("none", String::as_str) {
            old if old == digest => writeln!(io::stdout(), "{name:<8} ok        {digest}"),
            old => writeln!(io::stdout(), "{name:<8} built     {digest}\n{:<8} committed {old}", ""),
        }?;
    }
    if built.measurements == committed.measurements {
        return Ok(ExitCode::SUCCESS);
    }
    let ours = |it: &Digests| (it.svsm_sha256.clone(), it.measurements.get(GUEST).cloned());
    let cause = match (built.ovmf_sha256 == committed.ovmf_sha256, ours(&built) == ours(&committed)) {
        (true, _) => "OVMF is the same, so the Rust sources, their dependencies or a recipe changed",
        (false, true) => "Only OVMF differs: its pin or its recipe changed, or another C compiler built it",
        (false, false) => "OVMF differs, and so does the SVSM or the guest",
    };
    Err(anyhow!("the images do not match {FILE}. {cause}. If that is intended, add --update").into())
}
