//! The fuzz targets of the verifier.
//!
//! A body returns whether its input was read and verified. It panics if a parser does, if a message could harm a terminal, or if a
//! forgery is accepted.

pub mod corim;
pub mod peers;
mod seeds;

use nsvsm_attest::{Evidence, InputError, Policy, Tpm, Unverified, Verified, Verifier};
use seeds::{COMMAND_LINE, INITRD, KERNEL, STATEMENTS, WORLD};
use std::fmt::Display;

#[test]
fn fuzz_report() {
    fuzzing::verified_files(&seeds::reports(), report);
}

#[test]
fn fuzz_certificates() {
    fuzzing::verified_files(&seeds::certificates(), certificates);
}

#[test]
fn fuzz_evidence() {
    fuzzing::verified_files(&seeds::evidence(), evidence);
}

#[test]
fn fuzz_policy() {
    fuzzing::verified_files(&seeds::policies(), policy);
}

#[test]
fn fuzz_log() {
    fuzzing::verified_files(&seeds::logs(), log);
}

fn any_guest() -> Policy {
    Policy::default().any_measurement().any_challenge()
}

/// A single report in any form and wrapping, with its certificates given apart.
fn report(input: &[u8]) -> bool {
    parse_and_verify(input, &WORLD.verifier_with_certificates, &[any_guest()])
}

/// An evidence file, which carries its own certificates.
fn evidence(input: &[u8]) -> bool {
    parse_and_verify(input, &WORLD.verifier, &WORLD.policies)
}

/// An event log beside a genuine quote.
fn log(input: &[u8]) -> bool {
    let tpm = Tpm { log: input.into(), ..WORLD.tpm.clone() };
    verify(&WORLD.verifier, &WORLD.chain.clone().with_tpm(tpm), &WORLD.policies[0])
}

/// A certificate table, or any other file of certificates, roots or revocation lists.
fn certificates(input: &[u8]) -> bool {
    let verdict = |verifier| readable(verifier).is_some_and(|v| verify(&v, &WORLD.report, &any_guest()));
    readable(WORLD.verifier.clone().trust_root(input));
    verdict(WORLD.verifier.clone().certificates(input))
        | verdict(WORLD.verifier_with_certificates.clone().revocation_list(input))
}

fn policy(input: &[u8]) -> bool {
    if let Some(corim) = readable(Policy::to_corim(input)) {
        assert_eq!(
            format!("{:?}", Policy::parse(&corim)),
            format!("{:?}", Policy::parse(input)),
            "a changed policy"
        );
    }
    readable(Policy::parse(input))
        .is_some_and(|policy| judge(WORLD.authentic.clone().appraise(&policy.any_challenge())))
}

fn parse_and_verify(input: &[u8], verifier: &Verifier, policies: &[Policy]) -> bool {
    let Some(evidence) = readable(Evidence::parse(input)) else { return false };
    assert_printable(Unverified::of(&evidence));
    assert!(Unverified::of(&evidence).to_json().starts_with('{'));
    let written = evidence.to_json();
    if written.len() <= nsvsm_attest::MAX_INPUT_SIZE {
        assert_eq!(Evidence::parse(written.as_bytes()).as_ref(), Ok(&evidence));
    }
    policies.iter().any(|policy| verify(verifier, &evidence, policy))
}

fn verify(verifier: &Verifier, evidence: &Evidence, policy: &Policy) -> bool {
    judge(verifier.verify(evidence, policy))
}

fn judge(verdict: Result<Verified, nsvsm_attest::Refusal>) -> bool {
    match &verdict {
        Ok(verified) => {
            assert_printable(verified);
            assert!(verified.links().iter().all(|link| WORLD.genuine.contains(link.report())), "a forgery");
            if let Some((app, statement)) = verified.container() {
                assert!(*app == WORLD.app && STATEMENTS.contains(statement), "a forged container");
            }
            if let Some(boot) = verified.boot() {
                assert_eq!(
                    (boot.kernel, boot.initrd, boot.pcrs),
                    (Some(KERNEL), Some(INITRD), WORLD.tpm.pcrs)
                );
                assert!(boot.is_direct && boot.boot_loaders.is_empty() && !boot.secure_boot, "a forged boot");
                assert!(boot.command_line.as_ref().is_none_or(|line| line == COMMAND_LINE), "a forged line");
            }
        }
        Err(refusal) => {
            assert_printable(refusal);
            assert!(!refusal.failures().is_empty());
        }
    }
    verdict.is_ok()
}

fn readable<T>(result: Result<T, InputError>) -> Option<T> {
    result.inspect_err(|error| assert_printable(error)).ok()
}

fn assert_printable(message: impl Display) {
    let text = message.to_string();
    assert!(!text.is_empty() && !text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
}
