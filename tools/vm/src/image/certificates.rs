//! The certificates that a recipe enrols for Secure Boot.

use anyhow::{Context, Result, ensure};
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::spki::ObjectIdentifier;

const RSA_ENCRYPTION: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.1.1");

/// Those in a file of PEM or DER, each in DER. There is at least one.
pub fn secure_boot_certificates(bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
    let certificates = evidence::bundle::der_items(bytes, "CERTIFICATE")?;
    ensure!(!certificates.is_empty(), "it holds no certificate in PEM or DER");
    for (der, number) in certificates.iter().zip(1..) {
        let certificate =
            Certificate::from_der(der).with_context(|| format!("certificate {number} is malformed"))?;
        let algorithm = certificate.tbs_certificate.subject_public_key_info.algorithm.oid;
        ensure!(
            algorithm == RSA_ENCRYPTION,
            "certificate {number} is not of an RSA key, and UEFI takes no other"
        );
    }
    Ok(certificates)
}
