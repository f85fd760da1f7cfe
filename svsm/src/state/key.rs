//! The key of the state file. It follows the SVSM's digest, or the signer that this digest names.

use hkdf::Hkdf;
use sha2::Sha384;
use snp_abi::message::{KeyFields, KeyRequest};
use snp_abi::report::{AttestationReport, KeyInfo};
use svsm_ext::{Platform, Unavailable};

/// A new label would lock every state file. No label of a nested guest's key starts like it.
const LABEL: &[u8] = b"nested-svsm state key 1";

/// What a [`Store`](super::Store) needs of the hardware.
pub trait Keys {
    /// The image's security version, or 0 if its keys follow its digest.
    fn running_version(&self) -> u32;
    /// The key of this security version or a lower one.
    fn derive(&self, security_version: u32) -> Result<[u8; 32], Unavailable>;
    /// Random bytes.
    fn nonce(&self) -> Result<[u8; 12], Unavailable>;
}

/// The keys of the AMD-SP.
pub struct Chip<'a> {
    /// The way to it.
    pub platform: &'a dyn Platform,
    /// What [`Self::signed_version`] gave.
    pub signed_version: Option<u32>,
}

impl Chip<'_> {
    /// The security version, if the image is signed by the `signer` of its boot parameters, with an image id.
    ///
    /// The host can sign any image without changing its digest. Were any signer followed, a verifier that checks only
    /// the digest would trust a TPM whose state the host opens with an image of its own.
    pub fn signed_version(report: &AttestationReport, signer: &[u8; 48]) -> Option<u32> {
        let has_author = report.key_info.contains(KeyInfo::AUTHOR_KEY);
        let actual = if has_author { &report.author_key_digest } else { &report.id_key_digest };
        (*signer != [0; 48] && actual == signer && report.image_id != [0; 16]).then_some(report.guest_svn)
    }
}

impl Keys for Chip<'_> {
    fn running_version(&self) -> u32 {
        self.signed_version.unwrap_or(0)
    }

    /// The hardware adds the signer and the host data unasked, and refuses a version above the running one.
    fn derive(&self, security_version: u32) -> Result<[u8; 32], Unavailable> {
        let identity = match self.signed_version {
            Some(_) => KeyFields::FAMILY_ID | KeyFields::IMAGE_ID | KeyFields::GUEST_SVN,
            None => KeyFields::MEASUREMENT,
        };
        let fields = identity | KeyFields::POLICY;
        let root = self.platform.derived_key(&KeyRequest {
            fields,
            guest_svn: security_version,
            ..Default::default()
        })?;
        let mut key = [0; 32];
        Hkdf::<Sha384>::new(None, &root).expand_multi_info(&[LABEL], &mut key).map_err(|_| Unavailable)?;
        Ok(key)
    }

    fn nonce(&self) -> Result<[u8; 12], Unavailable> {
        let mut nonce = [0; 12];
        self.platform.random(&mut nonce).map(|()| nonce)
    }
}
