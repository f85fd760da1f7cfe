//! Making an ID block, wherever the owner's private keys are.

use crate::{Error, Identity, IdentityError, Launches, Loader, Plan, igvm};
use p384::ecdsa::{self, SigningKey, VerifyingKey};
use sha2::{Digest, Sha384};
use snp_abi::id_block::{CURVE_P384, EcdsaKey, ID_BLOCK_VERSION, IdAuth, IdBlock};
use snp_abi::report::{SIGNATURE_ECDSA_P384, Signature};
use zerocopy::{FromZeros, IntoBytes};

/// An ID key or an author key.
pub trait OwnerKey {
    /// Known before anything is signed, since a launch digest can depend on it.
    fn public(&self) -> VerifyingKey;

    /// ECDSA over the SHA-384 of `message`, or the reason why there is none. [`Signer`] verifies it.
    fn signature(&self, message: &[u8]) -> Result<ecdsa::Signature, String>;
}

/// Its signatures are deterministic (RFC 6979).
impl OwnerKey for SigningKey {
    fn public(&self) -> VerifyingKey {
        *self.verifying_key()
    }

    fn signature(&self, message: &[u8]) -> Result<ecdsa::Signature, String> {
        Ok(ecdsa::signature::Signer::sign(self, message))
    }
}

impl OwnerKey for Box<dyn OwnerKey> {
    fn public(&self) -> VerifyingKey {
        self.as_ref().public()
    }

    fn signature(&self, message: &[u8]) -> Result<ecdsa::Signature, String> {
        self.as_ref().signature(message)
    }
}

/// The owner's keys, and what the ID block is to say.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Signer<Key = SigningKey> {
    /// Signs the block.
    pub id_key: Key,
    /// Signs the ID key, and stands for it in derived keys.
    pub author_key: Option<Key>,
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
    /// [`Self::with_key`], for a key in memory.
    pub fn new(id_key: SigningKey) -> Self {
        Self::with_key(id_key)
    }
}

impl<Key: OwnerKey> Signer<Key> {
    /// With no author key, and with zeros for both ids and the version.
    pub fn with_key(id_key: Key) -> Self {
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
        let file = self.blank(file)?;
        let identity = self.sign_launch(&Launches::read(&file, self.zero_pages)?.into_plan(self.loader))?;
        igvm::with_id_block(&file, identity.to_igvm())
    }

    /// What [`Self::sign`] gives, with zeros for the ID block. This is the file to measure, since an old block among
    /// the pages affects QEMU's order.
    pub fn blank(&self, file: &[u8]) -> Result<Vec<u8>, Error> {
        let zeros = crate::IdBlock::new_zeroed();
        let Some(mut plan) = Plan::from_igvm(file).ok().filter(Plan::has_tpm) else {
            return igvm::with_id_block(file, zeros);
        };
        let key = public_key(self.author_key.as_ref().unwrap_or(&self.id_key));
        plan.set_state_signer(if self.image_id == [0; 16] {
            [0; 48]
        } else {
            Sha384::digest(key.as_bytes()).into()
        });
        plan.id_block = None;
        igvm::with_id_block(&plan.to_igvm()?, zeros)
    }

    /// The ID block of a launch, with no signatures. The ID key is to sign the bytes of `block`, and the author key
    /// those of `auth.id_key`.
    pub fn unsigned(&self, plan: &Plan) -> Identity {
        let block = IdBlock {
            measurement: plan.measure(),
            family_id: self.family_id,
            image_id: self.image_id,
            version: ID_BLOCK_VERSION,
            guest_svn: self.guest_svn,
            policy: plan.policy,
        };
        let mut auth = Box::new(IdAuth {
            id_key_algo: SIGNATURE_ECDSA_P384,
            id_key: public_key(&self.id_key),
            ..IdAuth::default()
        });
        if let Some(author_key) = &self.author_key {
            auth.author_key_algo = SIGNATURE_ECDSA_P384;
            auth.author_key = public_key(author_key);
        }
        Identity::new(block, auth, self.author_key.is_some())
    }

    /// The ID block of a launch, signed and verified.
    pub fn sign_launch(&self, plan: &Plan) -> Result<Identity, Error> {
        let sign = |role, key: &Key, message| match key.signature(message) {
            Ok(signature) => Ok(little_endian(&signature.to_bytes())),
            Err(reason) => Err(Error::NotSigned(role, reason)),
        };
        let mut identity = self.unsigned(plan);
        identity.auth.id_block_signature = sign("ID", &self.id_key, identity.block.as_bytes())?;
        if let Some(author_key) = &self.author_key {
            identity.auth.id_key_signature = sign("author", author_key, identity.auth.id_key.as_bytes())?;
        }
        match identity.verify() {
            Ok(()) => Ok(identity),
            Err(IdentityError::AuthorSignature) => Err(Error::WrongSignature("author")),
            Err(_) => Err(Error::WrongSignature("ID")),
        }
    }
}

/// A key's coordinates are laid out like the two numbers of a signature.
fn little_endian(pair: &[u8]) -> Signature {
    Signature::from_big_endian(pair.try_into().expect("two numbers of P-384 have 96 bytes"))
}

fn public_key(key: &impl OwnerKey) -> EcdsaKey {
    let point = little_endian(&key.public().to_encoded_point(false).as_bytes()[1..]);
    EcdsaKey { curve: CURVE_P384, x: point.r, y: point.s, ..EcdsaKey::default() }
}
