//! The policy file.

use super::Policy;
use super::values::{AnyOf, ChipId, Hex, Padded, Vmpl};
use crate::input::{self, InputError, bail};
use crate::product::Component;
use crate::{MAX_LINKS, Product};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use snp_abi::digest::Measurement;
use std::collections::BTreeMap;
use toml::Spanned;

const VERSION: u32 = 1;

/// Room for two thousand chip ids. The TOML parser can need five hundred times its input.
const MAX_SIZE: usize = 256 << 10;

/// Read first, so that a later version is named as such and not by its new keys.
#[derive(Deserialize)]
struct Outline {
    version: Option<Spanned<u32>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    version: Option<u32>,
    min_depth: Option<Spanned<usize>>,
    max_depth: Option<Spanned<usize>>,
    #[serde(default)]
    level: Vec<Level>,
}

/// The rules for one link. An absent list allows anything.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Level {
    pub measurements: Option<AnyOf<Hex<48>>>,
    pub nonce: Option<AnyOf<Padded>>,
    pub report_data: Option<AnyOf<Padded>>,
    pub host_data: Option<AnyOf<Hex<32>>>,
    pub vmpl: Option<AnyOf<Vmpl>>,
    pub id_keys: Option<AnyOf<Hex<48>>>,
    pub author_keys: Option<AnyOf<Hex<48>>>,
    pub min_guest_svn: u32,
    pub allow_keyed: bool,
    pub allow_debug: bool,
    pub allow_migration_agent: bool,
    pub allow_host_requested: bool,
    pub allow_smt: Option<bool>,
    pub require_ciphertext_hiding: bool,
    pub products: Option<AnyOf<Product>>,
    pub chip_ids: Option<AnyOf<ChipId>>,
    pub allow_masked_chip_id: bool,
    pub min_tcb: BTreeMap<Component, u8>,
}

pub fn read(bytes: &[u8]) -> Result<Policy, InputError> {
    if bytes.len() > MAX_SIZE {
        bail!("it is larger than the limit of {MAX_SIZE} bytes");
    }
    let Some(text) = input::text(bytes) else { bail!("it is not text in UTF-8, or in UTF-16 with a mark") };
    let outline: Outline = from_toml(&text)?;
    if let Some(version) = outline.version.filter(|version| *version.get_ref() != VERSION) {
        let line = line_at(&text, version.span().start);
        bail!("line {line}: it is a policy of version {version}, and only version {VERSION} is known");
    }
    let File { version, min_depth, max_depth, level: levels } = from_toml(&text)?;
    if version.is_none() {
        bail!("line 1: a policy begins with `version = {VERSION}`");
    }
    if levels.len() > MAX_LINKS {
        bail!("it has {} levels, and the limit is {MAX_LINKS}", levels.len());
    }
    let depth = |depth: Option<Spanned<usize>>, least: usize, most: usize| match depth {
        Some(depth) if !(least..=most).contains(depth.get_ref()) => {
            let line = line_at(&text, depth.span().start);
            bail!("line {line}: with these levels, expected a depth from {least} to {most}, found {depth}")
        }
        depth => Ok(depth.map(Spanned::into_inner)),
    };
    let max_depth = depth(max_depth, levels.len().max(1), MAX_LINKS)?;
    let min_depth = depth(min_depth, 1, max_depth.unwrap_or(levels.len().max(1)))?;
    Ok(Policy { levels, min_depth, max_depth, ..Policy::default() })
}

fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T, InputError> {
    toml::from_str(text).or_else(|error| {
        let line = line_at(text, error.span().map_or(0, |span| span.start));
        // No value in a policy is an enumeration, so an unknown variant is a key too.
        let message = error.message().replace("unknown field", "unknown key");
        let source = text.lines().nth(line - 1).unwrap_or_default();
        bail!("line {line}: {}, in: {source}", message.replace("unknown variant", "unknown key"))
    })
}

fn line_at(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
}

pub fn template(measurements: &[Measurement], nonce: Option<&[u8; 64]>, last_is_keyed: bool) -> String {
    let mut text = format!(
        "# What `nsvsm attest verify` accepts: one [[level]] for each link, from the hardware down.\n\
         # Debugging and migration agents are refused unless a level allows them.\n\
         version = {VERSION}\n"
    );
    for (index, measurement) in measurements.iter().enumerate() {
        let is_last = index + 1 == measurements.len();
        text += &format!("\n[[level]]\nmeasurements = [\"{}\"]\n", hex::encode(measurement));
        // Only an SVSM has a level below it, and a nested one is always keyed.
        if index > 0 && (last_is_keyed || !is_last) {
            text += "allow_keyed = true\n";
        }
        match nonce.map(hex::encode) {
            Some(nonce) if is_last => text += &format!("report_data = \"{nonce}\"\n"),
            Some(nonce) if index == 0 => text += &format!("nonce = \"{nonce}\"\n"),
            _ => {}
        }
        if index == 0 {
            text += "# Set the lowest firmware that you accept, from AMD's security bulletins:\n\
                     # min_tcb = { bootloader = 0, tee = 0, snp = 0, microcode = 0 }\n";
        }
    }
    text
}
