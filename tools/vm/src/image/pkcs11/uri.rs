//! The names of PKCS#11 objects (RFC 7512). A URI may hold a PIN, so no message quotes one.

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::percent_decode;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const SCHEME: &[u8] = b"pkcs11:";

/// In the order in which [`TokenUri::matches`] takes their values.
const OF_TOKEN: [&str; 10] = [
    "token",
    "serial",
    "manufacturer",
    "model",
    "slot-id",
    "slot-description",
    "slot-manufacturer",
    "library-manufacturer",
    "library-description",
    "library-version",
];
const OTHERS: [&str; 7] = ["object", "id", "type", "module-path", "module-name", "pin-source", "pin-value"];

/// Offers every token that is registered with p11-kit.
const DEFAULT_MODULE: &str = "p11-kit-proxy.so";

/// Which key of which token, and where its module and its PIN are.
pub struct TokenUri(BTreeMap<&'static str, Vec<u8>>);

impl TokenUri {
    /// `None` if `name` is not meant as a URI. An attribute may stand on either side of the `?`, as in other tools.
    pub fn parse(name: &OsStr) -> Result<Option<Self>> {
        let name = name.as_bytes();
        let names_pin = |text: &[u8]| text.to_ascii_lowercase().windows(9).any(|word| word == b"pin-value");
        let has_pin = names_pin(name);
        if !name.get(..SCHEME.len()).is_some_and(|start| start.eq_ignore_ascii_case(SCHEME)) {
            ensure!(!has_pin, "a PKCS#11 URI starts with pkcs11:");
            return Ok(None);
        }
        let mut uri = Self(BTreeMap::new());
        let parts = name[SCHEME.len()..].splitn(2, |&byte| byte == b'?').zip([b';', b'&']);
        let attributes = parts.flat_map(|(part, separator)| part.split(move |&byte| byte == separator));
        for attribute in attributes.filter(|attribute| !attribute.is_empty()) {
            let mut halves = attribute.splitn(2, |&byte| byte == b'=');
            let pair = halves.next().zip(halves.next());
            let (name, value) = pair.context("a part of the URI is not of the form name=value")?;
            let known =
                OF_TOKEN.iter().chain(&OTHERS).find(|known| name.eq_ignore_ascii_case(known.as_bytes()));
            let known = match known {
                Some(known) => known,
                // It may be the rest of a PIN that has a separator in it.
                None if has_pin => bail!("the URI has an unknown attribute"),
                None => bail!("the URI has an unknown attribute, {}", name.escape_ascii()),
            };
            // After the wrong separator, a PIN would be quoted as part of a path, or be tried with more than itself.
            let stray = value.iter().find(|byte| b";&?".contains(byte) && value.contains(&b'='));
            ensure!(
                stray.is_none() && !names_pin(value),
                "separate the URI's attributes with ; before its ? and with & after it"
            );
            let is_escape =
                |rest: &[u8]| rest.get(..2).is_some_and(|two| two.iter().all(u8::is_ascii_hexdigit));
            let is_encoded = value.split(|&byte| byte == b'%').skip(1).all(is_escape);
            ensure!(
                is_encoded,
                "in the URI's {known}, a % lacks its two hex digits; write %25 for the sign itself"
            );
            ensure!(
                uri.0.insert(known, percent_decode(value).collect()).is_none(),
                "the URI has {known} twice"
            );
        }
        uri.check()?;
        Ok(Some(uri))
    }

    fn check(&self) -> Result<()> {
        ensure!(self.get("type").is_none_or(|kind| kind == b"private"), "the URI's type must be private");
        ensure!(
            self.get("pin-source").and(self.get("pin-value")).is_none(),
            "the URI has both pin-source and pin-value"
        );
        match self.path("module-path") {
            Some(path) => ensure!(path.is_absolute(), "the URI's module-path must be absolute"),
            None => ensure!(self.get("module-name").is_none(), "give module-path in place of module-name"),
        }
        Ok(())
    }

    pub(super) fn get(&self, name: &str) -> Option<&[u8]> {
        self.0.get(name).map(Vec::as_slice)
    }

    fn path(&self, name: &str) -> Option<&Path> {
        self.get(name).map(|bytes| Path::new(OsStr::from_bytes(bytes)))
    }

    /// The library that drives the token.
    pub fn module(&self) -> &Path {
        self.path("module-path").unwrap_or(Path::new(DEFAULT_MODULE))
    }

    /// The file that holds the PIN.
    pub fn pin_source(&self) -> Option<&Path> {
        let source = self.get("pin-source")?;
        let path = source.strip_prefix(b"file://").or(source.strip_prefix(b"file:")).unwrap_or(source);
        Some(Path::new(OsStr::from_bytes(path)))
    }

    /// The PIN, if the URI itself holds it.
    pub fn pin_value(&self) -> Option<&[u8]> {
        self.get("pin-value")
    }

    /// Whether it can mean the token with these values of [`OF_TOKEN`].
    pub(super) fn matches(&self, values: [&str; OF_TOKEN.len()]) -> bool {
        OF_TOKEN.iter().zip(values).all(|(&name, value)| {
            let short = value.strip_suffix(".0").filter(|_| name == "library-version").unwrap_or(value);
            self.get(name).is_none_or(|wanted| wanted == value.as_bytes() || wanted == short.as_bytes())
        })
    }
}
