//! Chains through `keyed` guests.

use crate::fixture::*;
use nsvsm_attest::Check::{self, *};
use nsvsm_attest::{AttestationReport, Evidence, Expected, LinkKind, Policy};
use serde_json::Value;
use snp_abi::keyed::bind_parent;
use snp_abi::report::GuestPolicy;
use std::sync::LazyLock;
use test_ca::{Boot, Chip};

const INNER_SVSM: [u8; 48] = [0x84; 48];

static INNER: LazyLock<Boot> = LazyLock::new(|| Boot::from_seed(b"inner"));

fn anchor() -> Evidence {
    let report = CHIP.sign(&BOOT.anchor_report(&CHIP, SVSM, &NONCE));
    Evidence::anchor(&report, &NONCE, BOOT.manifest(), CHIP.certificates())
}

fn binding() -> [u8; 64] {
    bind_parent(BOOT.public_key(), &NONCE)
}

/// The unsigned report of a guest that binds its parent's key.
fn child() -> AttestationReport {
    AttestationReport { report_id: [1; 32], ..CHIP.report(GUEST, binding()) }
}

/// `signed` under the anchor, with an endorsement of `endorsed`.
fn two_links(
    signed: &AttestationReport,
    endorsed: &AttestationReport,
    certificates: Vec<Vec<u8>>,
) -> Evidence {
    let own = Evidence::report(signed, certificates);
    anchor().with_keyed_guest(&own.links()[0], &BOOT.endorse(endorsed), &NONCE)
}

fn keyed_with(change: impl FnOnce(&mut AttestationReport)) -> Evidence {
    let mut report = child();
    change(&mut report);
    two_links(&CHIP.sign(&report), &report, CHIP.certificates())
}

/// The inner SVSM is asked for its anchor over `nonce`, and `sign` finishes its report.
fn three_links(nonce: [u8; 64], sign: impl FnOnce(AttestationReport) -> AttestationReport) -> Evidence {
    let report = sign(INNER.anchor_report(&CHIP, INNER_SVSM, &nonce));
    let own = Evidence::anchor(&report, &nonce, INNER.manifest(), Vec::new());
    anchor()
        .with_keyed_guest(&own.links()[0], &BOOT.endorse(&report), &NONCE)
        .with_vmpl_guest(&INNER.sign(&INNER.guest_report(&CHIP, GUEST, NONCE)))
}

fn keyed_policy(levels: &[[u8; 48]]) -> Policy {
    let kinds = std::iter::once(LinkKind::Anchor).chain(std::iter::repeat(LinkKind::KeyedGuest));
    let levels: Vec<_> = kinds.zip(levels).map(|(kind, &digest)| Expected::new(kind, digest)).collect();
    Policy::parse(Policy::write(&levels, Some(&NONCE)).as_bytes()).unwrap()
}

fn verdict(evidence: &Evidence) -> Vec<Check> {
    let policy = match evidence.links().len() {
        2 => keyed_policy(&[SVSM, GUEST]),
        _ => Policy::parse(Policy::template(&[SVSM, INNER_SVSM, GUEST], Some(&NONCE)).as_bytes()).unwrap(),
    };
    failed(verifier().verify(&Evidence::parse(evidence.to_json().as_bytes()).unwrap(), &policy))
}

fn edited(evidence: &Evidence, edit: impl FnOnce(&mut Vec<Value>)) -> String {
    let mut file: Value = serde_json::from_str(&evidence.to_json()).unwrap();
    edit(file["links"].as_array_mut().unwrap());
    file.to_string()
}

#[test]
fn chains_of_two_and_three_links_verify() {
    assert_eq!(verdict(&keyed_with(|_| {})), []);
    assert_eq!(verdict(&three_links(binding(), |report| CHIP.sign(&report))), []);

    let text = verifier().verify(&keyed_with(|_| {}), &keyed_policy(&[SVSM, GUEST])).unwrap().to_string();
    assert!(
        text.contains("keyed guest: VMPL0") && text.contains("mutual endorsement with the SVSM above"),
        "{text}"
    );
    assert!(text.contains(&hex::encode(NONCE)) && !text.contains("shares L1's memory key"), "{text}");
}

#[test]
fn a_keyed_guest_cannot_stand_in_for_a_vmpl_guest_or_escape_the_first_levels_platform_rules() {
    assert_eq!(failed(verifier().verify(&keyed_with(|_| {}), &chain_policy())), [LinkKind, Vmpl, Keyed]);
    let rules = format!(
        "[[level]]\nmeasurements = '{}'\nrequire_ciphertext_hiding = true\n[[level]]\nallow_keyed = true",
        hex::encode(SVSM)
    );
    let hiding = keyed_with(|report| report.policy |= GuestPolicy::CIPHERTEXT_HIDING);
    // The anchor fails this rule too.
    assert_eq!(failed(verifier().verify(&hiding, &policy(&rules))), [CiphertextHiding]);
    assert_eq!(failed(verifier().verify(&keyed_with(|_| {}), &policy(&rules))), [CiphertextHiding; 2]);

    let open = keyed_with(|report| report.policy |= GuestPolicy::DEBUG);
    let verified = verifier().verify(&open, &keyed_policy(&[SVSM, GUEST]).allow_debug()).unwrap();
    assert!(verified.to_string().contains("the host and L1, which may debug it"));
}

#[test]
fn an_endorsement_moved_to_another_guest_of_the_same_image_is_refused() {
    let twin = AttestationReport { report_id: [2; 32], ..child() };
    assert_eq!(verdict(&two_links(&CHIP.sign(&twin), &child(), Vec::new())), [EndorsementMismatch]);
}

