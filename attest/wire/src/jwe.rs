//! The JWE in which a secret travels: ECDH-ES+A256KW on P-256, and A256GCM (RFC 7518, sections 4.6 and 5.3).

use anyhow::{Context, Result, bail};
use aws_lc_rs::aead::{AES_256_GCM, Aad, Nonce, RandomizedNonceKey};
use aws_lc_rs::agreement::{self, ECDH_P256, ParsedPublicKey, PrivateKey, UnparsedPublicKey};
use aws_lc_rs::encoding::{AsDer, Pkcs8V1Der};
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::kdf::{SskdfDigestAlgorithmId, get_sskdf_digest_algorithm, sskdf_digest};
use aws_lc_rs::key_wrap::{AES_256, AesKek, KeyWrap};
use aws_lc_rs::rand;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use kbs_types::{ProtectedHeader, Response, TeePubKey};
use pem::{EncodeConfig, LineEnding, Pem};
use serde_json::{Value, json};

const AGREEMENT: &str = "ECDH-ES+A256KW";
const CIPHER: &str = "A256GCM";
const CURVE: &str = "P-256";
const UNCOMPRESSED: u8 = 4;

/// A point that is known to lie on P-256.
pub struct PublicKey(Vec<u8>);

impl PublicKey {
    /// From its uncompressed form.
    pub fn new(point: &[u8]) -> Option<Self> {
        let is_on_curve = ParsedPublicKey::try_from(UnparsedPublicKey::new(&ECDH_P256, point)).is_ok();
        (point.len() == 65 && point[0] == UNCOMPRESSED && is_on_curve).then(|| Self(point.into()))
    }

    fn at(x: &str, y: &str) -> Option<Self> {
        let coordinate = |text| BASE64.decode(text).ok().filter(|bytes| bytes.len() == 32);
        Self::new(&[vec![UNCOMPRESSED], coordinate(x)?, coordinate(y)?].concat())
    }

    fn coordinates(&self) -> [String; 2] {
        [&self.0[1..33], &self.0[33..]].map(|coordinate| BASE64.encode(coordinate))
    }

    /// The members that its JWK must have.
    pub fn jwk(&self) -> Value {
        let [x, y] = self.coordinates();
        json!({ "crv": CURVE, "kty": "EC", "x": x, "y": y })
    }

    /// As a guest offers it.
    pub fn offer(&self) -> TeePubKey {
        let [x, y] = self.coordinates();
        TeePubKey::EC { crv: CURVE.into(), alg: AGREEMENT.into(), x, y }
    }

    /// The key that a guest has offered.
    pub fn offered(key: &TeePubKey) -> Result<Self> {
        match key {
            TeePubKey::EC { crv, alg, x, y } if crv == CURVE && alg == AGREEMENT => {
                Self::at(x, y).context("tee-pubkey is no point of P-256")
            }
            _ => bail!("tee-pubkey must be an EC key on {CURVE}, for {AGREEMENT}"),
        }
    }

    /// Encrypts `secret` so that only this key's holder can read it.
    pub fn seal(&self, mut secret: Vec<u8>) -> Result<Response> {
        let own = KeyPair::generate()?;
        let other_fields = [("epk".into(), own.public.jwk())].into_iter().collect();
        let protected = ProtectedHeader { alg: AGREEMENT.into(), enc: CIPHER.into(), other_fields };
        let mut key = [0; 32];
        rand::fill(&mut key)?;
        let encrypted_key = own.wrapping_key(self)?.wrap(&key, &mut [0; 40])?.to_vec();
        let header = Aad::from(protected.generate_aad().ok().context("cannot write the header")?);
        let (iv, tag) =
            RandomizedNonceKey::new(&AES_256_GCM, &key)?.seal_in_place_separate_tag(header, &mut secret)?;
        let iv = iv.as_ref().into();
        Ok(Response { protected, encrypted_key, aad: None, iv, ciphertext: secret, tag: tag.as_ref().into() })
    }
}

