//! The wrapper in which Azure's paravisor, the HCL, hands out a report.

use crate::input::{InputError, bail};
use snp_abi::report::AttestationReport;
use zerocopy::FromBytes;

pub const MAGIC: &[u8] = b"HCLA";

const REPORT_TYPE_SNP: u32 = 2;
const HASH_SHA256: u32 = 1;

/// The claims follow it, and then padding.
#[derive(FromBytes)]
#[repr(C, packed)]
struct Wrapper {
    _header: [u8; 32],
    report: AttestationReport,
    _data_size: u32,
    _version: u32,
    report_type: u32,
    hash_type: u32,
    claims_size: u32,
}

/// The report, and the claims whose hash it should be over.
pub fn read(bytes: &[u8]) -> Result<(AttestationReport, Vec<u8>), InputError> {
    let Ok((wrapper, rest)) = Wrapper::read_from_prefix(bytes) else {
        bail!("the HCL wrapper is cut short at {} bytes", bytes.len());
    };
    let Wrapper { report, report_type, hash_type, claims_size, .. } = wrapper;
    if report_type != REPORT_TYPE_SNP {
        bail!("the HCL wrapper holds a report of type {report_type}, and SEV-SNP is {REPORT_TYPE_SNP}");
    }
    if hash_type != HASH_SHA256 {
        bail!("the HCL wrapper names hash type {hash_type}, and only {HASH_SHA256} (SHA-256) is known");
    }
    let Some(claims) = rest.get(..claims_size as usize) else {
        bail!("the HCL wrapper is cut short: it has {} of {claims_size} bytes of claims", rest.len());
    };
    Ok((report, claims.to_vec()))
}
