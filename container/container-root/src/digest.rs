//! Digests as OCI writes them, and streams that are checked against one.

use crate::limits::quoted;
use anyhow::{Error, Result, ensure};
use serde::Deserialize;
use sha2::digest::DynDigest;
use sha2::{Sha256, Sha512};
use std::fmt;
use std::io::{self, Read};

/// `sha256:` or `sha512:` and the right number of digits, so it is safe in a path or a URL.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let (algorithm, digits) = text.split_once(':').unwrap_or_default();
        ensure!(
            matches!((algorithm, digits.len()), ("sha256", 64) | ("sha512", 128))
                && digits.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f')),
            "{} is not a SHA-256 or SHA-512 digest",
            quoted(&text)
        );
        Ok(Self(text))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl Digest {
    /// The SHA-256 of `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        Self(format!("sha256:{}", hex::encode(<Sha256 as sha2::Digest>::digest(bytes))))
    }

    /// Where an OCI layout keeps the blob.
    pub fn path(&self) -> String {
        format!("blobs/{}", self.0.replace(':', "/"))
    }
}

/// Hashes and counts what is read through it.
pub struct Hashed<R> {
    stream: R,
    algorithm: &'static str,
    hash: Box<dyn DynDigest>,
    pub size: u64,
}

impl<R> Hashed<R> {
    /// With the algorithm of `like`, or else SHA-256.
    pub fn new(stream: R, like: Option<&Digest>) -> Self {
        if like.is_some_and(|digest| digest.0.starts_with("sha512")) {
            Self { stream, algorithm: "sha512", hash: Box::new(Sha512::default()), size: 0 }
        } else {
            Self { stream, algorithm: "sha256", hash: Box::new(Sha256::default()), size: 0 }
        }
    }

    pub fn finish(self) -> Digest {
        Digest(format!("{}:{}", self.algorithm, hex::encode(self.hash.finalize())))
    }

    /// Fails unless what was read has this digest.
    pub fn check(self, wanted: &Digest) -> Result<()> {
        let found = self.finish();
        ensure!(found == *wanted, "its digest is {found} and should be {wanted}");
        Ok(())
    }
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.stream.read(buffer)?;
        self.hash.update(&buffer[..count]);
        self.size += count as u64;
        Ok(count)
    }
}
