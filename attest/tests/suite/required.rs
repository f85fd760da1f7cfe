//! The identity and the challenge that every verdict needs, and what a written policy pins.

use crate::fixture::*;
use nsvsm_attest::Check::{self, *};
use nsvsm_attest::{AttestationReport, Evidence, Expected, LinkKind as Kind, Policy, parse_report_data};
use serde_json::Value;
use sha2::{Digest, Sha256};
use snp_abi::report::KeyInfo;
use zerocopy::IntoBytes;

fn verdict(evidence: &Evidence, policy: &Policy) -> Vec<Check> {
    failed(verifier().verify(evidence, policy))
}

fn written(levels: &[Expected]) -> Policy {
    Policy::parse(Policy::write(levels, Some(&NONCE)).as_bytes()).unwrap()
}

fn sign_image(report: &mut AttestationReport) {
    report.id_key_digest = [0x1d; 48];
    report.author_key_digest = [0xa0; 48];
    report.key_info = KeyInfo::AUTHOR_KEY;
    report.image_id = [0x07; 16];
    report.guest_svn = 4;
}

#[test]
fn each_waiver_waives_one_thing_and_leaves_a_note() {
    let report = report_with(|_| {});
    assert_eq!(verdict(&report, &Policy::default().any_tcb()), [NoIdentity, NoChallenge]);
    for policy in [Policy::default().any_measurement(), strict("[[level]]\nany_measurement = true")] {
        assert_eq!(verdict(&report, &policy), [NoChallenge]);
        assert_eq!(verdict(&report, &policy.clone().any_challenge().expect_measurement(SVSM)), [Measurement]);
        let verified = verifier().verify(&report, &policy.expect_report_data(NONCE)).unwrap();
        assert_eq!(verified.note_codes(), ["any-measurement", "no-tcb-floor", "no-revocation-list"]);
    }
    for policy in [Policy::default().any_challenge(), strict("[[level]]\nany_challenge = true")] {
        assert_eq!(verdict(&report, &policy), [NoIdentity]);
        let verified = verifier().verify(&report, &policy.expect_measurement(GUEST)).unwrap();
        assert_eq!(verified.note_codes()[0], "any-challenge");
    }
}

#[test]
fn a_refusal_says_whether_the_evidence_is_authentic_and_what_to_add() {
    let refusal = verifier().verify(&report_with(|_| {}), &Policy::default()).unwrap_err();
    let json: Value = serde_json::from_str(&refusal.to_json()).unwrap();
    assert_eq!(json["authentic"], true);
    assert!(json["failures"][1]["remedy"].as_str().unwrap().contains("--report-data"));
    assert!(refusal.to_string().contains("is authentic"));

    let forged = amd_only().verify(&report_with(|_| {}), &Policy::default()).unwrap_err();
    assert!(!forged.is_authentic() && !forged.to_string().contains("authentic"));
}

#[test]
fn a_signer_is_an_identity_only_with_a_least_security_version() {
    let rules = |rules: &str| strict(&format!("[[level]]\n{rules}")).expect_report_data(NONCE);
    let signed = report_with(sign_image);
    for key in [format!("id_keys = '{}'", "1d".repeat(48)), format!("author_keys = '{}'", "a0".repeat(48))] {
        assert_eq!(verdict(&signed, &rules(&key)), [NoIdentity]);
        assert_eq!(verdict(&signed, &rules(&format!("{key}\nmin_guest_svn = 4"))), []);
        assert_eq!(verdict(&signed, &rules(&format!("{key}\nmin_guest_svn = 5"))), [GuestSvn]);
    }
    assert_eq!(verdict(&signed, &rules("min_guest_svn = 4")), [NoIdentity]);
    let nobody = format!("id_keys = '{}'\nmin_guest_svn = 0", "00".repeat(48));
    assert_eq!(verdict(&report_with(|_| {}), &rules(&nobody)), [NoIdentity]);
}

#[test]
fn an_svsms_signer_must_come_with_its_image_id() {
    let rules = |more: &str| {
        let signer = format!("id_keys = '{}'\nmin_guest_svn = 1\nany_measurement = true", "1d".repeat(48));
        strict(&format!("[[level]]\n{signer}\n{more}")).expect_measurement(GUEST).expect_report_data(NONCE)
    };
    let signed = chain_with(|anchor, _| sign_image(anchor));
    assert_eq!(verdict(&signed, &rules("")), [UnpinnedSvsm]);
    assert_eq!(verdict(&signed, &rules(&format!("image_ids = '{}'", "07".repeat(16)))), []);
    let nameless = chain_with(|anchor, _| {
        sign_image(anchor);
        anchor.image_id = [0; 16];
    });
    assert_eq!(verdict(&nameless, &rules(&format!("image_ids = '{}'", "00".repeat(16)))), [UnpinnedSvsm]);
}

