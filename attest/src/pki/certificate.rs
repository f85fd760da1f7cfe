//! One X.509 certificate.

use super::signed::Signed;
use crate::format::format_time;
use crate::refusal::{Check, Findings};
use evidence::input::printable;
use sha2::{Digest, Sha256};
use std::time::SystemTime;
use x509_cert::TbsCertificate;
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc4519::{CN, O};
use x509_cert::der::oid::db::rfc5912::{ID_EC_PUBLIC_KEY, RSA_ENCRYPTION, SECP_384_R_1};
use x509_cert::der::oid::{AssociatedOid, ObjectIdentifier};
use x509_cert::ext::pkix::{BasicConstraints, KeyUsage};
use x509_cert::name::Name;

/// AMD's are under 2 KiB. The limit bounds the parser's work, which is quadratic in a name's parts.
const MAX_SIZE: usize = 8 << 10;

#[derive(Clone, Debug)]
pub struct Certificate {
    pub der: Vec<u8>,
    pub(super) fields: TbsCertificate,
    signed: Signed,
}

impl Certificate {
    pub fn from_der(der: &[u8]) -> Result<Self, String> {
        if der.len() > MAX_SIZE {
            return Err(format!("it has {} bytes, and the limit is {MAX_SIZE}", der.len()));
        }
        let parsed = x509_cert::Certificate::from_der(der).map_err(|error| error.to_string())?;
        let fields = parsed.tbs_certificate;
        let signed = Signed::new(der, [&fields.signature, &parsed.signature_algorithm], &parsed.signature)?;
        let extensions = fields.extensions.as_deref().unwrap_or_default();
        for (index, extension) in extensions.iter().enumerate() {
            let id = extension.extn_id;
            if extension.critical && ![BasicConstraints::OID, KeyUsage::OID].contains(&id) {
                return Err(format!("it has the unknown critical extension {id}"));
            }
            if extensions[..index].iter().any(|earlier| earlier.extn_id == id) {
                return Err(format!("it has the extension {id} twice"));
            }
        }
        Ok(Self { der: der.to_vec(), fields, signed })
    }

    /// SHA-256 of the DER, in hex.
    pub fn fingerprint(&self) -> String {
        hex::encode(Sha256::digest(&self.der))
    }

    /// The subject's common name, safe to print.
    pub fn name(&self) -> String {
        common_name(&self.fields.subject)
    }

    pub fn organization(&self) -> Option<String> {
        attribute(&self.fields.subject, O)
    }

    pub fn issuer_name(&self) -> String {
        common_name(&self.fields.issuer)
    }

    pub fn names_issuer(&self, issuer: &Self) -> bool {
        self.fields.issuer == issuer.fields.subject
    }

    pub fn is_signed_by(&self, issuer: &Self) -> bool {
        self.names_issuer(issuer) && self.signed.is_by(issuer.rsa_key())
    }

    /// Whether it may issue a certificate that has `below` more authorities under it, itself included.
    pub fn may_issue(&self, below: u8) -> bool {
        let Ok(Some((_, constraints))) = self.fields.get::<BasicConstraints>() else { return false };
        let usage = self.fields.get::<KeyUsage>();
        constraints.ca
            && constraints.path_len_constraint.is_none_or(|limit| below <= limit)
            && usage.is_ok_and(|usage| usage.is_none_or(|(_, usage)| usage.key_cert_sign()))
    }

    pub fn extension(&self, id: ObjectIdentifier) -> Option<&[u8]> {
        let mut all = self.fields.extensions.iter().flatten();
        all.find(|extension| extension.extn_id == id).map(|extension| extension.extn_value.as_bytes())
    }

    /// The key in PKCS #1 form, if it is an RSA key.
    pub fn rsa_key(&self) -> Option<&[u8]> {
        let info = &self.fields.subject_public_key_info;
        info.subject_public_key.as_bytes().filter(|_| info.algorithm.oid == RSA_ENCRYPTION)
    }

    /// The key as a SEC1 point, if it is on P-384.
    pub fn p384_key(&self) -> Option<&[u8]> {
        let info = &self.fields.subject_public_key_info;
        let curve = info.algorithm.parameters.as_ref()?.decode_as::<ObjectIdentifier>().ok()?;
        let is_p384 = (info.algorithm.oid, curve) == (ID_EC_PUBLIC_KEY, SECP_384_R_1);
        info.subject_public_key.as_bytes().filter(|_| is_p384)
    }

    pub fn not_before(&self) -> SystemTime {
        self.fields.validity.not_before.to_system_time()
    }

    pub fn not_after(&self) -> SystemTime {
        self.fields.validity.not_after.to_system_time()
    }

    pub fn check_dates(&self, now: SystemTime, findings: &mut Findings) {
        let (check, event, time) = if now < self.not_before() {
            (Check::NotYetValid, "is valid from", self.not_before())
        } else if now > self.not_after() {
            (Check::Expired, "expired at", self.not_after())
        } else {
            return;
        };
        let found = format!("{} {event} {}", self.name(), format_time(time));
        findings.fail(check, format!("a certificate valid at {}", format_time(now)), found);
    }
}

pub fn common_name(name: &Name) -> String {
    attribute(name, CN).unwrap_or_else(|| "(no name)".into())
}

fn attribute(name: &Name, id: ObjectIdentifier) -> Option<String> {
    let found = name.0.iter().flat_map(|part| part.0.iter()).find(|attribute| attribute.oid == id)?;
    Some(printable(&String::from_utf8_lossy(found.value.value())))
}
