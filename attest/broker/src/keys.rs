//! A broker's two keys: one for TLS, by which guests know it, and one for its tokens.

use anyhow::{Context, Result};
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair as _};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use rcgen::{CertificateParams, DnType, KeyPair, PKCS_ECDSA_P256_SHA256};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use wire::jwe::PublicKey;
use wire::tls::{self, Acceptor, KeyHash};

const OWN_NAMES: [&str; 3] = ["localhost", "127.0.0.1", "::1"];
const ALGORITHM: &str = "ES256";

/// Both keys and the certificate, in PEM.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Keys {
    tls_key: String,
    certificate: String,
    token_key: String,
}

impl Keys {
    /// The certificate is self-signed, for this machine's loopback and for `names`.
    pub fn generate(names: &[String]) -> Result<Self> {
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let mut contents = CertificateParams::new([&OWN_NAMES.map(String::from), names].concat())?;
        contents.distinguished_name.push(DnType::CommonName, "nested-svsm broker");
        let certificate = contents.self_signed(&key)?.pem();
        Ok(Self {
            tls_key: key.serialize_pem(),
            certificate,
            token_key: KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?.serialize_pem(),
        })
    }

    /// In PEM. It is public.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// What an app's description names.
    pub fn hash(&self) -> Result<KeyHash> {
        tls::key_hash(self.certificate.as_bytes())
    }

    pub(crate) fn acceptor(&self) -> Result<Acceptor> {
        tls::certified_server(&self.tls_key, &self.certificate)
    }

    pub(crate) fn token_signer(&self) -> Result<TokenSigner> {
        let key = KeyPair::from_pem(&self.token_key).ok().context("the tokens' key is damaged")?;
        let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, key.serialized_der())?;
        let mut jwk =
            PublicKey::new(key.public_key().as_ref()).context("the tokens' key is malformed")?.jwk();
        // RFC 7638's thumbprint.
        jwk["kid"] = BASE64.encode(Sha256::digest(jwk.to_string())).into();
        jwk["alg"] = ALGORITHM.into();
        jwk["use"] = "sig".into();
        Ok(TokenSigner { key, jwk })
    }
}

pub(crate) struct TokenSigner {
    key: EcdsaKeyPair,
    jwk: Value,
}

impl TokenSigner {
    /// The JWK set that verifies its tokens.
    pub fn key_set(&self) -> Value {
        json!({ "keys": [self.jwk] })
    }

    /// A JWT.
    pub fn sign(&self, claims: &Value) -> Result<String> {
        let header = json!({ "alg": ALGORITHM, "kid": self.jwk["kid"], "typ": "JWT" });
        let signed = [&header, claims].map(|part| BASE64.encode(part.to_string())).join(".");
        let signature = self.key.sign(&SystemRandom::new(), signed.as_bytes())?;
        Ok(format!("{signed}.{}", BASE64.encode(signature)))
    }
}
