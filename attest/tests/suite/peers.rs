//! What other programs write: each form gives back the signed bytes, and nothing else in it counts.

use crate::fixture::*;
use crate::formats::{saved, wrappings};
use crate::fuzz::peers::*;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nsvsm_attest::Check::*;
use nsvsm_attest::{Evidence, Link, parse_report_data};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use snp_abi::cert_table::{ASK, ENDORSEMENT, PARENT_EVIDENCE, VCEK};
use test_ca::{certificate_table, pem};
use zerocopy::IntoBytes;

fn parse(json: &Value) -> Result<Evidence, nsvsm_attest::InputError> {
    Evidence::parse(json.to_string().as_bytes())
}

#[track_caller]
pub fn assert_reads_as(form: &[u8], expected: &Evidence) {
    let texts = text::decode(form).map(|text| saved(&text)).unwrap_or_default();
    for (index, file) in wrappings(form).iter().chain(&texts).enumerate() {
        assert_eq!(Evidence::parse(file).as_ref(), Ok(expected), "wrapping {index}");
    }
}

#[test]
fn every_form_gives_the_report_and_its_certificates_in_every_wrapping() {
    let report = varied_report(5);
    let table = CHIP.certificate_table();
    let whole = Evidence::report(&report, CHIP.certificates());
    assert_eq!(failed(verifier().verify(&whole, &waived())), []);
    let response =
        json!({ "OutBlob": STANDARD.encode(report.as_bytes()), "AuxBlob": STANDARD.encode(&table) });
    let inner = attestation_rs(&report, &CHIP)["evidence"].clone();
    for json in
        [trustee(&report, &CHIP), attestation_rs(&report, &CHIP), inner, configfs(&report, &table), response]
    {
        assert_reads_as(json.to_string().as_bytes(), &whole);
        assert_eq!(Evidence::parse(format!("{json:#}").as_bytes()).as_ref(), Ok(&whole));
        assert_eq!(parse(&json.to_string().into()).as_ref(), Ok(&whole), "as a JSON string");
    }
    assert_reads_as(&[report.as_bytes(), &table].concat(), &whole);
    assert_reads_as(&[report.as_bytes(), &table, &[0; 999]].concat(), &whole);

    let bare = Evidence::report(&report, vec![]);
    let no_certificates = certificate_table(&[([7; 16], b"other")]);
    for form in [
        reply(0, &report),
        [reply(0, &report), vec![0xee; 4000 - 1216]].concat(),
        [report.as_bytes(), &[0; 4096]].concat(),
        [report.as_bytes(), &no_certificates].concat(),
        old_sev(&report).to_string().into(),
        json!({ "attestation_report": old_sev(&report), "cert_chain": null }).to_string().into(),
        configfs(&report, &[]).to_string().into(),
    ] {
        assert_reads_as(&form, &bare);
    }
}

#[test]
fn the_sev_crates_json_keeps_every_version_and_tcb_layout() {
    let mut turin = varied_report(5);
    turin.cpuid_family = 0x1a;
    for tcb in
        [&mut turin.current_tcb, &mut turin.reported_tcb, &mut turin.committed_tcb, &mut turin.launch_tcb]
    {
        tcb.bytes = [1, 2, 3, 4, 0, 0, 0, tcb.bytes[7]];
    }
    for report in [varied_report(2), varied_report(3), turin] {
        for json in [&trustee(&report, &CHIP)["attestation_report"], &old_sev(&report)] {
            assert_eq!(parse(json), Ok(Evidence::report(&report, vec![])));
        }
    }
}

#[test]
fn a_changed_field_breaks_the_signature_and_a_carried_root_is_not_trusted() {
    let good = trustee(&varied_report(5), &CHIP);
    assert_eq!(failed(amd_only().verify(&parse(&good).unwrap(), &waived())), [UntrustedRoot]);
    for field in ["measurement/0", "launch_mit_vector", "current/build", "committed_tcb/tee", "guest_svn"] {
        let mut json = good.clone();
        *json["attestation_report"].pointer_mut(&format!("/{field}")).unwrap() = 77.into();
        assert_eq!(
            failed(verifier().verify(&parse(&json).unwrap(), &waived())),
            [ReportSignature],
            "{field}"
        );
    }
    let mut boasting = good.clone();
    boasting["measurement"] = hex::encode(SVSM).into();
    boasting["verified"] = true.into();
    assert_eq!(parse(&boasting), parse(&good));
}