/// A key that secrets can be encrypted to.
pub struct KeyPair {
    private: PrivateKey,
    /// Its public half.
    pub public: PublicKey,
}

impl KeyPair {
    /// A fresh one.
    pub fn generate() -> Result<Self> {
        let private = PrivateKey::generate(&ECDH_P256)?;
        Ok(Self { public: PublicKey(private.compute_public_key()?.as_ref().into()), private })
    }

    /// The private key as PKCS #8, in PEM.
    pub fn to_pem(&self) -> Result<String> {
        let der: Pkcs8V1Der = self.private.as_der()?;
        Ok(pem::encode_config(
            &Pem::new("PRIVATE KEY", der.as_ref()),
            EncodeConfig::new().set_line_ending(LineEnding::LF),
        ))
    }

    fn wrapping_key(&self, other: &PublicKey) -> Result<AesKek, Unspecified> {
        let name_length = (AGREEMENT.len() as u32).to_be_bytes();
        // The algorithm, no name for either party, and the key's bits.
        let context = [&name_length, AGREEMENT.as_bytes(), &[0; 8], &256u32.to_be_bytes()].concat();
        let hash = get_sskdf_digest_algorithm(SskdfDigestAlgorithmId::Sha256).ok_or(Unspecified)?;
        let mut key = [0; 32];
        let derive = |shared: &[u8]| sskdf_digest(hash, shared, &context, &mut key);
        agreement::agree(&self.private, UnparsedPublicKey::new(&ECDH_P256, &other.0), Unspecified, derive)?;
        AesKek::new(&AES_256, &key)
    }

    /// The reverse of [`PublicKey::seal`].
    pub fn open(
        &self,
        Response { protected, encrypted_key, iv, ciphertext, tag, .. }: Response,
    ) -> Result<Vec<u8>> {
        let decrypt = || {
            let sender = protected.other_fields.get("epk")?;
            let sender = PublicKey::at(sender["x"].as_str()?, sender["y"].as_str()?)?;
            let mut key = [0; 32];
            let key =
                self.wrapping_key(&sender).ok()?.unwrap(&<[u8; 40]>::try_from(encrypted_key).ok()?, &mut key);
            let key = RandomizedNonceKey::new(&AES_256_GCM, key.ok()?).ok()?;
            let iv = Nonce::try_assume_unique_for_key(&iv).ok()?;
            let header = Aad::from(protected.generate_aad().ok()?);
            Some(key.open_in_place(iv, header, &mut [ciphertext, tag].concat()).ok()?.to_vec())
        };
        decrypt().context("the secret is damaged, or was encrypted to another key")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_recipient_opens_only_what_was_sealed() {
        let key = KeyPair::generate().unwrap();
        let sealed = PublicKey::offered(&key.public.offer()).unwrap().seal(b"s3cret".into()).unwrap();
        assert_eq!(key.open(sealed.clone()).unwrap(), b"s3cret");
        assert!(KeyPair::generate().unwrap().open(sealed.clone()).is_err());
        let changes: [fn(&mut Response); 5] = [
            |sealed| sealed.ciphertext[0] ^= 1,
            |sealed| sealed.protected.enc.push('0'),
            |sealed| sealed.encrypted_key.truncate(8),
            |sealed| sealed.iv.clear(),
            |sealed| sealed.tag.truncate(4),
        ];
        for change in changes {
            let mut changed = sealed.clone();
            change(&mut changed);
            assert!(key.open(changed).is_err());
        }
    }

    #[test]
    fn a_key_off_the_curve_is_refused() {
        let [x, _] = KeyPair::generate().unwrap().public.coordinates();
        let key = TeePubKey::EC { crv: CURVE.into(), alg: AGREEMENT.into(), y: x.clone(), x };
        assert_eq!(PublicKey::offered(&key).err().unwrap().to_string(), "tee-pubkey is no point of P-256");
    }
}
