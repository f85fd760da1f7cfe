//! The formats of a TPM, and what their digests prove about L1's boot.

mod boot;
pub mod log;
pub mod pcr;
pub mod quote;
mod reader;

pub use boot::{MeasuredBoot, load_options};

use sha2::{Digest as _, Sha256};

/// A SHA-256 digest, or a PCR of that bank.
pub type Digest = [u8; 32];

/// TPM_ALG_SHA256.
const SHA256: u16 = 0x000b;

pub fn sha256(bytes: impl AsRef<[u8]>) -> Digest {
    Sha256::digest(bytes).into()
}
