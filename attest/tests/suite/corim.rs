//! Policies as CoRIM: the round trip, other programs' reference values, and what is refused.

use crate::fixture::*;
use crate::formats::wrappings;
use crate::fuzz::corim::*;
use crate::platform::from_provider;
use ::corim::cbor::value::Value;
use nsvsm_attest::Check::{self, *};
use nsvsm_attest::{AttestationReport, Evidence, Policy};
use snp_abi::report::{GuestPolicy, KeyInfo};

type Change = fn(&mut AttestationReport);

fn verdict(corim: &[u8], evidence: &Evidence) -> Vec<Check> {
    failed(verifier().verify(evidence, &Policy::parse(corim).unwrap().any_challenge()))
}

fn level(rules: &str) -> String {
    format!("version = 1\n[[level]]\nmeasurements = '{}'\n{rules}\n", hex::encode(GUEST))
}

/// Changes the entries of one of our CoRIMs, of which the extension is the last.
fn edited(corim: &[u8], edit: impl FnOnce(&mut Vec<(Value, Value)>)) -> Vec<u8> {
    let Some((501, Value::Map(mut entries))) = ::corim::cbor::decode::<Value>(corim).unwrap().into_tag()
    else {
        panic!("no tagged map")
    };
    assert_eq!(entries.last().unwrap().0, int(-1));
    edit(&mut entries);
    encode(&tag(501, Value::Map(entries)))
}

/// What a verifier sees that does not know our extension.
fn triples_alone(policy: &str) -> Vec<u8> {
    edited(&Policy::to_corim(policy.as_bytes()).unwrap(), |entries| drop(entries.pop()))
}

#[test]
fn a_round_trip_keeps_every_key() {
    let rules = "container = true\nallow_stdin = true\ntrust_guest_key = true\nmin_current_mit_vector = 3\n\
                 allow_keyed = true\nproducts = 'Milan'\nmin_tcb.snp = 9\nproviders = 'cloud'\nallow_smt = false\n";
    let text =
        (Policy::template(&[SVSM, GUEST], Some(&NONCE)) + rules).replacen("\n\n", "\nmax_depth = 3\n", 1);
    let expected = format!("{:?}", Policy::parse(text.as_bytes()).unwrap());
    assert!(expected.contains("trust_guest_key: true") && expected.contains("max_depth: Some(3)"));
    let written = Policy::to_corim(text.as_bytes()).unwrap();
    for file in wrappings(&written) {
        assert_eq!(format!("{:?}", Policy::parse(&file).unwrap()), expected);
    }
    let (_, comids) = ::corim::validate::decode_and_validate_at(&written, 0).unwrap();
    assert_eq!(comids[0].triples.reference_triples.as_ref().unwrap().len(), 4);
}

#[test]
fn the_triples_alone_hold_what_the_profile_can_say() {
    let listed = |key: &str, size| format!("{key} = ['{}', '{}']", "11".repeat(size), "ab".repeat(size));
    let cases: [(&str, Change, Change); 12] = [
        ("", |_| {}, |r| r.measurement[0] ^= 1),
        ("", |_| {}, |r| r.policy |= GuestPolicy::DEBUG),
        ("vmpl = [1, 3]", |r| r.vmpl = 3, |r| r.vmpl = 2),
        ("min_guest_svn = 255", |r| r.guest_svn = 256, |r| r.guest_svn = 254),
        ("guest_policy = 0x130000", |r| r.policy.0 = 0x120000, |_| {}),
        ("guest_policy = 0x20000", |r| r.policy.0 = 0x20000, |_| {}),
        ("require_alias_check = true", |r| r.platform_info.0 = 0x25, |r| r.platform_info.0 = 5),
        (
            "products = 'Milan'\nmin_tcb.snp = 24",
            |_| {},
            |r| r.launch_tcb.bytes = [9, 9, 0, 0, 0, 0, 23, 255],
        ),
        (&listed("family_ids", 16), |r| r.family_id = [0xab; 16], |r| r.image_id = [0xab; 16]),
        (&listed("image_ids", 16), |r| r.image_id = [0xab; 16], |r| r.family_id = [0xab; 16]),
        (&listed("host_data", 32), |r| r.host_data = [0x11; 32], |_| {}),
        (&listed("id_keys", 48), |r| r.id_key_digest = [0xab; 48], |_| {}),
    ];
    for (rule, good, bad) in cases {
        let corim = triples_alone(&level(rule));
        assert_eq!(verdict(&corim, &report_with(good)), [], "{rule}");
        assert!(verdict(&corim, &report_with(bad)).contains(&ReferenceValues), "{rule}");
    }
    let corim = triples_alone(&level("providers = 'cloud'"));
    assert_eq!(verdict(&corim, &from_provider("cloud")), []);
    assert_eq!(verdict(&corim, &from_provider("other")), [ReferenceValues]);
    assert_eq!(verdict(&corim, &report_with(|_| {})), [ReferenceValues]);
}

