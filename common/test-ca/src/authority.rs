//! The RSA keys above a chip: an ARK, and the ASK or ASVK that it certifies.

use crate::endorsement::{Endorsement, LONG_VALIDITY};
use rand_chacha::ChaCha20Rng;
use rand_core::SeedableRng;
use rsa::pkcs1::RsaPssParams;
use rsa::{Pss, RsaPrivateKey};
use sha2::{Digest, Sha256, Sha384};
use std::ops::Range;
use std::time::Duration;
use x509_cert::crl::{CertificateList, RevokedCert, TbsCertList};
use x509_cert::der::asn1::{BitString, OctetString, UtcTime};
use x509_cert::der::oid::db::rfc5912::ID_RSASSA_PSS;
use x509_cert::der::{Any, Decode, Encode, Result};
use x509_cert::ext::pkix::{
    AuthorityKeyIdentifier, BasicConstraints, KeyUsage, KeyUsages, SubjectKeyIdentifier,
};
use x509_cert::ext::{AsExtension, Extension};
use x509_cert::name::Name;
use x509_cert::serial_number::SerialNumber;
use x509_cert::spki::{AlgorithmIdentifierOwned, EncodePublicKey, SubjectPublicKeyInfoOwned};
use x509_cert::time::{Time, Validity};
use x509_cert::{Certificate, TbsCertificate, Version};

const ENCODES: &str = "a test certificate has short ASCII names and dates before 2050";

/// What a certificate allows its key to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Sign anything, as an ARK.
    Root,
    /// Sign leaves, as an ASK or ASVK.
    Intermediate,
    /// Sign no certificate. An [`Authority`] in this role does so anyway.
    Leaf,
}

/// An RSA key and its certificate. It signs with RSA-PSS and SHA-384.
///
/// The same seeds give the same bytes. Its functions panic on a key of fewer than 1024 bits, a name with
/// punctuation other than hyphens, or a date after 2049.
pub struct Authority {
    key: RsaPrivateKey,
    name: Name,
    certificate: Vec<u8>,
}

impl Authority {
    /// The size of AMD's keys. One takes seconds to make, and one of 1024 bits takes milliseconds.
    pub const AMD_KEY_BITS: usize = 4096;

    /// A self-signed root.
    pub fn root(common_name: &str, bits: usize, seed: &[u8]) -> Self {
        Self::numbered_root(common_name, 0x1_0000, bits, seed)
    }

    pub(crate) fn numbered_root(common_name: &str, serial: u32, bits: usize, seed: &[u8]) -> Self {
        let mut root = Self::uncertified(common_name, bits, seed);
        root.certificate = root.certify(&root, serial, Role::Root).expect(ENCODES);
        root
    }

    /// A new key, certified by this one.
    pub fn subordinate(&self, common_name: &str, serial: u32, role: Role, seed: &[u8]) -> Self {
        let bits = rsa::traits::PublicKeyParts::size(&self.key) * 8;
        let mut child = Self::uncertified(common_name, bits, seed);
        child.certificate = self.certify(&child, serial, role).expect(ENCODES);
        child
    }

    /// This key's certificate, in DER.
    pub fn certificate(&self) -> &[u8] {
        &self.certificate
    }

    /// A VCEK or VLEK certificate for `key`, in DER.
    pub fn endorse(&self, key: &p384::PublicKey, contents: &Endorsement) -> Vec<u8> {
        let subject = name(contents.common_name());
        self.issue(subject, public_key_info(key), 0, &contents.validity, contents.extensions())
            .expect(ENCODES)
    }

    /// A revocation list in DER, current for `period` in Unix time.
    pub fn revocation_list(&self, serials: &[u32], period: Range<u64>) -> Vec<u8> {
        let revoke = |&serial: &u32| RevokedCert {
            serial_number: SerialNumber::from(serial),
            revocation_date: time(period.start),
            crl_entry_extensions: None,
        };
        let build = || {
            let tbs_cert_list = TbsCertList {
                version: Version::V2,
                signature: pss_algorithm()?,
                issuer: self.name.clone(),
                this_update: time(period.start),
                next_update: Some(time(period.end)),
                revoked_certificates: (!serials.is_empty()).then(|| serials.iter().map(revoke).collect()),
                crl_extensions: Some(vec![self.authority_key_id()?]),
            };
            let signature = self.sign(&tbs_cert_list.to_der()?)?;
            CertificateList { tbs_cert_list, signature_algorithm: pss_algorithm()?, signature }.to_der()
        };
        build().expect(ENCODES)
    }

