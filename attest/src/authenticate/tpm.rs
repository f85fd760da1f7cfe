//! How an SVSM vouches for its TPM's key, that key for the PCRs, and the PCRs for the log.

use super::signature;
use crate::Link;
use crate::pki::Endorsement;
use crate::refusal::{Check, Findings};
use crate::tpm::log::{BOOT_PCRS, Log};
use crate::tpm::quote::{Key, Quote};
use crate::tpm::{MeasuredBoot, sha256};
use evidence::{PCR_COUNT, Tpm};
use snp_abi::chain::anchor_report_data;
use snp_abi::report::AttestationReport;
use snp_abi::tpm::QuotingManifest;
use zerocopy::FromBytes;

/// `signer` signed the report of `svsm`. Returns `None` only after recording a failure.
pub fn check(tpm: &Tpm, svsm: &Link, signer: &Endorsement, findings: &mut Findings) -> Option<MeasuredBoot> {
    let (nonce, _) = svsm.anchor().expect("the link is an SVSM's");
    check_report(&tpm.report, svsm.report(), signer, findings);
    let binding = anchor_report_data(nonce, &tpm.manifest);
    if tpm.report.report_data != binding {
        findings.fail(Check::TpmBinding, hex::encode(binding), hex::encode(tpm.report.report_data));
    }
    let manifest = QuotingManifest::read_from_bytes(&tpm.manifest).ok();
    match manifest.filter(|manifest| *manifest == QuotingManifest::new(manifest.point)) {
        Some(manifest) => check_quote(tpm, &Key(manifest.point), nonce, findings),
        None => {
            let expected = format!("a quoting key's manifest of version {}", QuotingManifest::VERSION);
            findings.fail(Check::TpmManifest, expected, format!("{} other bytes", tpm.manifest.len()));
        }
    }
    replay(tpm, findings)
}

fn check_report(
    report: &AttestationReport,
    anchor: &AttestationReport,
    signer: &Endorsement,
    findings: &mut Findings,
) {
    let vm = |report: &AttestationReport| {
        format!(
            "report id {}, measurement {}",
            hex::encode(report.report_id),
            hex::encode(report.measurement)
        )
    };
    let leaf = &signer.path.leaf;
    if (report.report_id, report.measurement) != (anchor.report_id, anchor.measurement) {
        findings.fail(Check::TpmOtherVm, vm(anchor), vm(report));
    } else if signature::check_form(report, findings)
        && !leaf.p384_key().is_some_and(|key| signature::holds(report, key))
    {
        let expected = format!("a signature by this link's {}", leaf.name());
        findings.fail(Check::TpmReport, expected, "a signature that does not hold");
    }
    // L1 can have the hardware sign any key at its own VMPL.
    if report.vmpl != 0 {
        findings.fail(Check::TpmVmpl, "VMPL 0", format!("VMPL {}", report.vmpl));
    }
}

fn check_quote(tpm: &Tpm, key: &Key, nonce: &[u8; 64], findings: &mut Findings) {
    let quote = match Quote::parse(&tpm.quote) {
        Ok(quote) => quote,
        Err(found) => {
            let expected = format!("a TPM's quote of its {PCR_COUNT} SHA-256 PCRs");
            return findings.fail(Check::QuoteFormat, expected, found);
        }
    };
    if !key.signed(&tpm.quote, &tpm.signature) {
        // The name only picks the reason.
        let name = key.qualified_name();
        let expected = format!("a signature by the attested TPM's key, {}", hex::encode(&name));
        return if quote.signer == name {
            findings.fail(Check::QuoteSignature, expected, "a signature that does not hold")
        } else {
            let named = hex::encode(&quote.signer[..quote.signer.len().min(name.len())]);
            findings.fail(Check::OtherTpm, expected, format!("a quote that names the key {named}"))
        };
    }
    for (check, expected, found) in [
        (Check::QuoteNonce, Tpm::qualifying_data(nonce), quote.qualifying_data),
        (Check::PcrDigest, sha256(tpm.pcrs.as_flattened()), quote.pcr_digest),
    ] {
        if found != expected {
            findings.fail(check, hex::encode(expected), hex::encode(found));
        }
    }
}

/// What the log says, if it leads to the PCRs beside it. Returns `None` only after recording a failure.
pub fn replay(tpm: &Tpm, findings: &mut Findings) -> Option<MeasuredBoot> {
    let before = findings.count();
    let malformed =
        |found: &String| findings.fail(Check::LogFormat, "a TPM 2.0 event log with SHA-256", found);
    let log = Log::parse(&tpm.log).inspect_err(malformed).ok()?;
    for (pcr, quoted) in tpm.pcrs.iter().enumerate().take(BOOT_PCRS) {
        let replayed = log.replay(pcr);
        if replayed != *quoted {
            let expected = format!("PCR {pcr} as quoted, {}", hex::encode(quoted));
            findings.fail(Check::LogReplay, expected, format!("events that give {}", hex::encode(replayed)));
        }
    }
    // Nothing here reads that data, but whoever is shown the log of verified evidence will.
    if let Some((event, hash)) = log.0.iter().find_map(|event| Some((event, event.contradiction()?))) {
        let expected =
            format!("data with the digest of event {}, {}", event.number, hex::encode(event.digest));
        findings.fail(Check::LogData, expected, format!("data with {}", hex::encode(hash)));
    }
    (findings.count() == before).then(|| MeasuredBoot::of(tpm, &log))
}
