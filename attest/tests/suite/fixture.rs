//! A test chip with one boot of an SVSM, and ways to state a verdict.

use nsvsm_attest::{AttestationReport, Check, Evidence, Policy, Refusal, Verified, Verifier, parse_time};
use std::sync::LazyLock;
use test_ca::{Authority, Boot, Chip, Endorsement, Product, Role, sign, signing_key};
use zerocopy::IntoBytes;

/// The smallest keys that the verifier accepts.
pub const RSA_BITS: usize = 2048;

pub const SVSM: [u8; 48] = [0x51; 48];
pub const GUEST: [u8; 48] = [0x62; 48];
pub const NONCE: [u8; 64] = [0x73; 64];

/// The time of every verification, and the same in Unix time.
pub const NOW: (&str, u64) = ("2026-07-01", 1_782_864_000);

pub static CHIP: LazyLock<Chip> = LazyLock::new(|| Chip::from_seed(b"chip", RSA_BITS));
pub static BOOT: LazyLock<Boot> = LazyLock::new(|| Boot::from_seed(b"boot"));

/// Another root with the same names as the chip's.
pub static ARK: LazyLock<Authority> = LazyLock::new(|| Authority::root("TEST-ARK-Milan", RSA_BITS, b"ca"));
pub static ASK: LazyLock<Authority> =
    LazyLock::new(|| ARK.subordinate("TEST-SEV-Milan", ASK_SERIAL, Role::Intermediate, b"ca"));
pub static ASVK: LazyLock<Authority> =
    LazyLock::new(|| ARK.subordinate("TEST-SEV-VLEK-Milan", 0x1_0101, Role::Intermediate, b"ca"));
pub const ASK_SERIAL: u32 = 0x1_0001;

pub fn amd_only() -> Verifier {
    Verifier::new(parse_time(NOW.0).unwrap())
}

/// Trusts both test roots.
pub fn verifier() -> Verifier {
    amd_only().trust_root(CHIP.root_pem().as_bytes()).unwrap().trust_root(ARK.certificate()).unwrap()
}

/// These rules, with no need for an identity or a challenge.
pub fn policy(text: &str) -> Policy {
    strict(text).any_measurement().any_challenge()
}

pub fn strict(text: &str) -> Policy {
    Policy::parse(format!("version = 1\n{text}").as_bytes()).unwrap()
}

/// For tests of something else than the three required appraisals.
pub fn waived() -> Policy {
    Policy::default().any_measurement().any_challenge().any_tcb()
}

/// Pins both measurements and the nonce.
pub fn chain_policy() -> Policy {
    Policy::parse(Policy::template(&[SVSM, GUEST], Some(&NONCE)).as_bytes()).unwrap()
}

/// A chain whose two reports are changed before they are signed.
pub fn chain_with(change: impl FnOnce(&mut AttestationReport, &mut AttestationReport)) -> Evidence {
    let mut anchor = BOOT.anchor_report(&CHIP, SVSM, &NONCE);
    let mut guest = BOOT.guest_report(&CHIP, GUEST, NONCE);
    change(&mut anchor, &mut guest);
    Evidence::anchor(&CHIP.sign(&anchor), &NONCE, BOOT.manifest(), CHIP.certificates())
        .with_vmpl_guest(&BOOT.sign(&guest))
}

pub fn chain() -> Evidence {
    chain_with(|_, _| {})
}

/// A single report that is changed before the chip signs it.
pub fn report_with(change: impl FnOnce(&mut AttestationReport)) -> Evidence {
    let mut report = CHIP.report(GUEST, NONCE);
    change(&mut report);
    Evidence::report(&CHIP.sign(&report), CHIP.certificates())
}

/// A genuine report in which no two fields are alike, so that a reader cannot mix any up.
pub fn varied_report(version: u32) -> AttestationReport {
    let mut report =
        AttestationReport { version, guest_svn: 0x0102_0304, vmpl: 1, ..CHIP.report(GUEST, NONCE) };
    let counted = [0x10..0x30, 0x50..0x160, 0x1e8..0x1eb, 0x1ec..0x1ef];
    for offset in counted.into_iter().flatten() {
        report.as_mut_bytes()[offset] = (offset * 7) as u8 ^ (offset >> 8) as u8;
    }
    // Text protobuf spells these in ways of their own: a quote, a C1 control, a letter, a BOM and a line break.
    report.host_data[..15].copy_from_slice("\"'\\\u{85}\u{e9}\u{feff}\r\n{#\0".as_bytes());
    report.platform_info.0 = 0x25;
    report.key_info.0 = 1;
    for (tcb, microcode) in
        [&mut report.current_tcb, &mut report.committed_tcb, &mut report.launch_tcb].into_iter().zip(220..)
    {
        tcb.bytes[7] = microcode;
    }
    if version < 3 {
        report.as_mut_bytes()[0x188..0x18b].fill(0);
    } else if version >= 5 {
        report.launch_mit_vector = 1 << 63 | 5;
        report.current_mit_vector = 0x3f;
    }
    CHIP.sign(&report)
}

/// A report and the contents of its certificate, which agree until a test changes one.
pub struct Leaf {
    pub report: AttestationReport,
    pub contents: Endorsement,
}

impl Leaf {
    pub fn new() -> Self {
        Self {
            report: CHIP.report(GUEST, NONCE),
            contents: Endorsement::vcek(Product::Milan, CHIP.tcb(), &CHIP.id()),
        }
    }

    pub fn certificate(&self, issuer: &Authority) -> Vec<u8> {
        issuer.endorse(&signing_key(b"leaf").public_key(), &self.contents)
    }

    pub fn signed_report(&self) -> AttestationReport {
        sign(&self.report, &signing_key(b"leaf"))
    }

    /// Evidence that carries `authorities`, of which the first issues the leaf.
    pub fn under(&self, authorities: &[&Authority]) -> Evidence {
        let above = authorities.iter().map(|authority| authority.certificate().to_vec());
        Evidence::report(
            &self.signed_report(),
            [self.certificate(authorities[0])].into_iter().chain(above).collect(),
        )
    }
}

pub fn flipped(report: &AttestationReport, offset: usize) -> AttestationReport {
    let mut report = *report;
    report.as_mut_bytes()[offset] ^= 1 << (offset % 8);
    report
}

/// The checks that failed, in order. None did if the evidence was accepted.
pub fn failed(verdict: Result<Verified, Refusal>) -> Vec<Check> {
    verdict.err().iter().flat_map(Refusal::failures).map(|failure| failure.check).collect()
}

#[track_caller]
pub fn assert_error<T>(result: Result<T, impl ToString>, wanted: &str) {
    let message = result.map_or_else(|error| error.to_string(), |_| "no error".into());
    assert!(message.contains(wanted), "{wanted:?} is not in {message:?}");
}
