//! A verdict as the claims of an EAR token, in the spelling that Trustee and Veraison read.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use container_abi::{SecretName, Statement};
use kbs_types::RuntimeData;
use nsvsm_attest::{Link, LinkKind, Verified};
use serde_json::{Value, json};
use snp_abi::report::GuestPolicy;
use std::time::{Duration, SystemTime};

const PROFILE: &str = "tag:github.com,2023:veraison/ear";
const ISSUER: &str = "nested-svsm";

/// The notes of a verdict that rests on a waiver.
const WAIVERS: [&str; 6] =
    ["any-measurement", "any-host-data", "any-challenge", "any-tcb", "visible-ciphertext", "host-requested"];

/// Values of a trustworthiness claim, from the IETF's "Attestation Results for Secure Interactions".
const APPROVED: u8 = 2;
const UNSAFE: u8 = 32;
const UNRECOGNIZED_HARDWARE: u8 = 97;

/// Authentic evidence, and what a policy made of it.
pub struct Verdict<'a> {
    pub is_amd_rooted: bool,
    /// `None` if no policy has accepted it.
    pub accepted: Option<(&'a SecretName, &'a Verified)>,
    /// What it was asked to attest.
    pub challenge: Option<[u8; 64]>,
    /// The key that this binds.
    pub key: Option<&'a RuntimeData>,
}

impl Verdict<'_> {
    /// Evidence under another root than AMD's is always `contraindicated`, and hardware's never is.
    pub fn status(&self) -> &'static str {
        match self.accepted {
            _ if !self.is_amd_rooted => "contraindicated",
            None => "none",
            Some((_, verified)) if is_waived(verified) => "warning",
            Some(_) => "affirming",
        }
    }

    pub fn claims(&self, now: SystemTime, lifetime: Duration) -> Value {
        let hardware = if self.is_amd_rooted { APPROVED } else { UNRECOGNIZED_HARDWARE };
        let mut vector = json!({ "hardware": hardware });
        let mut annotated = json!({});
        let mut appraisal = json!({ "ear.status": self.status() });
        if !self.is_amd_rooted {
            // Trustee's default policy looks at no status, and refuses only evidence with this claim.
            annotated["sample"] = json!({ "emulated": true });
        }
        if let Some((name, verified)) = self.accepted {
            let trust = if is_waived(verified) { UNSAFE } else { APPROVED };
            vector["executables"] = trust.into();
            vector["configuration"] = trust.into();
            appraisal["ear.appraisal-policy-id"] = name.resource().into();
            annotated[ISSUER] = describe(verified);
            // Trustee encrypts its secrets to this, so it is there only for a guest that may be given one.
            if let Some(key) = self.key {
                annotated["runtime_data_claims"] = json!(key);
            }
        }
        appraisal["ear.trustworthiness-vector"] = vector;
        appraisal["ear.veraison.annotated-evidence"] = annotated;
        let issued = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let mut claims = json!({
            "eat_profile": PROFILE,
            "iss": ISSUER,
            "iat": issued.as_secs(),
            "exp": (issued + lifetime).as_secs(),
            "ear.verifier-id": { "developer": ISSUER, "build": env!("CARGO_PKG_VERSION") },
            "submods": { "cpu0": appraisal },
        });
        if let Some(challenge) = self.challenge {
            claims["eat_nonce"] = BASE64.encode(challenge).into();
        }
        claims
    }
}

/// Whoever asks chooses the status that a receipt may have, so another than 0 counts as a waiver.
fn is_waived(verified: &Verified) -> bool {
    if matches!(verified.container(), Some((_, Statement::Receipt(receipt))) if receipt.status != 0) {
        return true;
    }
    let is_exposed = |link: &Link| {
        [GuestPolicy::DEBUG, GuestPolicy::MIGRATION_AGENT]
            .iter()
            .any(|&bit| link.report().policy.contains(bit))
    };
    verified.note_codes().iter().any(|code| WAIVERS.contains(code)) || verified.links().iter().any(is_exposed)
}

fn describe(verified: &Verified) -> Value {
    let mut claims = json!({
        "levels": Vec::from_iter(verified.links().iter().map(level)),
        "statement": verified.container().map(|(_, statement)| statement),
        "notes": verified.note_codes(),
    });
    if let Some(boot) = verified.boot_json() {
        claims["boot"] = boot;
    }
    claims
}

/// Who a link is.
pub fn level(link: &Link) -> Value {
    let report = link.report();
    json!({
        "kind": LinkKind::of(link).name(),
        "vmpl": report.vmpl,
        "measurement": hex::encode(report.measurement),
        "host_data": hex::encode(report.host_data),
        "report_id": hex::encode(report.report_id),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use nsvsm_attest::{Evidence, Policy, Verifier};
    use test_ca::Chip;

    #[test]
    fn no_status_is_both_hardwares_and_the_emulators() {
        let chip = Chip::from_seed(b"token", 2048);
        let verifier = Verifier::new(SystemTime::now()).trust_root(chip.ark_der()).unwrap();
        let verified = |flags, policy: Policy| {
            let mut report = chip.report([1; 48], [2; 64]);
            report.policy |= flags;
            let evidence = Evidence::report(&chip.sign(&report), chip.certificates());
            Some(verifier.verify(&evidence, &policy.expect_measurement([1; 48])).unwrap())
        };
        let strict = Policy::default().expect_report_data([2; 64]);
        let name = "policy".parse().unwrap();
        for (verified, of_hardware) in [
            (verified(GuestPolicy::empty(), strict.clone()), "affirming"),
            (verified(GuestPolicy::DEBUG, strict.allow_debug()), "warning"),
            (verified(GuestPolicy::empty(), Policy::default().any_challenge()), "warning"),
            (None, "none"),
        ] {
            let accepted = verified.as_ref().map(|verified| (&name, verified));
            let status =
                |is_amd_rooted| Verdict { is_amd_rooted, accepted, challenge: None, key: None }.status();
            assert_eq!([true, false].map(status), [of_hardware, "contraindicated"]);
        }
    }
}
