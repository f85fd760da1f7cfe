//! The committed launch digests and policies of the shipped images.

use crate::Parts;
use crate::image::Recipe;
use anyhow::{Context, Result};
use igvm_images::{DEFAULT_POLICY, Plan};
use serde::Deserialize;
use snp_abi::report::GuestPolicy;
use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

const VERSION: u32 = 2;

/// The `measured` recipe has no digest until someone gives it a kernel.
const RECIPES: [&str; 5] = ["release", "release-memory", "debug", "tpm", "tpm-secure-boot"];
const GUEST: &str = "sample";

/// The contents of `igvm-images/digests.toml`. It displays as that file.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Digests {
    /// OVMF depends on the distribution's C compiler. Its hash tells that cause from the others.
    ovmf_sha256: String,
    svsm_sha256: String,
    measurements: BTreeMap<String, String>,
    /// The guest policy of each image, which its digest does not cover.
    #[serde(default)]
    policies: BTreeMap<String, u64>,
}

impl Digests {
    /// As they were committed when this program was built.
    pub fn built_in() -> Result<Self> {
        Self::parse(include_bytes!("../../../igvm-images/digests.toml"))
    }

    /// Reads the file, of any version so far.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text::Toml::<Self> { contents: mut digests, version, .. } = text::toml(bytes, VERSION)?;
        let hashes = [&mut digests.ovmf_sha256, &mut digests.svsm_sha256];
        for digits in digests.measurements.values_mut().chain(hashes) {
            *digits = hex::encode(text::hex_bytes(digits)?);
        }
        if version == 1 {
            // That version lists no policies. These are the ones that its recipes had.
            let policy =
                |name| if name == "debug" { DEFAULT_POLICY | GuestPolicy::DEBUG } else { DEFAULT_POLICY };
            digests.policies =
                digests.measurements.keys().map(|name| (name.clone(), policy(name).0)).collect();
        }
        Ok(digests)
    }

    fn add(&mut self, name: &str, plan: &Plan) {
        self.measurements.insert(name.into(), hex::encode(plan.measure()));
        self.policies.insert(name.into(), plan.policy.0);
    }

    /// The images, in alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.measurements.keys().map(String::as_str)
    }

    /// The launch digest and the policy of an image.
    pub fn get(&self, name: &str) -> Option<([u8; 48], GuestPolicy)> {
        Some((text::hex(self.measurements.get(name)?).ok()?, GuestPolicy(*self.policies.get(name)?)))
    }

    /// The same for people.
    pub fn describe(&self, name: &str) -> String {
        let entry = self.measurements.get(name).zip(self.policies.get(name));
        entry.map_or("none".into(), |(digest, policy)| format!("{digest} {policy:#x}"))
    }

    /// Those of the images as they are built today.
    pub fn build(parts: &Parts) -> Result<Self> {
        let mut digests = Self::default();
        for name in RECIPES {
            let mut built =
                parts.svsm(&Recipe::shipped(Path::new(name)).context("a shipped recipe is missing")??)?;
            if !built.plan.has_tpm() {
                digests.ovmf_sha256 = built.inputs.remove("ovmf").unwrap_or_default();
                digests.svsm_sha256 = built.inputs.remove("svsm").unwrap_or_default();
            }
            digests.add(name, &built.plan);
        }
        digests.add(GUEST, &Plan::from_igvm(&parts.guest_image(GUEST)?)?);
        Ok(digests)
    }

    /// The likely cause, if any image differs between the two.
    pub fn difference(&self, other: &Self) -> Option<&'static str> {
        let ours = |it: &Self| (it.svsm_sha256.clone(), it.describe(GUEST), it.policies.clone());
        let cause = match (self.ovmf_sha256 == other.ovmf_sha256, ours(self) == ours(other)) {
            (true, _) => {
                "OVMF is the same, so the Rust sources, their dependencies, the TPM's C or a recipe changed"
            }
            (false, true) => {
                "Only OVMF differs: its pin or its recipe changed, or another C compiler built it"
            }
            (false, false) => "OVMF differs, and so does the SVSM, the guest or a policy",
        };
        (self.measurements != other.measurements || self.policies != other.policies).then_some(cause)
    }
}

impl fmt::Display for Digests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "# The launch digests of the shipped images. `nsvsm image digests --update` writes this file."
        )?;
        writeln!(f, "version = {VERSION}\novmf_sha256 = \"{}\"", self.ovmf_sha256)?;
        writeln!(f, "svsm_sha256 = \"{}\"\n\n[measurements]", self.svsm_sha256)?;
        self.measurements.iter().try_for_each(|(name, digest)| writeln!(f, "{name} = \"{digest}\""))?;
        writeln!(f, "\n[policies]")?;
        self.policies.iter().try_for_each(|(name, policy)| writeln!(f, "{name} = {policy:#x}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_with_its_recipes_policies_and_version_2_keeps_its_own() {
        let mut digests = Digests::parse(include_bytes!("../../../tests/released/digests.toml")).unwrap();
        assert!(digests.describe("release").ends_with("a9ab179c 0x30000"));
        assert!(digests.describe("debug").ends_with("c0acb210 0xb0000"));
        digests.policies.insert("release".into(), 0x13_0000);
        let written = Digests::parse(digests.to_string().as_bytes()).unwrap();
        assert!(written.describe("release").ends_with("a9ab179c 0x130000"));
        let later = digests.to_string().replace("version = 2", "version = 3");
        let error = Digests::parse(later.as_bytes()).err().unwrap();
        assert_eq!(error.to_string(), "line 2: it has version 3, and the newest known is 2");
    }

    #[test]
    fn its_hex_may_be_in_upper_case_and_have_a_prefix() {
        let text = Digests::built_in().unwrap().to_string();
        let shouted = |line: &str| match line.split_once(" = ") {
            Some((key, value)) => format!("{key} = {}\n", value.to_uppercase().replacen('"', "\"0X", 1)),
            None => format!("{line}\n"),
        };
        let saved: String = text.lines().map(shouted).collect();
        assert_eq!(Digests::parse(saved.as_bytes()).unwrap().to_string(), text);
    }

    #[test]
    fn the_file_may_be_in_utf_16() {
        let text = Digests::built_in().unwrap().to_string();
        let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let bytes: Vec<_> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(Digests::parse(&bytes).unwrap().to_string(), text);
    }
}
