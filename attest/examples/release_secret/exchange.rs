//! The exchange. The service sends a challenge. The guest answers with a fresh X25519 key and evidence
//! over SHA-512(challenge, key). The service sends its own fresh key and the secret, sealed under both.
//!
//! Because the report covers the guest's key, whoever relays the messages, L1 included, cannot read the
//! secret. The guest does not learn who the service is: a real one would pin its key in the image.
//!
//! That holds only for a guest that made the key itself. One that attests 64 bytes of L1's choosing can be
//! given the hash of L1's key, and no verifier can tell. The service refuses every link that is known to do
//! so, and the policy must not name any other.

use aws_lc_rs::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce};
use aws_lc_rs::agreement::{EphemeralPrivateKey, UnparsedPublicKey, X25519, agree_ephemeral};
use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};
use aws_lc_rs::rand::SystemRandom;
use nsvsm_attest::{Evidence, Link, MAX_INPUT_SIZE, Policy, Verified, Verifier, request};
use sha2::{Digest, Sha512};
use snp_abi::report::GuestPolicy;
use std::error::Error;
use std::io::{Read, Write};
use std::time::SystemTime;

pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Each key seals one message.
const ONLY_NONCE: [u8; 12] = [0; 12];

pub struct Service {
    pub verifier: Verifier,
    pub policy: Policy,
    pub secret: Vec<u8>,
}

impl Service {
    pub fn release(&self, peer: &mut (impl Read + Write)) -> Result<()> {
        let challenge = request::random_nonce()?;
        send(peer, &challenge)?;
        let guest_key = receive_exactly::<32>(peer)?;
        let evidence = Evidence::parse(&receive(peer)?)?;

        let policy = self.policy.clone().expect_report_data(binding(&challenge, &guest_key));
        let verified = self.verifier.at(SystemTime::now()).verify(&evidence, &policy)?;
        check_keeps_secrets(&verified)?;

        let (private, public) = key_pair()?;
        let mut sealed = self.secret.clone();
        shared_key(private, &guest_key, &challenge)?
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(ONLY_NONCE), Aad::empty(), &mut sealed)
            .map_err(|_| "the secret is too long")?;
        eprintln!("releasing the secret to {}", hex::encode(verified.leaf().measurement));
        send(peer, &public)?;
        send(peer, &sealed)
    }
}

/// A policy may waive more than a secret can bear.
fn check_keeps_secrets(verified: &Verified) -> Result<()> {
    let report = verified.leaf();
    let last = verified.links().last();
    let reason = if report.policy.contains(GuestPolicy::DEBUG) {
        "it allows debugging"
    } else if verified.note_codes().contains(&"any-measurement") {
        "it may be any software"
    } else if verified.note_codes().contains(&"any-host-data") {
        "it may be anybody's app"
    } else if last.is_some_and(Link::is_svsm) {
        "it is an SVSM, which attests whatever L1 asks"
    } else if report.vmpl != 0 && !matches!(last, Some(Link::VmplGuest { .. })) {
        "L1 or the host asked for this report"
    } else if matches!(last, Some(Link::Report { claims: Some(_), .. })) {
        "it is a paravisor, which attests whatever its guest asks"
    } else {
        return Ok(());
    };
    Err(format!("the guest gets no secret: {reason}").into())
}

/// The guest's side. `attest` gives its evidence over the report data.
pub fn ask(
    peer: &mut (impl Read + Write),
    attest: impl FnOnce(&[u8; 64]) -> Result<Evidence>,
) -> Result<Vec<u8>> {
    let challenge = receive_exactly::<64>(peer)?;
    let (private, public) = key_pair()?;
    send(peer, &public)?;
    send(peer, attest(&binding(&challenge, &public))?.to_json().as_bytes())?;
    let service_key = receive(peer).map_err(|_| "the service refused")?;
    let mut sealed = receive(peer)?;
    let secret = shared_key(private, &service_key, &challenge)?
        .open_in_place(Nonce::assume_unique_for_key(ONLY_NONCE), Aad::empty(), &mut sealed)
        .map_err(|_| "the answer was changed")?;
    Ok(secret.to_vec())
}

fn binding(challenge: &[u8], key: &[u8]) -> [u8; 64] {
    Sha512::new().chain_update(challenge).chain_update(key).finalize().into()
}

fn key_pair() -> Result<(EphemeralPrivateKey, Vec<u8>)> {
    let private =
        EphemeralPrivateKey::generate(&X25519, &SystemRandom::new()).map_err(|_| "no random bytes")?;
    let public = private.compute_public_key().map_err(|_| "no public key")?;
    Ok((private, public.as_ref().to_vec()))
}

fn shared_key(private: EphemeralPrivateKey, peer: &[u8], challenge: &[u8]) -> Result<LessSafeKey> {
    let extract = |shared: &[u8]| Ok(Salt::new(HKDF_SHA256, challenge).extract(shared));
    let seed = agree_ephemeral(private, UnparsedPublicKey::new(&X25519, peer), "bad key", extract)?;
    let key = seed.expand(&[b"release_secret 1"], &CHACHA20_POLY1305).map_err(|_| "no key")?;
    Ok(LessSafeKey::new(key.into()))
}

fn send(peer: &mut impl Write, message: &[u8]) -> Result<()> {
    peer.write_all(&u32::try_from(message.len())?.to_le_bytes())?;
    Ok(peer.write_all(message)?)
}

/// Fixed sizes leave one way to read the bytes that `binding` hashes.
fn receive_exactly<const N: usize>(peer: &mut impl Read) -> Result<[u8; N]> {
    Ok(receive(peer)?.try_into().map_err(|_| format!("expected a message of {N} bytes"))?)
}

fn receive(peer: &mut impl Read) -> Result<Vec<u8>> {
    let mut size = [0; 4];
    peer.read_exact(&mut size)?;
    let size = u32::from_le_bytes(size) as usize;
    if size > MAX_INPUT_SIZE {
        return Err("the message is too long".into());
    }
    let mut message = vec![0; size];
    peer.read_exact(&mut message)?;
    Ok(message)
}

#[cfg(test)]
mod tests;
