//! What L1 says about its boot, with its TPM's signature.

use crate::input::{InputError, bail};
use sha2::{Digest, Sha256};
use snp_abi::report::AttestationReport;

/// How many PCRs the TPM has. A quote covers them all, in the SHA-256 bank.
pub const PCR_COUNT: usize = 24;

/// The TPML_PCR_SELECTION of that: one bank, its algorithm, and three bytes of bits.
pub const ALL_PCRS: [u8; 10] = [0, 0, 0, 1, 0x00, 0x0b, 3, 0xff, 0xff, 0xff];

/// The most bytes of an event log.
const MAX_LOG_SIZE: usize = 512 << 10;

/// The most bytes of a command line. Linux takes 2048.
const MAX_COMMAND_LINE: usize = 4096;

/// The TPM's part of evidence. It belongs to the last link that is an SVSM's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tpm {
    /// A hardware report at VMPL0 over that link's nonce and `manifest`.
    pub report: AttestationReport,
    /// The manifest that holds the quoting key.
    pub manifest: Vec<u8>,
    /// The TPMS_ATTEST that the key signed.
    pub quote: Vec<u8>,
    /// A TPMT_SIGNATURE.
    pub signature: Vec<u8>,
    /// The values that the quote has the hash of.
    pub pcrs: [[u8; 32]; PCR_COUNT],
    /// The firmware's event log.
    pub log: Vec<u8>,
    /// The kernel's command line. The log has only its hash.
    pub command_line: Option<String>,
}

impl Tpm {
    /// What a quote is made over, for a link with this nonce.
    pub fn qualifying_data(nonce: &[u8; 64]) -> [u8; 32] {
        Sha256::digest(nonce).into()
    }

    pub(crate) fn check_sizes(&self) -> Result<(), InputError> {
        let command_line = self.command_line.as_ref().map_or(0, String::len);
        for (name, size, limit) in
            [("event log", self.log.len(), MAX_LOG_SIZE), ("command line", command_line, MAX_COMMAND_LINE)]
        {
            if size > limit {
                bail!("its {name} has {size} bytes, and the limit is {limit}");
            }
        }
        Ok(())
    }
}
