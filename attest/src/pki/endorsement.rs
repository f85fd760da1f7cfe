//! What a VCEK or VLEK certificate says about its key: AMD's private extensions (57230).

use super::{Certificate, Origin, Path};
use crate::Product;
use crate::product::{Component, Tcb};
use crate::refusal::{Check, Findings};
use derive_more::Display;
use evidence::input::printable;
use snp_abi::report::{AttestationReport, SigningKey};
use x509_cert::der::Decode;
use x509_cert::der::asn1::{Ia5StringRef, ObjectIdentifier, OctetStringRef};

const PRODUCT_NAME: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.2");
const TCB_SVNS: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.3");
const HARDWARE_ID: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.4");
const PROVIDER: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.5");

/// The two keys that sign hardware reports: a chip's own, and a cloud provider's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[display(rename_all = "UPPERCASE")]
pub enum KeyKind {
    Vcek,
    Vlek,
}

impl KeyKind {
    pub fn of(report: &AttestationReport) -> Option<Self> {
        match report.key_info.signing_key() {
            SigningKey::VCEK => Some(Self::Vcek),
            SigningKey::VLEK => Some(Self::Vlek),
            _ => None,
        }
    }
}

/// A certificate path, with what it says about the key at its end.
#[derive(Clone, Debug)]
pub struct Endorsement {
    pub path: Path,
    pub product: Product,
    pub kind: KeyKind,
    /// Whom AMD gave a VLEK to.
    pub provider: Option<String>,
}

impl Endorsement {
    /// Reads the leaf of `path`, and records where it disagrees with `report`.
    pub fn check(path: Path, report: &AttestationReport, findings: &mut Findings) -> Option<Self> {
        let leaf = &path.leaf;
        let product = match path.root.origin {
            Origin::Amd(product) => Some(product),
            Origin::Test | Origin::Named => leaf.product(),
        };
        let Some(product) = product else {
            let found = text(leaf, PRODUCT_NAME).unwrap_or_else(|| "no product name".into());
            findings.fail(Check::ProductMismatch, "Milan, Genoa, Turin or Venice", found);
            return None;
        };
        if let Some(claimed) = Product::claimed_by(report).filter(|&claimed| claimed != product) {
            findings.fail(Check::ProductMismatch, format!("{claimed}, as the report's CPUID says"), product);
        }
        let kind = if leaf.extension(PROVIDER).is_some() { KeyKind::Vlek } else { KeyKind::Vcek };
        check_kind(kind, &path.intermediate, report, findings);
        check_tcb(leaf, &product.tcb(report.reported_tcb), findings);
        if kind == KeyKind::Vcek {
            check_chip_id(leaf, product, &report.chip_id, findings);
        }
        Some(Self { provider: text(leaf, PROVIDER), path, product, kind })
    }
}

impl Certificate {
    /// The product that a leaf names.
    pub fn product(&self) -> Option<Product> {
        Product::from_name(&text(self, PRODUCT_NAME)?)
    }
}

fn text(leaf: &Certificate, id: ObjectIdentifier) -> Option<String> {
    Some(printable(Ia5StringRef::from_der(leaf.extension(id)?).ok()?.as_str()))
}

fn check_kind(kind: KeyKind, issuer: &Certificate, report: &AttestationReport, findings: &mut Findings) {
    if let Some(claimed) = KeyKind::of(report).filter(|&claimed| claimed != kind) {
        findings.fail(Check::KeyKind, format!("a {claimed}, as the report says"), kind);
    }
    // Only its name tells an ASVK, such as SEV-VLEK-Milan, from an ASK.
    if issuer.name().contains("VLEK") != (kind == KeyKind::Vlek) {
        let found = format!("a {kind} under {}", issuer.name());
        findings.fail(Check::KeyKind, "a VCEK under an ASK, or a VLEK under an ASVK", found);
    }
}

fn check_tcb(leaf: &Certificate, reported: &Tcb, findings: &mut Findings) {
    let svn = |&(component, _): &(Component, u8)| {
        let arc = match component {
            Component::Bootloader => 1,
            Component::Tee => 2,
            Component::Snp => 3,
            Component::Microcode => 8,
            Component::Fmc => 9,
        };
        Some((component, u8::from_der(leaf.extension(TCB_SVNS.push_arc(arc).ok()?)?).ok()?))
    };
    let certified = Tcb(reported.0.iter().filter_map(svn).collect());
    if certified != *reported {
        let found = if certified.0.is_empty() { "no TCB".into() } else { certified.to_string() };
        findings.fail(Check::TcbMismatch, reported, found);
    }
}

fn check_chip_id(leaf: &Certificate, product: Product, chip_id: &[u8; 64], findings: &mut Findings) {
    let size = product.chip_id_size();
    let Some(value) = leaf.extension(HARDWARE_ID).filter(|value| !value.is_empty()) else {
        return findings.fail(Check::ChipIdMissing, hex::encode(&chip_id[..size]), "no hwID extension");
    };
    // AMD stores raw bytes, which may look like DER by chance. Only the length tells a wrapped id.
    let wrapped = OctetStringRef::from_der(value).ok().filter(|_| value.len() == size + 2);
    let certified = wrapped.map_or(value, |octets| octets.as_bytes());
    let mut padded = certified.to_vec();
    if certified.len() == size {
        padded.resize(chip_id.len(), 0);
    }
    // A masked id is for the policy to judge.
    if *chip_id != [0; 64] && padded != chip_id {
        findings.fail(Check::ChipIdMismatch, hex::encode(chip_id), hex::encode(padded));
    }
}
