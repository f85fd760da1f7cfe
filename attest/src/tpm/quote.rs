//! What TPM2_Quote returns, as part 2 of the TPM 2.0 library specification defines it.

use super::reader::Reader;
use super::{SHA256, sha256};
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
use evidence::ALL_PCRS;
use snp_abi::tpm::QUOTING_KEY;

/// TPM_GENERATED_VALUE. A restricted key signs nothing that starts so, unless the TPM wrote it.
const MAGIC: [u8; 4] = *b"\xffTCG";
/// TPM_ST_ATTEST_QUOTE.
const QUOTE: [u8; 2] = [0x80, 0x18];
/// TPMS_CLOCK_INFO and the firmware's version.
const CLOCK_AND_VERSION_SIZE: usize = 17 + 8;
/// TPM_ALG_ECDSA and TPM_ALG_SHA256.
const SCHEME: [u8; 4] = [0x00, 0x18, 0x00, 0x0b];
/// TPM_RH_NULL.
const NULL_HIERARCHY: [u8; 4] = [0x40, 0, 0, 0x07];

/// A TPMS_ATTEST about all of the SHA-256 bank.
pub struct Quote<'a> {
    /// The qualified name of the key.
    pub signer: &'a [u8],
    pub qualifying_data: &'a [u8],
    pub pcr_digest: &'a [u8],
}

impl<'a> Quote<'a> {
    /// The error says what was found in its place.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, &'static str> {
        const SHORT: &str = "one that is cut short";
        let mut reader = Reader(bytes);
        reader.expect(&MAGIC).ok_or("data that no TPM wrote")?;
        reader.expect(&QUOTE).ok_or("another kind of attestation")?;
        let signer = reader.sized().ok_or(SHORT)?;
        let qualifying_data = reader.sized().ok_or(SHORT)?;
        reader.bytes(CLOCK_AND_VERSION_SIZE).ok_or(SHORT)?;
        reader.expect(&ALL_PCRS).ok_or("a quote of other PCRs")?;
        let pcr_digest = reader.sized().ok_or(SHORT)?;
        reader.0.is_empty().then_some(Self { signer, qualifying_data, pcr_digest }).ok_or("bytes after it")
    }
}

/// The public part of the quoting key: X and Y on P-256.
pub struct Key(pub [u8; 64]);

impl Key {
    /// As a quote names its signer.
    pub fn qualified_name(&self) -> Vec<u8> {
        let name = |parts: &[&[u8]]| [&SHA256.to_be_bytes()[..], &sha256(parts.concat())].concat();
        let template = &QUOTING_KEY[..QUOTING_KEY.len() - 4];
        let (x, y) = self.0.split_at(32);
        name(&[&NULL_HIERARCHY, &name(&[template, &[0, 32], x, &[0, 32], y])])
    }

    /// Whether `signature`, a TPMT_SIGNATURE, is this key's over `quote`.
    pub fn signed(&self, quote: &[u8], signature: &[u8]) -> bool {
        let key = UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, [&[0x04][..], &self.0].concat());
        pair(signature).is_some_and(|pair| key.verify(quote, &pair).is_ok())
    }
}

/// R and then s. A TPM may leave out their leading zeros.
fn pair(signature: &[u8]) -> Option<[u8; 64]> {
    let mut reader = Reader(signature);
    reader.expect(&SCHEME)?;
    let mut pair = [0; 64];
    for half in pair.chunks_mut(32) {
        let number = reader.sized()?;
        half[32usize.checked_sub(number.len())?..].copy_from_slice(number);
    }
    reader.0.is_empty().then_some(pair)
}