    fn uncertified(common_name: &str, bits: usize, seed: &[u8]) -> Self {
        let mut rng = seeded(&[common_name.as_bytes(), seed].concat());
        let key = RsaPrivateKey::new(&mut rng, bits).expect("the key size is usable");
        Self { key, name: name(common_name), certificate: Vec::new() }
    }

    fn certify(&self, subject: &Self, serial: u32, role: Role) -> Result<Vec<u8>> {
        let key_id = SubjectKeyIdentifier(subject.key_id()?).to_extension(&subject.name, &[])?;
        let usage = |flags| KeyUsage(flags).to_extension(&subject.name, &[]);
        let authority = |path_len_constraint| {
            BasicConstraints { ca: true, path_len_constraint }.to_extension(&subject.name, &[])
        };
        let extensions = match role {
            Role::Root => vec![usage(KeyUsages::KeyCertSign | KeyUsages::CRLSign)?, key_id, authority(None)?],
            Role::Intermediate => {
                vec![
                    key_id,
                    self.authority_key_id()?,
                    authority(Some(0))?,
                    usage(KeyUsages::KeyCertSign.into())?,
                ]
            }
            Role::Leaf => vec![key_id],
        };
        let key = public_key_info(&subject.key.to_public_key());
        self.issue(subject.name.clone(), key, serial, &LONG_VALIDITY, extensions)
    }

    fn issue(
        &self,
        subject: Name,
        key: SubjectPublicKeyInfoOwned,
        serial: u32,
        validity: &Range<u64>,
        extensions: Vec<Extension>,
    ) -> Result<Vec<u8>> {
        let tbs_certificate = TbsCertificate {
            version: Version::V3,
            serial_number: SerialNumber::from(serial),
            signature: pss_algorithm()?,
            issuer: self.name.clone(),
            validity: Validity { not_before: time(validity.start), not_after: time(validity.end) },
            subject,
            subject_public_key_info: key,
            issuer_unique_id: None,
            subject_unique_id: None,
            extensions: Some(extensions),
        };
        let signature = self.sign(&tbs_certificate.to_der()?)?;
        Certificate { tbs_certificate, signature_algorithm: pss_algorithm()?, signature }.to_der()
    }

    fn sign(&self, message: &[u8]) -> Result<BitString> {
        let signature =
            self.key.sign_with_rng(&mut seeded(message), Pss::new::<Sha384>(), &Sha384::digest(message));
        BitString::from_bytes(&signature.expect("the key holds a digest and a salt"))
    }

    /// RFC 7093, method 1.
    fn key_id(&self) -> Result<OctetString> {
        let info = public_key_info(&self.key.to_public_key());
        OctetString::new(&Sha256::digest(info.subject_public_key.raw_bytes())[..20])
    }

    fn authority_key_id(&self) -> Result<Extension> {
        AuthorityKeyIdentifier { key_identifier: Some(self.key_id()?), ..Default::default() }
            .to_extension(&self.name, &[])
    }
}

pub(crate) fn seeded(seed: &[u8]) -> ChaCha20Rng {
    ChaCha20Rng::from_seed(Sha256::digest(seed).into())
}

fn name(common_name: &str) -> Name {
    format!("CN={common_name},O=nested-svsm test CA (not AMD),OU=Emulator").parse().expect(ENCODES)
}

fn time(unix: u64) -> Time {
    Time::UtcTime(UtcTime::from_unix_duration(Duration::from_secs(unix)).expect(ENCODES))
}

fn public_key_info(key: &impl EncodePublicKey) -> SubjectPublicKeyInfoOwned {
    let document = key.to_public_key_der().expect(ENCODES);
    SubjectPublicKeyInfoOwned::from_der(document.as_bytes()).expect(ENCODES)
}

fn pss_algorithm() -> Result<AlgorithmIdentifierOwned> {
    let parameters = Any::encode_from(&RsaPssParams::new::<Sha384>(48))?;
    Ok(AlgorithmIdentifierOwned { oid: ID_RSASSA_PSS, parameters: Some(parameters) })
}