#[test]
fn genuine_images_that_a_stranger_signed_are_refused() {
    let signed = chain_with(|anchor, guest| [anchor, guest].into_iter().for_each(sign_image));
    assert_eq!(verdict(&signed, &chain_policy()), [IdKey, UnpinnedSigner, IdKey, UnpinnedSigner]);
    let rules = |first: &str, second: &str| {
        let level = |digest, rule| format!("[[level]]\nmeasurements = '{}'\n{rule}\n", hex::encode(digest));
        strict(&(level(SVSM, first) + &level(GUEST, second))).expect_report_data(NONCE)
    };
    let owner = format!("id_keys = '{}'", "1d".repeat(48));
    let author = format!("author_keys = '{}'", "a0".repeat(48));
    assert_eq!(verdict(&signed, &rules("", "")), [UnpinnedSigner; 2]);
    assert_eq!(verdict(&signed, &rules(&author, "")), [UnpinnedSigner]);
    assert_eq!(verdict(&signed, &rules(&author, &author)), []);
    // Derived keys follow the author key, and anyone can add one to the owner's signature.
    assert_eq!(verdict(&signed, &rules(&owner, &owner)), [UnpinnedSigner; 2]);
    let by_owner = chain_with(|anchor, guest| {
        for report in [anchor, guest] {
            sign_image(report);
            report.key_info = KeyInfo(0);
            report.author_key_digest = [0; 48];
        }
    });
    assert_eq!(verdict(&by_owner, &rules(&owner, &owner)), []);
    assert_eq!(verdict(&by_owner, &written(&Expected::like(&by_owner))), []);
    assert_eq!(verdict(&signed, &written(&Expected::like(&by_owner))), [AuthorKey; 2]);
    let no_author = format!("author_keys = '{}'", "00".repeat(48));
    assert_eq!(verdict(&by_owner, &rules(&no_author, &no_author)), [UnpinnedSigner; 2]);
    // With one unsigned image, derived keys follow the digests.
    assert_eq!(verdict(&chain_with(|_, guest| sign_image(guest)), &rules("", "")), []);
}

#[test]
fn the_leaf_of_a_chain_needs_its_own_identity_and_challenge() {
    let svsm = format!("[[level]]\nmeasurements = '{}'\nnonce = '{}'", hex::encode(SVSM), hex::encode(NONCE));
    assert_eq!(verdict(&chain(), &strict(&format!("max_depth = 2\n{svsm}"))), [NoIdentity, NoChallenge]);
}

#[test]
fn a_written_policy_takes_an_anchor_from_the_guests_launch() {
    let earlier = CHIP.sign(&BOOT.anchor_report(&CHIP, SVSM, &[1; 64]));
    let evidence = Evidence::anchor(&earlier, &[1; 64], BOOT.manifest(), CHIP.certificates())
        .with_vmpl_guest(chain().links()[1].report());
    assert_eq!(verdict(&evidence, &chain_policy()), []);
}

#[test]
fn l1s_own_report_does_not_pass_for_the_svsms() {
    let of_l1 = report_with(|report| {
        report.measurement = SVSM;
        report.vmpl = 1;
    });
    assert_eq!(verdict(&of_l1, &written(&[Expected::new(Kind::Anchor, SVSM)])), [LinkKind, Vmpl]);
    let by_digest = Policy::default().expect_measurement(SVSM).expect_report_data(NONCE);
    assert!(verifier().verify(&of_l1, &by_digest).unwrap().note_codes().contains(&"not-vmpl0"));
    assert_eq!(
        verdict(&of_l1, &Policy::parse(Policy::template(&[SVSM], Some(&NONCE)).as_bytes()).unwrap()),
        [Vmpl]
    );
}

#[test]
fn a_policy_like_a_good_chain_refuses_what_differs_from_it() {
    let policy = written(&Expected::like(&chain_with(|_, guest| sign_image(guest))));
    let changed = |change: fn(&mut AttestationReport, &mut AttestationReport)| {
        let evidence = chain_with(|anchor, guest| {
            sign_image(guest);
            change(anchor, guest);
        });
        verdict(&evidence, &policy)
    };
    assert_eq!(changed(|_, guest| guest.vmpl = 3), []);
    assert_eq!(changed(|_, guest| guest.guest_svn = 3), [GuestSvn]);
    assert_eq!(changed(|_, guest| guest.id_key_digest[0] = 0), [IdKey]);
    assert_eq!(changed(|_, guest| guest.host_data[0] = 1), [HostData]);
    assert_eq!(changed(|anchor, _| anchor.launch_tcb.bytes[6] -= 1), [TcbFloor]);
}