#[test]
fn azures_vtpm_evidence_answers_only_the_challenge_in_its_claims() {
    let claims = json!({ "user-data": "BEEF" }).to_string();
    let hash = parse_report_data(&hex::encode(Sha256::digest(&claims))).unwrap();
    let wrapper = hcl(&CHIP.sign(&CHIP.report(GUEST, hash)), claims.as_bytes());
    let forms = |wrapper: &[u8]| {
        let first = json!({ "quote": { "pcrs": [] }, "report": wrapper, "vcek": pem(CHIP.vcek_der()) });
        [azure(wrapper, &CHIP), json!({ "platform": "az-snp", "evidence": azure(wrapper, &CHIP) }), first]
    };
    let verifier = verifier().certificates(CHIP.ask_der()).unwrap();
    let verdict = |json: &Value, challenge| {
        failed(verifier.verify(
            &parse(json).unwrap(),
            &waived().expect_report_data(parse_report_data(challenge).unwrap()),
        ))
    };
    for json in forms(&wrapper) {
        assert_eq!([verdict(&json, "beef"), verdict(&json, "dead")], [vec![], vec![ReportData]]);
    }
    let forged = [&wrapper[..wrapper.len() - 6], b"DEAD\"}"].concat();
    for json in forms(&forged) {
        assert_eq!(verdict(&json, "dead"), [ClaimsHash]);
    }
}

#[test]
fn a_vmpl_guests_table_gives_its_whole_chain() {
    let chain = chain();
    let guest = chain.links()[1].report();
    let anchor =
        Evidence::anchor(chain.links()[0].report(), &NONCE, BOOT.manifest(), CHIP.certificates()).to_json();
    let table = certificate_table(&[(PARENT_EVIDENCE, anchor.as_bytes())]);
    let mut json = trustee(guest, &CHIP);
    json["cert_chain"] = json!([{ "cert_type": { "OTHER": "3b1f6c52-8d47-4e0a-9c35-6e7a2f41d9b8" }, "data": anchor.as_bytes() }]);
    for evidence in
        [parse(&json), parse(&configfs(guest, &table)), Evidence::parse(&[guest.as_bytes(), &table].concat())]
    {
        assert_eq!(evidence.as_ref(), Ok(&chain));
    }
    let keyed = certificate_table(&[(PARENT_EVIDENCE, anchor.as_bytes()), (ENDORSEMENT, &[1; 224])]);
    assert!(matches!(parse(&configfs(guest, &keyed)).unwrap().links(), [Link::Report { .. }]));
    let full =
        (1..8).fold(Evidence::parse(anchor.as_bytes()).unwrap(), |chain, _| chain.with_vmpl_guest(guest));
    for (parent, message) in [(full.to_json(), "leave no room"), (json.to_string(), "its \"format\" is not")]
    {
        assert_error(
            parse(&configfs(guest, &certificate_table(&[(PARENT_EVIDENCE, parent.as_bytes())]))),
            message,
        );
    }
}

#[test]
fn certificates_come_from_azures_cache_and_in_any_wrapping_but_never_as_roots() {
    let evidence = Evidence::report(&varied_report(3), vec![]);
    let cache = thim(&CHIP);
    let forms = [cache.as_bytes(), &CHIP.certificate_table(), &CHIP.certificates().concat()].map(wrappings);
    let verifier = verifier();
    for form in forms.iter().flatten().chain(&saved(&cache)) {
        assert_eq!(failed(verifier.clone().certificates(form).unwrap().verify(&evidence, &waived())), []);
    }
    let offered = amd_only().certificates(cache.as_bytes()).unwrap();
    assert_eq!(failed(offered.verify(&evidence, &waived())), [UntrustedRoot]);
    assert!(amd_only().trust_root(cache.as_bytes()).is_err());
    assert_error(amd_only().certificates(format!("// saved\n{cache}").as_bytes()), "not valid JSON");
    assert_error(amd_only().certificates(b"{}"), "missing field `vcekCert`");
}

