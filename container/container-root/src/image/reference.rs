//! An image's name in a registry.

use crate::digest::Digest;
use crate::limits::quoted;
use anyhow::{Context, Result, ensure};
use std::fmt;
use std::net::Ipv6Addr;

/// `HOST[:PORT]/NAME[:TAG][@DIGEST]`. There is no default registry.
#[derive(Clone, Debug)]
pub struct Reference {
    /// With its port.
    pub host: String,
    pub repository: String,
    pub tag: String,
    /// It counts in place of the tag.
    pub digest: Option<Digest>,
}

/// Letters and digits, with any of `inner` between them.
fn is_word(text: &str, inner: &str) -> bool {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric();
    text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|letter| is_plain(letter) || inner.contains(letter))
}

/// By Docker's rule, a host differs from a name's first part by a dot or a port.
fn is_host(text: &str) -> bool {
    let name =
        text.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(text, |(name, _)| name);
    match name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => {
            name.split('.').all(|label| is_word(label, "-"))
                && (text.contains(['.', ':']) || text == "localhost")
        }
    }
}

impl Reference {
    pub fn parse(text: &str) -> Result<Self> {
        let (host, rest) = text.split_once('/').filter(|(host, _)| is_host(host)).with_context(|| {
            format!("{} names no registry, and there is no default: write HOST/NAME:TAG", quoted(text))
        })?;
        let (rest, digest) = match rest.split_once('@') {
            Some((rest, digest)) => (rest, Some(digest.to_owned().try_into()?)),
            None => (rest, None),
        };
        let (repository, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        ensure!(
            repository.len() <= 255
                && repository.split('/').all(|part| is_word(part, "._-"))
                && !repository.contains(char::is_uppercase),
            "{} is no image's name, which has lower-case letters and digits with . _ - or / between them",
            quoted(repository)
        );
        ensure!(
            (1..=128).contains(&tag.len())
                && !tag.starts_with(['.', '-'])
                && is_word(&format!("a{tag}a"), "._-"),
            "{} is not a tag",
            quoted(tag)
        );
        Ok(Self { host: host.into(), repository: repository.into(), tag: tag.into(), digest })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.digest {
            Some(digest) => write!(formatter, "{}/{}@{digest}", self.host, self.repository),
            None => write!(formatter, "{}/{}:{}", self.host, self.repository, self.tag),
        }
    }
}
