//! The policy file.

use super::Policy;
use super::reference::Reference;
use super::values::{AnyOf, ChipId, CommandLine, Hex, Padded, Pcr, Provider, Vmpl};
use crate::product::{Component, Tcb};
use crate::{LinkKind, MAX_LINKS, Product};
use evidence::input::{InputError, bail};
use serde::Deserialize;
use std::collections::BTreeMap;
use text::Spanned;

pub const VERSION: u32 = 1;

/// Room for two thousand chip ids. The TOML parser can need five hundred times its input.
const MAX_SIZE: usize = 256 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    min_depth: Option<Spanned<usize>>,
    max_depth: Option<Spanned<usize>>,
    #[serde(default)]
    level: Vec<Spanned<Level>>,
}

/// The rules for one link. An absent list allows anything.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Level {
    pub kinds: Option<AnyOf<LinkKind>>,
    pub measurements: Option<AnyOf<Hex<48>>>,
    pub nonce: Option<AnyOf<Padded>>,
    pub report_data: Option<AnyOf<Padded>>,
    pub host_data: Option<AnyOf<Hex<32>>>,
    pub vmpl: Option<AnyOf<Vmpl>>,
    pub id_keys: Option<AnyOf<Hex<48>>>,
    pub author_keys: Option<AnyOf<Hex<48>>>,
    pub family_ids: Option<AnyOf<Hex<16>>>,
    pub image_ids: Option<AnyOf<Hex<16>>>,
    pub min_guest_svn: Option<u32>,
    pub guest_policy: Option<u64>,
    pub container: bool,
    pub any_measurement: bool,
    pub any_challenge: bool,
    pub any_host_data: bool,
    pub any_tcb: bool,
    pub allow_visible_ciphertext: bool,
    pub allow_keyed: bool,
    pub allow_stdin: bool,
    pub trust_guest_key: bool,
    pub allow_debug: bool,
    pub allow_migration_agent: bool,
    pub allow_host_requested: bool,
    pub allow_smt: Option<bool>,
    pub require_ciphertext_hiding: bool,
    pub products: Option<AnyOf<Product>>,
    pub chip_ids: Option<AnyOf<ChipId>>,
    pub allow_masked_chip_id: bool,
    pub min_tcb: BTreeMap<Component, u8>,
    pub min_launch_mit_vector: Option<u64>,
    pub min_current_mit_vector: Option<u64>,
    pub require_alias_check: bool,
    pub providers: Option<AnyOf<Provider>>,
    pub kernels: Option<AnyOf<Hex<32>>>,
    /// Unlike any other list: all of them, in this order.
    pub boot_loaders: Option<AnyOf<Hex<32>>>,
    pub initrds: Option<AnyOf<Hex<32>>>,
    pub command_lines: Option<AnyOf<CommandLine>>,
    pub disk_boot: bool,
    pub require_secure_boot: bool,
    pub pcrs: BTreeMap<Pcr, AnyOf<Hex<32>>>,
    /// From a CoRIM. If there are any, one must match.
    #[serde(skip)]
    pub references: Vec<Reference>,
}

impl Level {
    /// Whether `min_tcb` rules out some security version of a component that `tcb` has.
    pub fn bounds(&self, tcb: &Tcb) -> bool {
        self.min_tcb.iter().any(|(&part, &floor)| floor > 0 && tcb.svn(part).is_some())
    }
}

pub fn read(bytes: &[u8]) -> Result<Policy, InputError> {
    if bytes.len() > MAX_SIZE {
        bail!("it is larger than the limit of {MAX_SIZE} bytes");
    }
    // No value in a policy is an enumeration, so an unknown variant is a key too.
    let mut file = text::toml::<File>(bytes, VERSION)
        .map_err(|error| InputError::new(error.to_string().replacen("unknown variant", "unknown key", 1)))?;
    let levels = std::mem::take(&mut file.contents.level);
    if levels.len() > MAX_LINKS {
        bail!("it has {} levels, and the limit is {MAX_LINKS}", levels.len());
    }
    if let Some((level, flaw)) =
        levels.iter().find_map(|level| Some((level, level.get_ref().unsound_pins()?)))
    {
        bail!("line {}: in this level, {flaw}", file.line_of(level));
    }
    let levels = Vec::from_iter(levels.into_iter().map(Spanned::into_inner));
    let depth = |depth: &Option<Spanned<usize>>, least: usize, most: usize| match depth {
        Some(depth) if !(least..=most).contains(depth.get_ref()) => {
            let line = file.line_of(depth);
            bail!("line {line}: with these levels, expected a depth from {least} to {most}, found {depth}")
        }
        depth => Ok(depth.clone().map(Spanned::into_inner)),
    };
    let max_depth = depth(&file.contents.max_depth, levels.len().max(1), MAX_LINKS)?;
    let min_depth = depth(&file.contents.min_depth, 1, max_depth.unwrap_or(levels.len().max(1)))?;
    Ok(Policy { levels, min_depth, max_depth, ..Policy::default() })
}
