//! The wrapper in which Azure's paravisor, the HCL, hands out a report.

use super::Link;
use crate::input::{InputError, bail, parse_report_data};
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

pub fn read(bytes: &[u8]) -> Result<Link, InputError> {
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
    Ok(Link::lone(report, Some(claims.to_vec()), Vec::new()))
}

/// What the guest gave the paravisor to attest. The paravisor keeps REPORT_DATA for the claims' hash.
pub fn user_data(claims: &[u8]) -> Option<[u8; 64]> {
    #[derive(serde::Deserialize)]
    struct Claims {
        #[serde(rename = "user-data")]
        user_data: String,
    }
    parse_report_data(&serde_json::from_slice::<Claims>(claims).ok()?.user_data).ok()
}
