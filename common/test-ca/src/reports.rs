//! Signed reports without a VM, for tests of a verifier.

use crate::Chip;
use crate::authority::seeded;
use p384::SecretKey;
use p384::ecdsa::signature::Signer;
use p384::ecdsa::{self, SigningKey};
use p384::elliptic_curve::sec1::ToEncodedPoint;
use snp_abi::chain::{self, Manifest};
use snp_abi::keyed::{Endorsement, Statement};
use snp_abi::report::{AttestationReport, GuestPolicy, NO_MIGRATION_AGENT, SIGNATURE_ECDSA_P384, Signature};
use zerocopy::IntoBytes;

/// `report` with a signature by `key`.
pub fn sign(report: &AttestationReport, key: &SecretKey) -> AttestationReport {
    let signature: ecdsa::Signature = SigningKey::from(key).sign(report.signed_bytes());
    let pair = signature.to_bytes()[..].try_into().expect("a P-384 signature has 96 bytes");
    AttestationReport { signature: Signature::from_big_endian(&pair), ..*report }
}

/// The same key for the same seed.
pub fn signing_key(seed: &[u8]) -> SecretKey {
    SecretKey::random(&mut seeded(seed))
}

impl Chip {
    /// An unsigned report at VMPL0 of a guest with the default policy.
    pub fn report(&self, measurement: [u8; 48], report_data: [u8; 64]) -> AttestationReport {
        let model = self.model();
        let [cpuid_family, cpuid_model, cpuid_stepping] = model.cpuid;
        AttestationReport {
            version: model.report_version,
            policy: GuestPolicy::MUST_BE_ONE | GuestPolicy::SMT,
            signature_algo: SIGNATURE_ECDSA_P384,
            platform_info: model.platform,
            report_data,
            measurement,
            report_id_ma: NO_MIGRATION_AGENT,
            cpuid_family,
            cpuid_model,
            cpuid_stepping,
            chip_id: self.id(),
            current_tcb: self.tcb(),
            reported_tcb: self.tcb(),
            committed_tcb: self.tcb(),
            launch_tcb: self.tcb(),
            launch_mit_vector: model.mitigations,
            current_mit_vector: model.mitigations,
            ..AttestationReport::default()
        }
    }

    /// `report` with a signature by the VCEK.
    pub fn sign(&self, report: &AttestationReport) -> AttestationReport {
        sign(report, &self.vcek())
    }

    /// The VCEK, the ASK and the ARK in DER, as evidence carries them.
    pub fn certificates(&self) -> Vec<Vec<u8>> {
        [self.vcek_der(), self.ask_der(), self.ark_der()].map(Vec::from).into()
    }
}

/// The signing key of one boot of an SVSM.
pub struct Boot {
    key: SecretKey,
    manifest: Manifest,
}

impl Boot {
    /// The same key for the same seed.
    pub fn from_seed(seed: &[u8]) -> Self {
        let key = signing_key(seed);
        let point = key.public_key().to_encoded_point(false);
        Self { manifest: Manifest::new(point.as_bytes().try_into().expect("the point is uncompressed")), key }
    }

    /// The bytes of the [`Manifest`] that names this key.
    pub fn manifest(&self) -> &[u8] {
        self.manifest.as_bytes()
    }

    /// As the manifest holds it.
    pub fn public_key(&self) -> &chain::PublicKey {
        &self.manifest.public_key
    }

    /// This key's endorsement of the `keyed` guest that `report` is of.
    pub fn endorse(&self, report: &AttestationReport) -> Endorsement {
        let statement = Statement::about(report);
        let signature: ecdsa::Signature = SigningKey::from(&self.key).sign(statement.as_bytes());
        let signature = signature.to_bytes()[..].try_into().expect("a P-384 signature has 96 bytes");
        Endorsement { statement, signature }
    }

    /// The unsigned hardware report that vouches for this key.
    pub fn anchor_report(&self, chip: &Chip, measurement: [u8; 48], nonce: &[u8; 64]) -> AttestationReport {
        chip.report(measurement, chain::anchor_report_data(nonce, self.manifest()))
    }

    /// An unsigned report of a nested guest at VMPL2.
    pub fn guest_report(&self, chip: &Chip, measurement: [u8; 48], data: [u8; 64]) -> AttestationReport {
        let mut report = AttestationReport { vmpl: 2, ..chip.report(measurement, data) };
        let tag = chain::key_tag(&self.manifest.public_key);
        report.report_id[..tag.len()].copy_from_slice(&tag);
        report
    }

    /// `report` with a signature by this key.
    pub fn sign(&self, report: &AttestationReport) -> AttestationReport {
        sign(report, &self.key)
    }
}
