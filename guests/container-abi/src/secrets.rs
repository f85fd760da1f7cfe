//! An app's secrets: their names, and the broker that holds them.

use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

/// The repository and the type, in the KBS protocol, of a secret whose name has one part.
const DEFAULT_PLACE: &str = "default/secret/";
const MAX_PART: usize = 80;

/// `NAME`, or `REPOSITORY/TYPE/TAG` as Confidential Containers names a resource. It is safe as a path and in a URL.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct SecretName(String);

impl SecretName {
    /// As it was written, which is also its file's path under `/run/secrets`.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Its three parts, by which a broker knows it.
    pub fn resource(&self) -> String {
        if self.0.contains('/') { self.0.clone() } else { format!("{DEFAULT_PLACE}{self}") }
    }
}

impl FromStr for SecretName {
    type Err = String;

    /// The error does not repeat `text`, which may be a secret that was typed in its name's place.
    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = |part: &str| {
            (1..=MAX_PART).contains(&part.len())
                && !part.starts_with('.')
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        };
        if matches!(text.split('/').count(), 1 | 3) && text.split('/').all(is_plain) {
            return Ok(Self(text.into()));
        }
        Err(format!(
            "a secret's name is NAME or REPOSITORY/TYPE/TAG, where each part has 1 to {MAX_PART} of A-Z, a-z, 0-9, \
             _, - and a dot that is not first"
        ))
    }
}

impl TryFrom<String> for SecretName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for SecretName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The part of a description that lets an app have secrets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Secrets {
    /// The SHA-256 of the broker's TLS key, as a SubjectPublicKeyInfo in DER. Init speaks to no other.
    #[serde(with = "hex")]
    pub broker_key: [u8; 32],
    /// What init fetches before the workload starts.
    pub names: BTreeSet<SecretName>,
    /// Whether L1 gets the workload's output even if it does not feed its input.
    pub logs: bool,
}

impl Secrets {
    /// Where the workload finds them.
    pub const FOLDER: &str = "/run/secrets";
    /// The most bytes in one.
    pub const MAX_SIZE: usize = 1 << 20;

    /// Whether one's file would be another's folder.
    pub(crate) fn has_clash(&self) -> bool {
        let mut folders = self.names.iter().filter_map(|name| name.0.split_once('/'));
        folders.any(|(folder, _)| self.names.contains(&SecretName(folder.into())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_leads_nowhere_but_to_its_secret() {
        for (name, resource) in [("db", "default/secret/db"), ("a-b/key_1/v1.pem", "a-b/key_1/v1.pem")] {
            assert_eq!(name.parse::<SecretName>().unwrap().resource(), resource);
        }
        for name in ["", "..", ".a", "a/b", "a/../b", "/a/b", "a/b/c/d", "a b", "a+b", "é", &"a".repeat(81)]
        {
            assert!(name.parse::<SecretName>().is_err(), "{name}");
        }
    }
}