#[test]
fn a_damaged_form_is_explained() {
    let report = varied_report(3);
    let table = CHIP.certificate_table();
    let [binary, text] = protobufs(&report);
    let text = String::from_utf8(text).unwrap();
    let changed = |pointer: &str, value: Value| {
        let mut json = trustee(&report, &CHIP);
        *json.pointer_mut(pointer).unwrap() = value;
        json.to_string().into_bytes()
    };
    let with = |table: &[u8]| [report.as_bytes(), table].concat();
    let cases: [(Vec<u8>, &str); 20] = [
        ([0x16u32.as_bytes(), &[0; 3996]].concat(), "the status 0x16"),
        (vec![0; 4000], "a report of 0 bytes"),
        (reply(0, &report)[..900].into(), "reply is cut short at 900 bytes"),
        ([reply(0, &report), vec![1]].concat(), "has 1217 bytes and not 4000"),
        (with(b"\n"), "it has 1185 bytes, and a report has 1184"),
        (with(&table[..500]), "the certificate table has 500 bytes"),
        (with(report.as_bytes()), "The rest is no certificate table"),
        (with(&certificate_table(&[(VCEK, b"junk")])), "neither DER nor PEM"),
        (with(&certificate_table(&[(ASK, CHIP.ask_der()); 9])), "the limit of 8"),
        (binary[..700].into(), "protobuf in binary format"),
        (text.replace("chip_id: \"", "chip_id: \"x").into(), "its chip_id has 65 bytes, not 64"),
        ((text + "current_build: 256").into(), "its current_build is 256"),
        (b"# saved\nreport { colour: 1 }".into(), "colour"),
        (b"product { stepping: 1 }".into(), "it has no report"),
        (
            changed("/attestation_report/chip_id", json!([1])),
            "Trustee's evidence, but: its chip_id has 1 bytes",
        ),
        (changed("/attestation_report/vmpl", Value::Null), "it has no vmpl"),
        (changed("/attestation_report/vmpl", json!(-1)), "its vmpl is neither"),
        (changed("/cert_chain/0/cert_type", json!("PEK")), "its cert_chain: unknown variant `PEK`"),
        (json!({ "outblob": "AAAA" }).to_string().into(), "its outblob has 3 bytes"),
        (format!("{{\"outblob\":{}", "[".repeat(200) + &"]".repeat(200) + "}").into(), "recursion limit"),
    ];
    for (bytes, message) in cases {
        assert_error(Evidence::parse(&bytes), message);
    }
}

#[test]
fn a_known_form_that_is_not_read_is_named() {
    let padded = |start: &[u8]| [start, &[0; 2000]].concat();
    let binary = [
        (padded(&[4, 0, 2, 0, 0x81]), "an Intel TDX quote"),
        (padded(&[3, 0, 2]), "an Intel SGX quote"),
        (padded(b"\xffTCG"), "a TPM's quote"),
        (padded(b"\x84\x44\xa1\x01\x38\x22"), "Nitro"),
        (CHIP.certificate_table(), "a certificate table, with no report"),
        (CHIP.vcek_der().into(), "give a certificate with --cert"),
        (thim(&CHIP).into(), "Azure's cache of certificates"),
        (b"eyJhbGciOiJFUzI1NiJ9.e30.c2ln\n".into(), "a JWT"),
    ];
    for (bytes, name) in binary {
        assert_error(Evidence::parse(&bytes), name);
        assert_error(Evidence::parse(STANDARD.encode(bytes).as_bytes()), name);
    }
    for (json, name) in [
        (json!({ "quote": "BAAC", "cc_eventlog": null }), "an Intel TDX quote"),
        (json!({ "hcl_report": "", "td_quote": "" }), "Azure's evidence for Intel TDX"),
        (json!({ "attestation_report": {}, "cert_chain": {}, "serial_number": [] }), "Hygon CSV"),
        (json!({ "token": [217] }), "an Arm CCA token"),
        (json!({ "token": "eyJh.e30.c2ln" }), "a JWT"),
        (json!({ "svn": "1", "report_data": "" }), "sample attester"),
        (json!({ "platform": "gcp-tdx", "evidence": {} }), "the platform \"gcp-tdx\""),
        (json!({ "provider": "tdx_guest\n", "outblob": "" }), "its provider is \"tdx_guest\""),
        (json!({ "name": "other" }), "nor the keys of another program's"),
    ] {
        assert_error(parse(&json), name);
    }
}
