//! Evidence from real hardware, which lies beside the checkout in `../shared/data`.

use crate::fixture::{NOW, amd_only, failed, flipped, waived};
use crate::formats::wrappings;
use nsvsm_attest::Check::*;
use nsvsm_attest::{Evidence, Expected, Policy, Unverified, Verifier, parse_report_data, parse_time};
use serde_json::Value;
use snp_abi::report::SIGNED_SIZE;
use std::fs;
use std::path::{Path, PathBuf};

pub struct Data(PathBuf);

impl Data {
    pub fn find() -> Option<Self> {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/data");
        if !folder.exists() {
            println!("SKIPPED: needs ../shared for evidence from real hardware");
            return None;
        }
        Some(Self(folder))
    }

    pub fn read(&self, path: &str) -> Vec<u8> {
        fs::read(self.0.join(path)).unwrap()
    }

    pub fn report(&self, case: &str) -> Evidence {
        Evidence::parse(&self.read(&format!("reports/{case}/report.bin"))).unwrap()
    }

    fn verifier(&self, date: &str, certificates: &[&str]) -> Verifier {
        let verifier = Verifier::new(parse_time(date).unwrap());
        certificates.iter().fold(verifier, |verifier, path| verifier.certificates(&self.read(path)).unwrap())
    }

    /// The files of a case: those that hold its report, and those that hold its certificate.
    fn files(&self, case: &str) -> (Vec<Vec<u8>>, Vec<Vec<u8>>) {
        let paths =
            fs::read_dir(self.0.join("reports").join(case)).unwrap().map(|entry| entry.unwrap().path());
        let (reports, certificates): (Vec<_>, Vec<_>) =
            paths.partition(|path| path.file_stem().is_some_and(|stem| stem == "report" || stem == "hcl"));
        let read = |paths: Vec<PathBuf>| paths.iter().map(|path| fs::read(path).unwrap()).collect();
        (read(reports), read(certificates))
    }
}

fn json(text: String) -> Value {
    serde_json::from_str(&text).unwrap()
}

#[track_caller]
fn assert_fields(found: &Value, case: &Value) {
    let fields = "version vmpl policy measurement report_data host_data id_key_digest chip_id reported_tcb \
                  current_tcb signer";
    for field in fields.split(' ') {
        assert!(!case[field].is_null());
        assert_eq!(found["links"][0][field], case[field], "{field} of {}", case["case"]);
    }
}

#[test]
fn every_case_gives_its_fields_and_verdict_in_every_wrapping() {
    let Some(data) = Data::find() else { return };
    let cases: Vec<Value> = serde_json::from_slice(&data.read("reports/index.json")).unwrap();
    assert!(cases.len() >= 15);
    for case in cases {
        let name = case["case"].as_str().unwrap();
        let (reports, certificates) = data.files(name);
        assert_eq!(certificates.is_empty(), case["product"].is_null());
        let verifier = match case["signer"].as_str() {
            Some("vlek") => data.verifier("2025-06-01", &["amd/milan/asvk.pem"]),
            _ => amd_only(),
        };
        for file in reports {
            let evidence = Evidence::parse(&file).unwrap();
            assert_fields(&json(Unverified::of(&evidence).to_json()), &case);
            assert_eq!(Evidence::parse(evidence.to_json().as_bytes()).as_ref(), Ok(&evidence));
            if !file.is_ascii() {
                assert!(wrappings(&file).iter().all(|form| Evidence::parse(form).as_ref() == Ok(&evidence)));
            }
            assert_eq!(failed(verifier.verify(&evidence, &waived())), [MissingCertificate]);
            for certificate in &certificates {
                let verifier = verifier.clone().certificates(certificate).unwrap();
                let expected = if name.contains("debug") { &[Debug][..] } else { &[] };
                assert_eq!(failed(verifier.verify(&evidence, &waived())), expected, "{name}");
                let found = json(verifier.verify(&evidence, &waived().allow_debug()).unwrap().to_json());
                assert_fields(&found, &case);
                assert_eq!((&found["root"], &found["product"]), (&"amd".into(), &case["product"]));
                if *certificate
                    == data.read(&format!("reports/{name}/{}.der", case["signer"].as_str().unwrap()))
                {
                    for date in ["not_before", "not_after"] {
                        let listed = case[format!("cert_{date}")].as_str().unwrap().replace("+00:00", "Z");
                        assert_eq!(found["certificates"][0][date], listed);
                    }
                }
            }
        }
    }
}