#[test]
fn the_launcher_may_tighten_the_guest_policy_and_not_loosen_it() {
    let launched = |policy| report_with(|report| report.policy.0 = policy);
    let policy = written(&Expected::like(&launched(0x112_0137)));
    for stricter in [0x112_0137, 0x312_0137, 0x112_0200] {
        assert_eq!(verdict(&launched(stricter), &policy), [], "{stricter:#x}");
    }
    for looser in [0x012_0137, 0x102_0137, 0x113_0137, 0x132_0137, 0x112_0136, 0x112_00ff] {
        assert_eq!(verdict(&launched(looser), &policy), [GuestPolicy], "{looser:#x}");
    }
}

#[test]
fn deleting_the_measurement_is_advised_only_for_an_image_with_its_own_id() {
    let advised = |ids: [u8; 2]| {
        let evidence = chain_with(|anchor, guest| {
            for (report, id) in [anchor, guest].into_iter().zip(ids) {
                sign_image(report);
                report.image_id = [id; 16];
            }
        });
        Policy::write(&Expected::like(&evidence), None).matches("delete `measurements`").count()
    };
    assert_eq!([[1, 2], [1, 0], [1, 1]].map(advised), [2, 1, 0]);
}

#[test]
fn on_azure_the_challenge_is_the_claims_user_data() {
    let claims = format!(r#"{{"keys":[],"user-data":"C0FFEE{}"}}"#, "00".repeat(61));
    let hash = parse_report_data(&hex::encode(Sha256::digest(&claims))).unwrap();
    let report = CHIP.sign(&CHIP.report(GUEST, hash));
    let sizes: [u32; 5] = [0, 1, 2, 1, claims.len() as u32];
    let wrapper = [b"HCLA", &[0; 28][..], report.as_bytes(), sizes.as_bytes(), claims.as_bytes()].concat();
    let saved = Evidence::parse(&wrapper).unwrap().to_json();
    let verifier = verifier().certificates(&CHIP.certificate_table()).unwrap();
    for file in [&wrapper, saved.as_bytes()] {
        let answers = |data| {
            let policy = Policy::default().expect_measurement(GUEST).expect_report_data(data);
            failed(verifier.verify(&Evidence::parse(file).unwrap(), &policy))
        };
        assert_eq!(answers(parse_report_data("c0ffee").unwrap()), []);
        assert_eq!(answers(parse_report_data("c0ffef").unwrap()), [ReportData]);
        assert_eq!(answers(hash), []);
    }
    // Anyone can put claims beside a report over their hash, so a written policy says whether to expect any.
    let with_claims = Evidence::parse(&wrapper).unwrap();
    let like = |model: &Evidence| {
        let text = Policy::write(&Expected::like(model), parse_report_data("c0ffee").ok().as_ref());
        verifier.verify(&with_claims, &Policy::parse(text.as_bytes()).unwrap())
    };
    assert!(like(&with_claims).unwrap().note_codes().contains(&"paravisor"));
    let for_secret = strict("[[level]]\ntrust_guest_key = true").expect_measurement(GUEST).expect_key(hash);
    assert_eq!(failed(verifier.verify(&with_claims, &for_secret)), [SecretToL1]);
    assert_eq!(failed(like(&Evidence::report(&report, Vec::new()))), [LinkKind]);
}

#[test]
fn a_note_on_host_data_or_on_the_floor_stands_only_where_it_applies() {
    let has_note = |evidence: Evidence, policy: Policy, code: &str| {
        verifier().verify(&evidence, &policy).unwrap().note_codes().contains(&code)
    };
    let lax = || {
        let svsm = format!("[[level]]\nmeasurements = '{}'\n[[level]]", hex::encode(SVSM));
        policy(&svsm)
    };
    let code = "unchecked-host-data";
    assert!(has_note(chain_with(|_, guest| guest.host_data = [1; 32]), lax(), code));
    assert!(!has_note(chain(), lax(), code));
    assert!(!has_note(report_with(|report| report.host_data = [1; 32]), waived(), code));
    assert!(!has_note(report_with(|_| {}), policy("[[level]]\nmin_tcb.snp = 1"), "no-tcb-floor"));
}

#[test]
fn a_wrong_depth_is_told_with_those_that_would_do() {
    for (rules, message) in
        [("min_depth = 2\nmax_depth = 2", " 2, as"), ("min_depth = 2\nmax_depth = 3", " 2 to 3, as")]
    {
        let refusal = verifier().verify(&report_with(|_| {}), &policy(rules)).unwrap_err().to_string();
        assert!(refusal.contains(message) && !refusal.contains("2 to 2"), "{refusal}");
    }
}
