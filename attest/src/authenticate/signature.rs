//! The signature of a report, whoever made it.

use crate::refusal::{Check, Findings};
use aws_lc_rs::signature::{ECDSA_P384_SHA384_FIXED, UnparsedPublicKey};
use snp_abi::report::{AttestationReport, SIGNATURE_ECDSA_P384, SIGNED_SIZE, Signature};
use zerocopy::IntoBytes;

const OLDEST_VERSION: u32 = 2;

/// Checks what needs no key, and says whether there is a signature to try.
pub fn check_form(report: &AttestationReport, findings: &mut Findings) -> bool {
    let before = findings.count();
    if report.version < OLDEST_VERSION {
        findings.fail(Check::ReportVersion, format!("{OLDEST_VERSION} or later"), report.version);
    }
    if report.signature_algo != SIGNATURE_ECDSA_P384 {
        findings.fail(Check::SignatureAlgorithm, "1 (ECDSA P-384 with SHA-384)", report.signature_algo);
    }
    // No signature covers these bytes, so nothing else would notice a change.
    let padding = Signature::from_big_endian(&[0xff; 96]);
    let mut bytes = report.signature.as_bytes().iter().zip(padding.as_bytes());
    if let Some(index) = bytes.position(|(byte, used)| byte & !used != 0) {
        findings.fail(Check::SignaturePadding, "zeros", format!("a set byte at {:#x}", SIGNED_SIZE + index));
    }
    findings.count() == before
}

/// Whether the P-384 point `key` signed `report`.
pub fn holds(report: &AttestationReport, key: &[u8]) -> bool {
    report.signature.to_big_endian().is_some_and(|pair| holds_over(report.signed_bytes(), &pair, key))
}

/// Whether `pair`, r and s in big-endian, is a signature by `key` over `message`.
pub fn holds_over(message: &[u8], pair: &[u8; 96], key: &[u8]) -> bool {
    UnparsedPublicKey::new(&ECDSA_P384_SHA384_FIXED, key).verify(message, pair).is_ok()
}
