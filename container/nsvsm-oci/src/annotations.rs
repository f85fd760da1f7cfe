//! The settings that engines have no option for.
//!
//! An image can carry annotations, and a pod's author sets them. So none names a path in L1, and each one that opens
//! the guest to L1 becomes part of the app's identity.

use crate::store::Id;
use anyhow::{Context, Result, bail};
use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU16;

pub const PREFIX: &str = "nested-svsm.";

#[derive(Default)]
pub struct Annotations {
    pub keyed: bool,
    pub stdin: Option<bool>,
    pub ports: BTreeSet<NonZeroU16>,
    pub network: bool,
    pub scratch: Option<String>,
    pub nonce: Option<String>,
    /// Where a built app's broker listens.
    pub broker: Option<String>,
    /// The name of the receipt's folder.
    pub receipt: Option<Id>,
    /// Whether the kind, ports, a network or a scratch disk was given.
    pub changes_identity: bool,
}

impl Annotations {
    pub fn parse(all: &BTreeMap<String, String>) -> Result<Self> {
        let mut own = Self::default();
        for (key, value) in all {
            if let Some(name) = key.strip_prefix(PREFIX) {
                own.set(name, value).with_context(|| format!("cannot use the annotation {key}"))?;
            }
        }
        Ok(own)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        self.changes_identity |= !["stdin", "nonce", "receipt", "broker"].contains(&name);
        match (name, value) {
            ("kind", "vmpl" | "keyed") => self.keyed = value == "keyed",
            ("kind", _) => bail!("write vmpl or keyed"),
            ("stdin", _) => self.stdin = Some(value.parse()?),
            ("network", _) => self.network = value.parse()?,
            ("ports", _) => {
                // Some versions of podman split an annotation at its commas.
                let ports = value.split([' ', ',']).filter(|port| !port.is_empty()).map(str::parse);
                self.ports =
                    ports.collect::<Result<_, _>>().ok().context("write ports such as \"80 443\"")?;
            }
            ("scratch", _) => self.scratch = Some(value.into()),
            ("nonce", _) => self.nonce = Some(text::hex_padded::<64>(value).map(|_| value.into())?),
            ("receipt", _) => self.receipt = Some(value.parse().context("it is a name, not a path")?),
            ("broker", _) => self.broker = Some(value.into()),
            _ => bail!("there are kind, stdin, ports, network, scratch, nonce, receipt and broker"),
        }
        Ok(())
    }
}
