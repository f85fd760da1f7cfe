//! ID blocks, as an image's owner makes them.

use crate::{Guest, Refusal, Vm, address};
use p384::ecdsa::signature::Signer;
use p384::ecdsa::{self, SigningKey};
use snp_abi::firmware::{Command, FinishFlags, LaunchFinish};
use snp_abi::id_block::{CURVE_P384, EcdsaKey, ID_BLOCK_VERSION, IdAuth, IdBlock};
use snp_abi::report::{SIGNATURE_ECDSA_P384, Signature};
use zerocopy::IntoBytes;

/// The owner's choices. Each key and id is one byte, repeated.
#[derive(Clone, Copy, Debug)]
pub struct Signing {
    /// Not 0.
    pub id_key: u8,
    pub author_key: Option<u8>,
    pub family: u8,
    pub image: u8,
    pub svn: u32,
}

/// The public half of the key that `key` stands for, and its signature of `message`.
fn sign(key: u8, message: &[u8]) -> (EcdsaKey, Signature) {
    let key = SigningKey::from_slice(&[key; 48]).unwrap();
    let wire = |pair: &[u8]| Signature::from_big_endian(pair.try_into().unwrap());
    let point = wire(&key.verifying_key().to_encoded_point(false).as_bytes()[1..]);
    let signature: ecdsa::Signature = key.sign(message);
    let public = EcdsaKey { curve: CURVE_P384, x: point.r, y: point.s, ..EcdsaKey::default() };
    (public, wire(&signature.to_bytes()))
}

impl Signing {
    /// The signatures of `block`.
    pub fn authenticate(&self, block: &IdBlock) -> IdAuth {
        let mut auth = IdAuth { id_key_algo: SIGNATURE_ECDSA_P384, ..IdAuth::default() };
        (auth.id_key, auth.id_block_signature) = sign(self.id_key, block.as_bytes());
        if let Some(author) = self.author_key {
            auth.author_key_algo = SIGNATURE_ECDSA_P384;
            (auth.author_key, auth.id_key_signature) = sign(author, auth.id_key.as_bytes());
        }
        auth
    }

    /// LAUNCH_FINISH with an ID block, for a guest that is prepared.
    pub fn finish(&self, vm: &Vm, guest: &Guest, host_data: [u8; 32]) -> Result<(), Refusal> {
        let block = IdBlock {
            measurement: guest.true_measurement(vm),
            family_id: [self.family; 16],
            image_id: [self.image; 16],
            version: ID_BLOCK_VERSION,
            guest_svn: self.svn,
            policy: guest.policy,
        };
        let l1 = vm.cpu(0);
        let [context, id_block, id_auth] = [guest.context, Vm::FREE, Vm::FREE + 1].map(address);
        assert!(l1.write(id_block, &block) && l1.write(id_auth, &self.authenticate(&block)));
        let mut flags = FinishFlags::ID_BLOCK;
        flags.set(FinishFlags::AUTHOR_KEY, self.author_key.is_some());
        l1.command(Command::LAUNCH_FINISH, &LaunchFinish { context, id_block, id_auth, flags, host_data })
    }
}
