//! The ID block: the owner's signature over a launch digest and a policy.

use crate::{Error, Launches, Loader, Plan, igvm};
use igvm_defs::{
    IGVM_VHS_SNP_ID_BLOCK_PUBLIC_KEY as FileKey, IGVM_VHS_SNP_ID_BLOCK_SIGNATURE as FileSignature,
};
use p384::ecdsa::signature::{Signer as _, Verifier as _};
use p384::ecdsa::{self, SigningKey, VerifyingKey};
use sha2::{Digest, Sha384};
use snp_abi::id_block::{CURVE_P384, EcdsaKey, ID_BLOCK_VERSION, IdAuth, IdBlock};
use snp_abi::report::{SIGNATURE_ECDSA_P384, Signature};
use zerocopy::{FromZeros, IntoBytes};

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

/// The owner's keys, and what the ID block is to say. Signatures are deterministic (RFC 6979).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Signer {
    /// Signs the block.
    pub id_key: SigningKey,
    /// Signs the ID key, and stands for it in derived keys.
    pub author_key: Option<SigningKey>,
    /// FAMILY_ID of the guest's reports.
    pub family_id: [u8; 16],
    /// IMAGE_ID of its reports.
    pub image_id: [u8; 16],
    /// Its security version.
    pub guest_svn: u32,
    /// How the host will measure pages without data.
    pub zero_pages: igvm::ZeroPages,
    /// What will launch the image, which decides on the digest to sign. By default it is QEMU.
    pub loader: Loader,
}

impl Signer {
    /// With no author key, and with zeros for both ids and the version.
    pub fn new(id_key: SigningKey) -> Self {
        Self {
            id_key,
            author_key: None,
            family_id: [0; 16],
            image_id: [0; 16],
            guest_svn: 0,
            zero_pages: igvm::ZeroPages::Normal,
            loader: Loader::default(),
        }
    }

    /// The IGVM file with a new ID block in place of any old one. Its pages do not change, unless it has a TPM: then
    /// they name the signer, if there is an image id.
    pub fn sign(&self, file: &[u8]) -> Result<Vec<u8>, Error> {
        let Some(mut plan) = Plan::from_igvm(file).ok().filter(Plan::has_tpm) else {
            return self.add_id_block(file);
        };
        let key = public_key(self.author_key.as_ref().unwrap_or(&self.id_key));
        plan.set_state_signer(if self.image_id == [0; 16] {
            [0; 48]
        } else {
            Sha384::digest(key.as_bytes()).into()
        });
        plan.id_block = None;
        self.add_id_block(&plan.to_igvm()?)
    }

    fn add_id_block(&self, file: &[u8]) -> Result<Vec<u8>, Error> {
        // An old block among the pages affects QEMU's order, so the file is measured as it will be.
        let file = &igvm::with_id_block(file, crate::IdBlock::new_zeroed())?;
        let plan = Launches::read(file, self.zero_pages)?.into_plan(self.loader);
        let block = IdBlock {
            measurement: plan.measure(),
            family_id: self.family_id,
            image_id: self.image_id,
            version: ID_BLOCK_VERSION,
            guest_svn: self.guest_svn,
            policy: plan.policy,
        };
        drop(plan);
        let mut auth = Box::new(IdAuth {
            id_key_algo: SIGNATURE_ECDSA_P384,
            id_key: public_key(&self.id_key),
            id_block_signature: sign(&self.id_key, block.as_bytes()),
            ..IdAuth::default()
        });
        if let Some(author_key) = &self.author_key {
            auth.author_key_algo = SIGNATURE_ECDSA_P384;
            auth.author_key = public_key(author_key);
            auth.id_key_signature = sign(author_key, auth.id_key.as_bytes());
        }
        igvm::with_id_block(file, Identity::new(block, auth, self.author_key.is_some()).to_igvm())
    }
}

/// A key's coordinates are laid out like the two numbers of a signature.
fn little_endian(pair: &[u8]) -> Signature {
    Signature::from_big_endian(pair.try_into().expect("two numbers of P-384 have 96 bytes"))
}

fn public_key(key: &SigningKey) -> EcdsaKey {
    let point = little_endian(&key.verifying_key().to_encoded_point(false).as_bytes()[1..]);
    EcdsaKey { curve: CURVE_P384, x: point.r, y: point.s, ..EcdsaKey::default() }
}

fn sign(key: &SigningKey, message: &[u8]) -> Signature {
    let signature: ecdsa::Signature = key.sign(message);
    little_endian(&signature.to_bytes())
}

fn verify(algorithm: u32, key: &EcdsaKey, signature: &Signature, message: &[u8]) -> Option<()> {
    let point = Signature { r: key.x, s: key.y, ..Signature::default() }.to_big_endian();
    let point = point.filter(|_| (algorithm, key.curve) == (SIGNATURE_ECDSA_P384, CURVE_P384))?;
    let key = VerifyingKey::from_sec1_bytes(&[&[SEC1_UNCOMPRESSED], point.as_slice()].concat()).ok()?;
    key.verify(message, &ecdsa::Signature::from_slice(&signature.to_big_endian()?).ok()?).ok()
}
