//! How one link vouches for the next.

use super::signature;
use crate::refusal::{Check, Findings};
use crate::{Link, Refusal};
use snp_abi::chain::{self, Manifest, PublicKey};
use snp_abi::report::AttestationReport;
use zerocopy::FromBytes;

/// Admits a lone report, and an anchor followed by nested guests of which all but the last run an SVSM.
pub fn check_shape(links: &[Link]) -> Result<(), Refusal> {
    let is_anchor = |link: &Link| matches!(link, Link::Anchor { .. });
    let is_nested = |link: &Link| matches!(link, Link::VmplGuest { .. } | Link::KeyedGuest { .. });
    let unvouched = links.windows(2).position(|pair| pair[0].anchor().is_none() || !is_nested(&pair[1]));
    let (check, link) = match (links, unvouched) {
        ([first, rest @ ..], _) if is_nested(first) && rest.iter().any(is_anchor) => (Check::LinkOrder, 0),
        ([first, ..], _) if is_nested(first) => (Check::MissingAnchor, 0),
        ([Link::Report { .. }, second, ..], _) if is_nested(second) => (Check::MissingAnchor, 1),
        (_, Some(before)) => (Check::ExtraLink, before + 1),
        (_, None) => return Ok(()),
    };
    let mut findings = Findings::default();
    findings.link = link;
    let kinds: Vec<_> = links.iter().map(Link::kind).collect();
    findings.fail(
        check,
        "one report, or an anchor and then nested guests, each after an SVSM",
        kinds.join(", "),
    );
    findings.conclude(None)
}

/// The key in the manifest. Returns `None` only after recording a failure.
pub fn check_anchor(
    report: &AttestationReport,
    nonce: &[u8; 64],
    manifest: &[u8],
    findings: &mut Findings,
) -> Option<PublicKey> {
    // L1 can have the hardware sign any data at its own VMPL, under the same measurement.
    if report.vmpl != 0 {
        findings.fail(Check::AnchorVmpl, "VMPL 0", format!("VMPL {}", report.vmpl));
    }
    let key = manifest_key(manifest);
    if let Err(found) = &key {
        findings.fail(Check::Manifest, format!("a manifest of version {}", Manifest::VERSION), found);
    }
    let binding = chain::anchor_report_data(nonce, manifest);
    if report.report_data != binding {
        findings.fail(Check::AnchorBinding, hex::encode(binding), hex::encode(report.report_data));
    }
    key.ok()
}

fn manifest_key(bytes: &[u8]) -> Result<PublicKey, String> {
    let manifest = Manifest::read_from_bytes(bytes).map_err(|_| format!("{} bytes", bytes.len()))?;
    if manifest.magic != Manifest::MAGIC {
        Err("another magic value".into())
    } else if manifest.version != Manifest::VERSION {
        Err(format!("version {}", manifest.version))
    } else if manifest != Manifest::new(manifest.public_key) {
        Err("reserved bytes that are set".into())
    } else if p384::PublicKey::from_sec1_bytes(&manifest.public_key).is_err() {
        Err("a key that is not a point on P-384".into())
    } else {
        Ok(manifest.public_key)
    }
}

pub fn check_vmpl_guest(report: &AttestationReport, key: &PublicKey, findings: &mut Findings) {
    if signature::check_form(report, findings) && !signature::holds(report, key) {
        let tag = chain::key_tag(key);
        let expected = format!("a signature by the anchor's key, {}", hex::encode(tag));
        if report.report_id.starts_with(&tag) {
            findings.fail(Check::GuestSignature, expected, "a signature that does not hold");
        } else {
            let found =
                format!("a report that names the key {}", hex::encode(&report.report_id[..tag.len()]));
            findings.fail(Check::OtherBoot, expected, found);
        }
    }
    if !(1..=3).contains(&report.vmpl) {
        findings.fail(Check::GuestVmpl, "VMPL 1 to 3", format!("VMPL {}", report.vmpl));
    }
}