#[test]
fn a_nested_guests_triples_are_not_a_vms_own() {
    let corim = triples_alone(&Policy::template(&[SVSM, GUEST], None));
    assert_eq!(verdict(&corim, &chain()), []);
    let found = verdict(&corim, &report_with(|report| report.vmpl = 2));
    assert!(found.contains(&ReferenceValues) && found.contains(&Depth));
}

#[test]
fn edited_triples_narrow_the_carried_policy_and_never_widen_it() {
    let written = Policy::to_corim(level("").as_bytes()).unwrap();
    let corim = edited(&written, |entries| {
        entries[1].1 = list([comid([(0, list([by_chip([digest(641, &SVSM)])]))])])
    });
    assert_eq!(verdict(&corim, &report_with(|_| {})), [ReferenceValues]);
    assert_eq!(verdict(&corim, &report_with(|report| report.measurement = SVSM)), [Measurement]);
}

#[test]
fn one_triple_must_match_whole() {
    let triple =
        |measurement, svn: u8| by_chip([digest(641, measurement), measured(1, [(1, tag(552, int(svn)))])]);
    let corim = corim([triple(&GUEST, 0), triple(&SVSM, 1)], []);
    assert_eq!(verdict(&corim, &report_with(|_| {})), []);
    assert_eq!(verdict(&corim, &report_with(|report| report.guest_svn = 1)), [ReferenceValues]);
}

#[test]
fn reference_values_meet_the_need_for_an_identity_only_as_keys_would() {
    let any_vmpl0 = || by_chip([measured(5, [(15, int(0))])]);
    let signer = || digest(643, &[7; 48]);
    let signed = report_with(|report| report.id_key_digest = [7; 48]);
    assert_eq!(verdict(&corim([by_chip([digest(641, &GUEST)]), any_vmpl0()], []), &signed), [NoIdentity]);
    assert_eq!(verdict(&corim([by_chip([signer()])], []), &signed), [NoIdentity]);
    assert_eq!(verdict(&corim([by_chip([signer(), measured(1, [(1, tag(553, int(0)))])])], []), &signed), []);
    let policy = Policy::parse(&corim([by_chip([digest(641, &GUEST)])], [])).unwrap();
    let debugged = report_with(|report| report.policy |= GuestPolicy::DEBUG);
    assert_eq!(failed(verifier().verify(&debugged, &policy)), [Debug, NoChallenge]);
}

