//! Our formats before go-sev-guest and Veraison's libraries, which `tests/judges` puts into one program.

use crate::fixture::*;
use crate::peers::assert_reads_as;
use crate::platform::mitigated;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nsvsm_attest::Check::*;
use nsvsm_attest::{AttestationReport, Evidence, Expected, Policy};
use serde_json::{Value, json};
use snp_abi::cert_table::PARENT_EVIDENCE;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};
use test_ca::certificate_table;
use zerocopy::IntoBytes;

struct Judge(PathBuf);

impl Judge {
    fn find() -> Option<Self> {
        let folders = env::var_os("PATH").unwrap_or_default();
        let path =
            env::split_paths(&folders).map(|folder| folder.join("nsvsm-judge")).find(|path| path.is_file());
        if path.is_none() {
            println!("SKIPPED: nsvsm-judge is not on the path; scripts/test provides it");
        }
        path.map(Self)
    }

    /// Its output, or its complaint. It finds the test chip's root in the file `root`.
    fn run(&self, line: &str, input: &[u8]) -> Result<Vec<u8>, String> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("root"), CHIP.root_pem()).unwrap();
        let mut command = Command::new(&self.0);
        command.args(line.split(' ')).current_dir(&folder);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        let output = child.wait_with_output().unwrap();
        if output.status.success() {
            Ok(output.stdout)
        } else {
            Err(String::from_utf8(output.stderr).unwrap())
        }
    }
}

fn with_table(report: &AttestationReport) -> Vec<u8> {
    [report.as_bytes(), &CHIP.certificate_table()].concat()
}

#[test]
fn go_sev_guest_verifies_an_anchors_report_and_refuses_a_changed_one() {
    let Some(judge) = Judge::find() else { return };
    let anchor = *chain().links()[0].report();
    let verify = |nonce, report| {
        let data = hex::encode(snp_abi::chain::anchor_report_data(nonce, BOOT.manifest()));
        judge.run(&format!("verify -report-data {data} root"), &with_table(report))
    };
    assert_eq!(verify(&NONCE, &anchor), Ok(b"verified\n".into()));
    assert_error(verify(&[0; 64], &anchor), "REPORT_DATA");
    let changed = flipped(&anchor, 0x90);
    assert_error(verify(&NONCE, &changed), "signature verification");
    let stranger = Leaf::new().under(&[&ASK]);
    let [link] = stranger.links() else { unreachable!() };
    let guids = [snp_abi::cert_table::VCEK, snp_abi::cert_table::ASK];
    let table = certificate_table(&[0, 1].map(|index| (guids[index], &link.certificates()[index][..])));
    assert_error(judge.run("verify root", &[link.report().as_bytes(), &table].concat()), "unknown authority");
}

#[test]
fn go_sev_guest_judges_the_mitigation_vectors_as_we_do() {
    let Some(judge) = Judge::find() else { return };
    let evidence = mitigated(5, 0b0110, 0b1011);
    let file = with_table(evidence.links()[0].report());
    let mut accepted = 0;
    for key in ["min_launch_mit_vector", "min_current_mit_vector"] {
        for bits in 1..8 {
            let ours = verifier().verify(&evidence, &policy(&format!("[[level]]\n{key} = {bits}")));
            assert_eq!(
                judge.run(&format!("verify -{key} {bits} root"), &file).is_ok(),
                ours.is_ok(),
                "{key} {bits}"
            );
            accepted += usize::from(ours.is_ok());
        }
    }
    assert_eq!(accepted, 6);
    assert!(judge.run("verify -require_alias_check root", &file).is_ok());
    assert_error(
        judge.run("verify -require_alias_check root", &with_table(chain().links()[0].report())),
        "alias",
    );
}

#[test]
fn every_form_that_go_sev_guest_writes_is_read() {
    let Some(judge) = Judge::find() else { return };
    let convert = |form: &str, file: &[u8]| judge.run(&format!("convert {form}"), file).unwrap();
    for report in [varied_report(2), varied_report(5)] {
        for form in ["bin", "proto", "textproto", "one-line", "json"] {
            assert_reads_as(
                &convert(form, &with_table(&report)),
                &Evidence::report(&report, CHIP.certificates()),
            );
        }
        for form in ["report-proto", "report-textproto", "report-json"] {
            assert_reads_as(&convert(form, &with_table(&report)), &Evidence::report(&report, vec![]));
        }
    }
    assert_error(Evidence::parse(&convert("tcb", &with_table(&varied_report(3)))), "summary of a TCB");

    let chain = chain();
    let anchor = Evidence::anchor(chain.links()[0].report(), &NONCE, BOOT.manifest(), CHIP.certificates());
    let table = certificate_table(&[(PARENT_EVIDENCE, anchor.to_json().as_bytes())]);
    for form in ["proto", "textproto", "json"] {
        let file = convert(form, &[chain.links()[1].report().as_bytes(), &table].concat());
        assert_eq!(Evidence::parse(&file).as_ref(), Ok(&chain), "{form}");
    }
}

#[test]
fn veraison_validates_our_corim_and_finds_its_values() {
    let Some(judge) = Judge::find() else { return };
    let check = |text: String| -> Value {
        let corim = Policy::to_corim(text.as_bytes()).unwrap();
        serde_json::from_slice(&judge.run("corim-check", &corim).unwrap()).unwrap()
    };
    let value = |triple: &Value, key: u16| {
        let measurements = triple["measurements"].as_array().unwrap();
        measurements.iter().find(|measurement| measurement["key"]["value"] == key).unwrap()["value"].clone()
    };
    let chain = check(Policy::template(&[SVSM, GUEST], None) + "providers = 'cloud'");
    assert_eq!(chain.as_array().unwrap().len(), 4);
    assert_eq!(
        chain[0]["environment"],
        json!({ "class": { "id": { "type": "oid", "value": "1.3.6.1.4.1.3704.3.1" } } })
    );
    assert_eq!(value(&chain[0], 641)["digests"], json!([format!("sha-384;{}", STANDARD.encode(SVSM))]));
    assert_eq!(chain[3]["environment"]["class"]["layer"], 1);
    assert_eq!(value(&chain[3], 641)["digests"], json!([format!("sha-384;{}", STANDARD.encode(GUEST))]));

    let report = varied_report(5);
    let signed = check(Policy::write(&Expected::like(&Evidence::report(&report, vec![])), None));
    assert_eq!(value(&signed[0], 1)["svn"], json!({ "type": "min-value", "value": report.guest_svn }));
    assert_eq!(value(&signed[0], 642)["raw-value"]["value"], STANDARD.encode(report.host_data));
    assert_error(judge.run("corim-check", b"\xa2\x00\x61x\x01\x80"), "no tags");
}

#[test]
fn veraisons_corim_is_a_policy() {
    let Some(judge) = Judge::find() else { return };
    let written = |options: &str| {
        Policy::parse(&judge.run(&format!("corim-write {options}"), hex::encode(GUEST).as_bytes()).unwrap())
    };
    let verdict = |options: &str, svn| {
        let evidence = report_with(|report| report.guest_svn = svn);
        failed(verifier().verify(&evidence, &written(options).unwrap().expect_report_data(NONCE)))
    };
    assert_eq!(verdict(&format!("-min-svn 2 -not-after {}", NOW.1), 3), []);
    assert_eq!(verdict("-min-svn 2", 1), [GuestSvn, ReferenceValues]);
    assert_eq!(verdict(&format!("-not-after {}", NOW.1 - 1), 0), [PolicyPeriod]);
    assert_error(written("-signed"), "it is signed");
}