#[test]
fn an_endorsement_by_another_svsm_or_a_changed_one_is_refused() {
    let own = Evidence::report(&CHIP.sign(&child()), Vec::new());
    let mut changed = BOOT.endorse(&AttestationReport { report_id: [2; 32], ..child() });
    changed.statement.report_id = child().report_id;
    for endorsement in [INNER.endorse(&child()), changed] {
        let evidence = anchor().with_keyed_guest(&own.links()[0], &endorsement, &NONCE);
        assert_eq!(verdict(&evidence), [EndorsementSignature]);
    }
}

#[test]
fn a_child_on_another_chip_is_refused() {
    let mut other = Leaf::new();
    other.report = AttestationReport { chip_id: [7; 64], ..child() };
    other.contents = test_ca::Endorsement::vcek(test_ca::Product::Milan, CHIP.tcb(), &[7; 64]);
    let elsewhere = |leaf: &Leaf| {
        let certificates = leaf.under(&[&ASK]).links()[0].certificates().to_vec();
        verdict(&two_links(&leaf.signed_report(), &leaf.report, certificates))
    };
    assert_eq!(elsewhere(&other), [OtherChip]);
    // The same id under another trusted root is another chip too.
    assert_eq!(elsewhere(&Leaf { report: child(), ..Leaf::new() }), [OtherChip]);
    assert_eq!(verdict(&keyed_with(|report| report.chip_id = [0; 64])), [OtherChip]);
}

#[test]
fn a_child_that_did_not_bind_its_parents_key_is_refused() {
    assert_eq!(verdict(&keyed_with(|report| report.report_data = NONCE)), [ParentBinding]);
    let stepparent = bind_parent(INNER.public_key(), &NONCE);
    assert_eq!(verdict(&keyed_with(|report| report.report_data = stepparent)), [ParentBinding]);
    assert_eq!(verdict(&three_links(NONCE, |report| CHIP.sign(&report))), [ParentBinding]);
}

#[test]
fn a_keyed_leaf_must_answer_the_challenge_itself() {
    // The anchor is fresh, and the guest's report is an old one, which binds the same SVSM.
    let old = AttestationReport { report_data: bind_parent(BOOT.public_key(), &[9; 64]), ..child() };
    let own = Evidence::report(&CHIP.sign(&old), CHIP.certificates());
    let replayed = anchor().with_keyed_guest(&own.links()[0], &BOOT.endorse(&old), &[9; 64]);
    assert_eq!(verdict(&replayed), [ReportData]);

    let levels = [Expected::new(LinkKind::Anchor, SVSM), Expected::new(LinkKind::KeyedGuest, GUEST)];
    let any = Policy::parse(Policy::write(&levels, None).as_bytes()).unwrap();
    let asked = |data| failed(verifier().verify(&replayed, &any.clone().expect_report_data(data)));
    assert_eq!((asked([9; 64]), asked(NONCE)), (vec![], vec![ReportData]));
}

#[test]
fn a_vmpl_guest_that_poses_as_an_svsm_is_refused() {
    // It can get a report over any data, but only under the SVSM's key and never at VMPL0.
    let posing = three_links(binding(), |report| BOOT.sign(&AttestationReport { vmpl: 2, ..report }));
    assert_eq!(verdict(&posing), [ReportSignature, AnchorVmpl]);
    let [own, below] = [1, 2].map(|index| posing.links()[index].report());
    assert_eq!(verdict(&anchor().with_vmpl_guest(own).with_vmpl_guest(below)), [ExtraLink]);
}

#[test]
fn an_inner_svsm_is_held_to_the_rules_of_an_anchor() {
    let inner = |change: fn(&mut AttestationReport), chip: &Chip| {
        three_links(binding(), |mut report| {
            change(&mut report);
            chip.sign(&report)
        })
    };
    assert_eq!(verdict(&inner(|report| report.vmpl = 1, &CHIP)), [AnchorVmpl]);
    assert_eq!(verdict(&inner(|report| report.report_data[0] ^= 1, &CHIP)), [AnchorBinding]);
    assert_eq!(verdict(&inner(|report| report.policy |= GuestPolicy::DEBUG, &CHIP)), [Debug]);
    let unpinned = format!(
        "[[level]]\nmeasurements = ['{}']\n[[level]]\nallow_keyed = true\n[[level]]",
        hex::encode(SVSM)
    );
    assert_eq!(failed(verifier().verify(&inner(|_| {}, &CHIP), &policy(&unpinned))), [UnpinnedSvsm]);
}

#[test]
fn only_an_svsm_may_come_before_a_keyed_link() {
    let reordered = |edit: fn(&mut Vec<Value>)| {
        let evidence = Evidence::parse(edited(&keyed_with(|_| {}), edit).as_bytes()).unwrap();
        failed(verifier().verify(&evidence, &chain_policy()))
    };
    assert_eq!(reordered(|links| links.reverse()), [LinkOrder]);
    assert_eq!(reordered(|links| drop(links.remove(0))), [MissingAnchor]);
    assert_eq!(reordered(|links| links.push(links[1].clone())), [ExtraLink]);
}

#[test]
fn a_keyed_link_needs_its_fields() {
    let evidence = three_links(binding(), |report| CHIP.sign(&report));
    for field in ["endorsement", "data", "nonce", "manifest"] {
        let file = edited(&evidence, |links| drop(links[1].as_object_mut().unwrap().remove(field)));
        assert_error(Evidence::parse(file.as_bytes()), "link 1: a keyed-guest link needs");
    }
    let file = edited(&evidence, |links| links[1]["endorsement"] = "AAAA".into());
    assert_error(Evidence::parse(file.as_bytes()), "its endorsement has 3 bytes, not 224");
    let file = edited(&evidence, |links| links[0]["data"] = "AAAA".into());
    assert_error(Evidence::parse(file.as_bytes()), "link 0: only a keyed-guest link has");
}