#[test]
fn no_real_report_passes_on_its_certificate_alone() {
    let Some(data) = Data::find() else { return };
    let cases: Vec<Value> = serde_json::from_slice(&data.read("reports/index.json")).unwrap();
    for case in cases.iter().filter(|case| case["signer"] == "vcek" && !case["product"].is_null()) {
        let name = case["case"].as_str().unwrap();
        let verifier = data.verifier(NOW.0, &[&format!("reports/{name}/vcek.der")]);
        let verdict = |policy: Policy| failed(verifier.verify(&data.report(name), &policy.allow_debug()));
        // All of them are older than the newest bulletin.
        assert_eq!(verdict(Policy::default()), [NoIdentity, VulnerableTcb, NoChallenge], "{name}");
        assert_eq!(verdict(Policy::default().any_measurement().any_challenge()), [VulnerableTcb]);

        let challenge = parse_report_data(case["report_data"].as_str().unwrap()).unwrap();
        let like = Policy::write(&Expected::like(&data.report(name)), Some(&challenge));
        assert_eq!(verdict(Policy::parse(like.as_bytes()).unwrap().any_tcb()), [], "{like}");
    }
}

#[test]
fn naming_amds_root_does_not_lift_its_floors() {
    let Some(data) = Data::find() else { return };
    let verifier = data.verifier(NOW.0, &["reports/milan-v3-dstack/vcek.der"]);
    let verifier = verifier.trust_root(&data.read("amd/milan/ark.pem")).unwrap();
    let policy = Policy::default().any_measurement().any_challenge();
    let refusal = verifier.verify(&data.report("milan-v3-dstack"), &policy).unwrap_err();
    assert_eq!(
        refusal.failures()[0].expected,
        "at least snp 31 (AMD-SB-3059) and microcode 222 (AMD-SB-3027)"
    );
}

#[test]
fn each_of_the_672_signed_bytes_matters() {
    let Some(data) = Data::find() else { return };
    assert_eq!(SIGNED_SIZE, 672);
    for case in ["milan-v2-virtee", "genoa-v3-idblock", "turin-v5-idblock"] {
        let verifier = data.verifier("2026-07-01", &[&format!("reports/{case}/vcek.der")]);
        let good = data.report(case);
        assert!(verifier.authenticate(&good).is_ok());
        for offset in 0..SIGNED_SIZE {
            let changed = Evidence::report(&flipped(good.links()[0].report(), offset), vec![]);
            assert!(verifier.authenticate(&changed).is_err(), "byte {offset:#x} of {case}");
        }
    }
}

#[test]
fn the_vlek_needs_its_asvk_and_has_expired() {
    let Some(data) = Data::find() else { return };
    let both = ["reports/milan-v3-vlek/vlek.der", "amd/milan/asvk.pem"];
    let verdict = |verifier: Verifier| failed(verifier.verify(&data.report("milan-v3-vlek"), &waived()));
    assert_eq!(verdict(data.verifier("2025-06-01", &both)), []);
    assert_eq!(verdict(data.verifier("2025-06-01", &both).at(std::time::SystemTime::now())), [Expired]);
    assert_eq!(verdict(data.verifier("2025-06-01", &both[..1])), [MissingIssuer]);
}

#[test]
fn amds_revocation_list_is_stale_and_only_for_milan() {
    let Some(data) = Data::find() else { return };
    let verdict = |date, case| {
        let verifier = data.verifier(date, &[&format!("reports/{case}/vcek.der")]);
        let verifier = verifier.revocation_list(&data.read("amd/milan/crl.der")).unwrap();
        failed(verifier.verify(&data.report(case), &waived()))
    };
    assert_eq!(verdict("2023-05-01", "milan-v2-virtee"), []);
    assert_eq!(verdict("2026-07-01", "milan-v2-virtee"), [CrlStale]);
    assert_eq!(verdict("2026-07-01", "genoa-v5-oak"), [CrlIssuer]);
}

#[test]
fn an_earlier_ask_does_no_harm_and_another_chips_vcek_does_no_good() {
    let Some(data) = Data::find() else { return };
    let verdict = |certificates: &[&str]| {
        failed(data.verifier("2026-07-01", certificates).verify(&data.report("genoa-v5-oak"), &waived()))
    };
    assert_eq!(verdict(&["amd/genoa/ask-earlier-020001.pem", "reports/genoa-v5-oak/vcek.der"]), []);
    assert_eq!(
        verdict(&["reports/genoa-v3-idblock/vcek.der"]),
        [ReportSignature, TcbMismatch, ChipIdMismatch]
    );
}

#[test]
fn changed_hcl_claims_are_refused() {
    let Some(data) = Data::find() else { return };
    let mut wrapper = data.read("reports/milan-v3-azure-hcl/hcl.bin");
    wrapper[1300] ^= 1;
    let verifier = data.verifier("2026-07-01", &["reports/milan-v3-azure-hcl/vcek.der"]);
    assert_eq!(failed(verifier.verify(&Evidence::parse(&wrapper).unwrap(), &waived())), [ClaimsHash]);
}
