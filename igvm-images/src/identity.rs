//! The ID block: the owner's signature over a launch digest and a policy.

use crate::Plan;
use igvm_defs::{
    IGVM_VHS_SNP_ID_BLOCK_PUBLIC_KEY as FileKey, IGVM_VHS_SNP_ID_BLOCK_SIGNATURE as FileSignature,
};
use p384::ecdsa::signature::Verifier;
use p384::ecdsa::{self, VerifyingKey};
use sha2::{Digest, Sha384};
use snp_abi::id_block::{CURVE_P384, EcdsaKey, ID_BLOCK_VERSION, IdAuth, IdBlock};
use snp_abi::report::{SIGNATURE_ECDSA_P384, Signature};
use zerocopy::IntoBytes;

const SEC1_UNCOMPRESSED: u8 = 4;

/// An image's ID block as the AMD-SP takes it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Identity {
    /// What the owner has signed.
    pub block: IdBlock,
    /// The keys and their signatures.
    pub auth: Box<IdAuth>,
    /// Whether the author key in `auth` counts.
    pub has_author_key: bool,
}

/// Why the AMD-SP would refuse an ID block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant has its message")]
pub enum IdentityError {
    #[error("the ID block has version {0}, not 1")]
    Version(u32),
    #[error("the ID key's signature does not match the ID block and the image's policy")]
    IdSignature,
    #[error("the author key's signature does not match the ID key")]
    AuthorSignature,
}

impl Identity {
    /// Checks nothing: see [`Self::verify`].
    pub fn new(block: IdBlock, auth: Box<IdAuth>, has_author_key: bool) -> Self {
        Self { block, auth, has_author_key }
    }

    /// IGVM's form of it, for [`Plan::id_block`]. That has no room for the policy: the plan's takes its place.
    pub fn to_igvm(&self) -> crate::IdBlock {
        let key = |key: &EcdsaKey| FileKey { curve: key.curve, reserved: 0, qx: key.x, qy: key.y };
        let signature = |pair: &Signature| FileSignature { r_comp: pair.r, s_comp: pair.s };
        crate::IdBlock {
            compatibility_mask: 1,
            author_key_enabled: self.has_author_key.into(),
            reserved: [0; 3],
            ld: self.block.measurement,
            family_id: self.block.family_id,
            image_id: self.block.image_id,
            version: self.block.version,
            guest_svn: self.block.guest_svn,
            id_key_algorithm: self.auth.id_key_algo,
            author_key_algorithm: self.auth.author_key_algo,
            id_key_signature: signature(&self.auth.id_block_signature),
            id_public_key: key(&self.auth.id_key),
            author_key_signature: signature(&self.auth.id_key_signature),
            author_public_key: key(&self.auth.author_key),
        }
    }

    /// Checks the signatures. The caller compares `block.measurement` with the launch digest.
    pub fn verify(&self) -> Result<(), IdentityError> {
        let auth = &self.auth;
        if self.block.version != ID_BLOCK_VERSION {
            return Err(IdentityError::Version(self.block.version));
        }
        verify(auth.id_key_algo, &auth.id_key, &auth.id_block_signature, self.block.as_bytes())
            .ok_or(IdentityError::IdSignature)?;
        if self.has_author_key {
            verify(auth.author_key_algo, &auth.author_key, &auth.id_key_signature, auth.id_key.as_bytes())
                .ok_or(IdentityError::AuthorSignature)?;
        }
        Ok(())
    }

    /// ID_KEY_DIGEST of the guest's reports.
    pub fn id_key_digest(&self) -> [u8; 48] {
        Sha384::digest(self.auth.id_key.as_bytes()).into()
    }

    /// AUTHOR_KEY_DIGEST of the guest's reports.
    pub fn author_key_digest(&self) -> Option<[u8; 48]> {
        self.has_author_key.then(|| Sha384::digest(self.auth.author_key.as_bytes()).into())
    }
}

impl Plan {
    /// The ID block in the firmware's layout. IGVM stores no policy in it, so it gets the plan's.
    pub fn identity(&self) -> Option<Identity> {
        let id = self.id_block.as_ref()?;
        let key = |key: &FileKey| EcdsaKey { curve: key.curve, x: key.qx, y: key.qy, ..EcdsaKey::default() };
        let signature =
            |pair: &FileSignature| Signature { r: pair.r_comp, s: pair.s_comp, ..Signature::default() };
        let block = IdBlock {
            measurement: id.ld,
            family_id: id.family_id,
            image_id: id.image_id,
            version: id.version,
            guest_svn: id.guest_svn,
            policy: self.policy,
        };
        let auth = Box::new(IdAuth {
            id_key_algo: id.id_key_algorithm,
            author_key_algo: id.author_key_algorithm,
            id_block_signature: signature(&id.id_key_signature),
            id_key: key(&id.id_public_key),
            id_key_signature: signature(&id.author_key_signature),
            author_key: key(&id.author_public_key),
            ..IdAuth::default()
        });
        Some(Identity { block, auth, has_author_key: id.author_key_enabled != 0 })
    }
}

fn verify(algorithm: u32, key: &EcdsaKey, signature: &Signature, message: &[u8]) -> Option<()> {
    let point = Signature { r: key.x, s: key.y, ..Signature::default() }.to_big_endian();
    let point = point.filter(|_| (algorithm, key.curve) == (SIGNATURE_ECDSA_P384, CURVE_P384))?;
    let key = VerifyingKey::from_sec1_bytes(&[&[SEC1_UNCOMPRESSED], point.as_slice()].concat()).ok()?;
    key.verify(message, &ecdsa::Signature::from_slice(&signature.to_big_endian()?).ok()?).ok()
}
