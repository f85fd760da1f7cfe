//! The rules on mitigations, the alias check and a VLEK's provider.

use crate::fixture::*;
use nsvsm_attest::Check::{self, *};
use nsvsm_attest::{AttestationReport, Evidence, Expected, Policy};
use snp_abi::report::{KeyInfo, PlatformInfo};
use test_ca::Endorsement;

fn verdict(rules: &str, evidence: &Evidence) -> Vec<Check> {
    failed(verifier().verify(evidence, &policy(&format!("[[level]]\n{rules}"))))
}

pub fn mitigated(version: u32, launch: u64, current: u64) -> Evidence {
    report_with(|report| {
        report.version = version;
        report.launch_mit_vector = launch;
        report.current_mit_vector = current;
        report.platform_info = PlatformInfo::ALIAS_CHECK_COMPLETE;
    })
}

pub fn from_provider(name: &str) -> Evidence {
    let mut leaf = Leaf::new();
    leaf.report.key_info = KeyInfo(1 << 2);
    leaf.contents = Endorsement::vlek(test_ca::Product::Milan, CHIP.tcb(), name);
    leaf.under(&[&ASVK, &ARK])
}

#[test]
fn a_vector_needs_every_demanded_bit_and_not_a_greater_number() {
    for (vector, failures) in [(0b101, 0), (0b1111, 0), (0b100, 1), (0b1010, 1), (0, 1)] {
        let expected = vec![Mitigations; failures];
        assert_eq!(verdict("min_launch_mit_vector = 0x5", &mitigated(5, vector, 0)), expected);
        assert_eq!(verdict("min_current_mit_vector = 0b101", &mitigated(5, 0, vector)), expected);
    }
    let highest = "min_launch_mit_vector = 0x8000_0000_0000_0000";
    assert_eq!(verdict(highest, &mitigated(5, 1 << 63, 0)), []);
    assert_eq!(verdict(highest, &mitigated(5, u64::MAX >> 1, 0)), [Mitigations]);
}

#[test]
fn a_report_too_old_for_a_field_fails_its_rule() {
    for rule in ["min_launch_mit_vector = 0", "min_current_mit_vector = 1"] {
        assert_eq!(verdict(rule, &mitigated(4, u64::MAX, u64::MAX)), [Mitigations]);
    }
    let rule = "require_alias_check = true";
    assert_eq!(verdict(rule, &mitigated(3, 0, 0)), []);
    assert_eq!(verdict(rule, &mitigated(2, 0, 0)), [AliasCheck]);
    assert_eq!(verdict(rule, &report_with(|report| report.platform_info.0 = !0x20)), [AliasCheck]);
}

#[test]
fn a_vmpl_guests_own_copy_of_the_platform_does_not_count() {
    let rules = Policy::template(&[SVSM, GUEST], Some(&NONCE))
        + "min_launch_mit_vector = 1\nrequire_alias_check = true";
    let policy = Policy::parse(rules.as_bytes()).unwrap();
    let patch = |report: &mut AttestationReport| {
        report.version = 5;
        report.launch_mit_vector = 1;
        report.platform_info = PlatformInfo::ALIAS_CHECK_COMPLETE;
    };
    assert_eq!(failed(verifier().verify(&chain_with(|anchor, _| patch(anchor)), &policy)), []);
    assert_eq!(
        failed(verifier().verify(&chain_with(|_, guest| patch(guest)), &policy)),
        [Mitigations, AliasCheck]
    );
}

#[test]
fn a_provider_is_named_whole_and_demands_a_vlek() {
    let rule = "providers = ['other', 'CN=eu.cloud.example']";
    assert_eq!(verdict(rule, &from_provider("CN=eu.cloud.example")), []);
    assert_eq!(verdict(rule, &from_provider("CN=eu.cloud.example.org")), [Provider]);
    assert_eq!(verdict(rule, &report_with(|_| {})), [Provider]);
    assert_error(
        Policy::parse(b"version = 1\n[[level]]\nproviders = ' '"),
        "line 3: expected a provider's name",
    );
}

#[test]
fn a_policy_from_a_known_report_keeps_its_mitigations() {
    let text = Policy::write(&Expected::like(&mitigated(5, 0b01, 0b11)), Some(&NONCE));
    let verdict = |evidence| failed(verifier().verify(&evidence, &Policy::parse(text.as_bytes()).unwrap()));
    assert_eq!(verdict(mitigated(5, 0b11, 0b111)), []);
    assert_eq!(verdict(mitigated(5, 0b01, 0b01)), [Mitigations]);
    assert_eq!(verdict(report_with(|_| {})), [Mitigations, Mitigations, AliasCheck]);
}

#[test]
fn a_missing_alias_check_is_told_apart_from_a_report_that_cannot_say() {
    let rules = policy("[[level]]\nrequire_alias_check = true");
    for (version, found) in [(2, "which cannot say"), (3, "platform info 0x"), (4, "platform info 0x")] {
        assert_error(verifier().verify(&report_with(|report| report.version = version), &rules), found);
    }
}