#[test]
fn each_way_to_give_a_value_is_compared() {
    let version = |version| (0, map([(0, text(version)), (1, int(4))]));
    let masked = tag(563, list([1u64, 3].map(|bits| Value::Bytes(bits.to_le_bytes().into()))));
    let tcb = u64::from_le_bytes(CHIP.tcb().bytes);
    let keyed: Change = |r| {
        r.author_key_digest = [5; 48];
        r.key_info = KeyInfo::AUTHOR_KEY;
    };
    let cases: [(Value, Change, Change); 10] = [
        (measured(0, [version("3")]), |_| {}, |r| r.version = 4),
        (
            measured(3330, [version("0.55.0")]),
            |r| r.current_version.minor = 55,
            |r| r.committed_version.minor = 55,
        ),
        (
            measured(3936, [version("1.0.0")]),
            |r| r.committed_version.major = 1,
            |r| r.committed_version.build = 1,
        ),
        (measured(7, [(4, masked)]), |r| r.platform_info.0 = 5, |r| r.platform_info.0 = 3),
        (measured(3329, [(1, tag(552, int(tcb)))]), |_| {}, |r| r.committed_tcb.bytes[1] = 1),
        (measured(648, [(15, int(0x19))]), |_| {}, |r| r.version = 2),
        (measured(640, [(4, raw(&NONCE))]), |_| {}, |r| r.report_data[63] = 0),
        (measured(645, [(4, raw(&[0; 32]))]), |_| {}, |r| r.report_id[0] = 1),
        (digest(644, &[5; 48]), keyed, |r| r.author_key_digest = [5; 48]),
        (map([(1, map([(3, map([(3, Value::Bool(false))]))]))]), |_| {}, |r| r.policy |= GuestPolicy::DEBUG),
    ];
    for (index, (measurement, good, bad)) in cases.into_iter().enumerate() {
        let corim = corim([by_chip([digest(641, &GUEST), measurement])], []);
        assert_eq!(verdict(&corim, &report_with(good)), [], "case {index}");
        assert!(verdict(&corim, &report_with(bad)).contains(&ReferenceValues), "case {index}");
    }
}

#[test]
fn each_profile_is_read_as_its_writers_mean_it() {
    let profile = |uri| [(3, tag(32, text(uri)))];
    let instance =
        |oid, instance, measurement| list([map([class(oid), (1, raw(instance))]), list([measurement])]);
    let id = CHIP.id();
    let drafted = [&[6, 9], BY_CHIP].concat();
    let big_endian = measured(2, [(4, raw(&0x30000u64.to_be_bytes()))]);
    let launch =
        map([(0, text("MEASUREMENT")), (1, map([(2, list([list([int(7), Value::Bytes(GUEST.into())])]))]))]);
    let launch = list([map([(0, map([(1, text("AMD")), (2, text("SEV-SNP"))]))]), list([launch])]);
    for corim in [
        corim([instance(&drafted, &id, digest(641, &GUEST))], profile("tag:amd.com,2025:snp-corim-profile")),
        corim([instance(BY_CHIP, &GUEST, big_endian)], profile("tag:amd.com,2024:snp-corim-profile")),
        corim([launch], profile("tag:microsoft.com,2026:launch-measurement/v1")),
    ] {
        assert_eq!(verdict(&corim, &report_with(|_| {})), []);
        assert_eq!(
            verdict(&corim, &report_with(|report| report.measurement = SVSM)),
            [Measurement, ReferenceValues]
        );
    }
    for other in [
        instance(BY_CHIP, &[1; 8], digest(641, &GUEST)),
        instance(BY_PROVIDER, b"cloud", digest(641, &GUEST)),
    ] {
        assert_eq!(verdict(&corim([other], []), &report_with(|_| {})), [ReferenceValues]);
    }
}

#[test]
fn a_corim_holds_only_in_its_period() {
    let period = |start: u64, end: u64| {
        let validity = map([(0, tag(1, int(start))), (1, tag(1, int(end)))]);
        verdict(&corim([by_chip([digest(641, &GUEST)])], [(4, validity)]), &report_with(|_| {}))
    };
    assert_eq!(period(NOW.1, NOW.1), []);
    assert_eq!(period(0, NOW.1 - 1), [PolicyPeriod]);
    assert_eq!(period(NOW.1 + 1, 1 << 60), [PolicyPeriod]);
}

