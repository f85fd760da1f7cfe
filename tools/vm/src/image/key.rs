//! The files of keys that sign images, and of signatures that were made elsewhere.

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use igvm_images::OwnerKey;
use p384::SecretKey;
use p384::ecdsa::{Signature, SigningKey, VerifyingKey};
use p384::pkcs8::{DecodePrivateKey, DecodePublicKey};

/// The one P-384 key in a file, as PEM or DER.
pub enum KeyFile {
    /// From PKCS#8 or SEC1.
    Private(SigningKey),
    /// From a SubjectPublicKeyInfo.
    Public(VerifyingKey),
}

impl KeyFile {
    /// A public key counts only if there is no private one.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let private = only(
            bytes,
            |pem| SecretKey::from_pkcs8_pem(pem).or_else(|_| SecretKey::from_sec1_pem(pem)).ok(),
            SecretKey::from_pkcs8_der(bytes).or_else(|_| SecretKey::from_sec1_der(bytes)).ok(),
        )?;
        if let Some(key) = private {
            return Ok(Self::Private(key.into()));
        }
        let from_pem = |pem: &str| VerifyingKey::from_public_key_pem(pem).ok();
        only(bytes, from_pem, VerifyingKey::from_public_key_der(bytes).ok())?.map(Self::Public).context(
            "it is neither an unencrypted P-384 private key nor a public one; \
             `openssl ecparam -name secp384r1 -genkey` makes one",
        )
    }

    /// The public half.
    pub fn public(&self) -> VerifyingKey {
        match self {
            Self::Private(key) => key.public(),
            Self::Public(key) => *key,
        }
    }
}

fn only<K: PartialEq>(bytes: &[u8], from_pem: fn(&str) -> Option<K>, as_der: Option<K>) -> Result<Option<K>> {
    // Beside the key there may be the curve's name, as `openssl ecparam -genkey` writes it, and certificates.
    let text = text::decode(bytes).unwrap_or_default().lines().map(str::trim).collect::<Vec<_>>().join("\n");
    let blocks = text.match_indices("-----BEGIN").filter_map(|(start, _)| {
        let end = text[start..].match_indices("-----").nth(3)?.0 + "-----".len();
        Some(&text[start..][..end])
    });
    let mut keys: Vec<_> = blocks.filter_map(from_pem).chain(as_der).collect();
    keys.dedup();
    ensure!(keys.len() < 2, "it holds several keys: keep only the one to sign with");
    Ok(keys.pop())
}

/// An ECDSA signature on P-384: DER, or r and s with 48 bytes each. Key services print either in base64 or in hex.
pub fn signature(file: &[u8]) -> Result<Signature> {
    let text: String = text::decode(file).unwrap_or_default().split_whitespace().collect();
    let digits = text.trim_matches('"').trim_end_matches('=');
    let forms = [
        Some(file.to_vec()),
        text::hex_bytes(digits).ok(),
        STANDARD_NO_PAD.decode(digits).ok(),
        URL_SAFE_NO_PAD.decode(digits).ok(),
    ];
    let parse = |bytes: Vec<u8>| Signature::from_der(&bytes).or_else(|_| Signature::from_slice(&bytes)).ok();
    let missing = "it is not an ECDSA signature on P-384: DER or 96 bytes, as they are, in base64 or in hex";
    forms.into_iter().flatten().find_map(parse).context(missing)
}

/// A key whose private half is not here.
pub struct SignedElsewhere {
    /// Its public half.
    pub key: VerifyingKey,
    /// What it has made of the exported bytes. There is none while they are being exported.
    pub signature: Option<Signature>,
}

impl OwnerKey for SignedElsewhere {
    fn public(&self) -> VerifyingKey {
        self.key
    }

    fn signature(&self, _: &[u8]) -> Result<Signature, String> {
        self.signature.ok_or_else(|| "only its public half is here".into())
    }
}