#[test]
fn what_is_not_understood_is_refused_by_name() {
    let good = || by_chip([digest(641, &GUEST)]);
    let with = |key, value| corim([good()], [(key, value)]);
    let measuring = |measurement| corim([by_chip([measurement])], []);
    let environment = |entries: Vec<_>| corim([list([map(entries), list([digest(641, &GUEST)])])], []);
    let tags = |tag| encode(&map([(0, text("id")), (1, list([tag]))]));
    let layer =
        |layer| environment(vec![(0, map([(0, tag(111, Value::Bytes(BY_CHIP.into()))), (3, int(layer))]))]);
    let carrying =
        |version, policy: &str| with(-1, list([text("nested-svsm-policy"), int(version), text(policy)]));
    let plain = corim([good()], []);
    let cases = [
        (encode(&tag(18, list([int(0)]))), "it is signed"),
        (with(2, list([])), "other CoRIMs that it depends on"),
        (with(3, tag(32, text("http://arm.com/psa/iot/1"))), "not one for SEV-SNP"),
        (with(4, map([(0, tag(1, int(0)))])), "the end of its validity is missing"),
        (with(4, map([(1, tag(1, int(u64::MAX)))])), "out of range"),
        (with(-7, int(0)), "the unknown key -7"),
        (with(-1, int(0)), "an unknown extension"),
        (carrying(2, ""), "of version 2"),
        (carrying(1, "version = 1\nnew = 1"), "the policy that it carries: line 2"),
        (carrying(1, "version = 1"), "it has 1 layers"),
        (b"\xa2\x00\x00\x00\x00".into(), "twice"),
        (tags(tag(505, Value::Bytes(vec![]))), "no CoMID"),
        (tags(comid([(0, list([good()])), (3, list([]))])), "attestation keys"),
        (tags(comid([])), "list of reference values"),
        (environment(vec![class(BY_CHIP), (2, raw(b"group"))]), "a group"),
        (environment(vec![class(b"\x2b\x06")]), "neither of AMD's"),
        (layer(1), "no reference values for layer 0"),
        (layer(8), "at most 8 links"),
        (measuring(measured(651, [(15, int(0))])), "triple 1: the mkey 651"),
        (measuring(measured(641, [(11, text("name"))])), "MEASUREMENT: its value has the unknown key 11"),
        (measuring(measured(641, [(1, int(1))])), "does not compare it with a security version"),
        (measuring(measured(641, [])), "its value is empty"),
        (measuring(digest(641, &[0; 32])), "expected 48 bytes, found 32"),
        (measuring(measured(1, [(1, int(1u64 << 32))])), "too large"),
        (measuring(measured(2, [(5, raw(&[0; 8]))])), "a mask and no raw value"),
        (measuring(map([(0, int(641)), (2, list([]))])), "an authority that must vouch"),
        (corim(vec![good(); 1025], []), "the limit of 1024"),
        (plain[..60].into(), "its CBOR"),
        ([&plain[..], &[0]].concat(), "its CBOR"),
        ([&b"\xa1\x00"[..], &[0x81; 100_000]].concat(), "depth"),
    ];
    for (bytes, message) in cases {
        assert_error(Policy::parse(&bytes), message);
    }
}

#[test]
fn a_policy_that_would_mislead_another_verifier_is_not_written() {
    let many = |key: &str, size| {
        format!("{key} = {:?}\n", (1..40u8).map(|byte| hex::encode(vec![byte; size])).collect::<Vec<_>>())
    };
    for (text, message) in [
        ("version = 1".into(), "0 reference triples"),
        (
            format!("version = 1\n[[level]]\nid_keys = '{}'", "00".repeat(48)),
            "level 1: it has no `measurements`",
        ),
        (level(&(many("host_data", 32) + &many("image_ids", 16))), "more combinations than the limit"),
    ] {
        assert_error(Policy::to_corim(text.as_bytes()), message);
    }
}

#[test]
fn a_refusal_writes_each_value_as_its_kind_is_read() {
    let firmware = (0, map([(0, text("1.55.7")), (1, int(4))]));
    for (measurement, expected) in [
        (digest(642, &[0xab; 32]), format!("HOST_DATA {}", "ab".repeat(32))),
        (measured(3330, [firmware]), "CURRENT_VERSION 1.55.7".into()),
        (measured(1, [(1, tag(552, int(17)))]), "GUEST_SVN 17".into()),
        (measured(648, [(15, int(17))]), "CPUID_FAM_ID 0x11".into()),
    ] {
        let policy = Policy::parse(&corim([by_chip([digest(641, &GUEST), measurement])], [])).unwrap();
        assert_error(verifier().verify(&report_with(|_| {}), &policy.any_challenge()), &expected);
    }
}
