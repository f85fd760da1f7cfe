//! `nsvsm attest` on files: options, exit codes and output. The library's own tests cover each refusal.

use crate::harness::attest::{CHIP, RSA_BITS, SEED, attest, folder_with_report, json, key_service};
use crate::harness::{Finished, NSVSM};
use std::fs::File;
use test_ca::Authority;

mod container;
mod peers;
mod policy;

#[test]
fn each_option_of_verify_takes_effect() {
    let folder = folder_with_report();
    let verify =
        |options: &str| attest(&folder, &format!("verify report.bin --trust-root root.pem {options}"));
    verify("--allow-debug").exits(1).prints("[missing-certificate]");
    verify("--cert table.bin").exits(1).prints("[debug]");

    let verify = |options: &str| verify(&format!("--cert table.bin --allow-debug {options}"));
    verify("--report-data BEEF").exits(1).prints("is authentic").prints("add --measurement HEX");
    verify("--any-measurement").exits(1).prints("[no-challenge]").prints("--any-challenge waives");
    verify("--report-data BEEF --any-measurement")
        .exits(0)
        .prints("[any-measurement]")
        .prints("may debug it");
    verify(&format!("--measurement {}", "ab".repeat(48))).exits(1).prints(&format!(
        "[measurement]\n  expected: {}\n  found:    {}\n",
        "ab".repeat(48),
        "aa".repeat(48)
    ));
    verify("--at 2019-12-31").exits(1).prints("[certificate-not-yet-valid]");
    folder.write("crl", Authority::root("TEST-ARK-Milan", RSA_BITS, SEED).revocation_list(&[], 0..1));
    verify("--crl crl").exits(1).prints("[crl-stale]");
    let verdict =
        json(verify(&format!("--json --any-challenge --any-tcb --measurement {}", "aa".repeat(48))).exits(0));
    assert_eq!([&verdict["verdict"], &verdict["root"], &verdict["product"]], ["verified", "test", "milan"]);
    assert_eq!(
        verdict["note_codes"],
        serde_json::json!(["any-challenge", "no-tcb-floor", "no-revocation-list"])
    );
}

#[test]
fn show_reads_standard_input() {
    let folder = folder_with_report();
    folder.write("report.hex", hex::encode_upper(folder.read("report.bin")));
    let input = File::open(folder.path("report.hex")).unwrap();
    let output = folder.command(NSVSM).args(["attest", "show", "-"]).stdin(input).output().unwrap();
    Finished::from(output).exits(0).prints("Not verified").prints("0xb0000 (smt, debug)");
    assert_eq!(
        json(attest(&folder, "show report.bin --json").exits(0))["links"][0]["reported_tcb"]["snp"],
        24
    );
}

#[test]
fn unreadable_input_is_named_and_exits_with_2() {
    let folder = folder_with_report();
    folder.write("policy", "version = 1\nmeasurement = 1");
    File::create(folder.path("huge")).unwrap().set_len(1 << 30).unwrap();
    let cases = [
        ("verify missing", "cannot read missing"),
        ("verify huge", "larger than the limit"),
        ("verify /dev/zero", "larger than the limit"),
        ("verify -", "it is empty"),
        ("verify report.bin --cert policy", "cannot read policy: it holds no certificate"),
        ("verify report.bin --trust-root report.bin", "it holds no certificate"),
        ("verify report.bin --policy policy", "line 2: unknown key `measurement`"),
        ("verify report.bin --measurement abcd", "expected 96 hex digits"),
        ("verify report.bin --at tomorrow", "expected a date"),
        ("show root.pem", "it is a PEM file"),
        ("policy root.pem", "not an IGVM file"),
        ("request --nonce xyz", "not a hex digit"),
    ];
    for (line, message) in cases {
        assert_eq!(attest(&folder, line).exits(2).complains(message).stdout, "");
        if line.starts_with("verify") || line.starts_with("show") {
            let output = json(attest(&folder, &format!("{line} --json")).exits(2));
            assert_eq!(output["verdict"], "unreadable");
            assert!(output["error"].as_str().unwrap().contains(message), "{output}");
        }
    }
}

#[test]
fn fetch_writes_what_verify_needs_and_then_answers_from_its_cache() {
    let (url, server) = key_service();
    let fetch = format!("fetch report.bin --kds {url}");
    let folder = folder_with_report();
    let written = attest(&folder, &format!("{fetch} --out first")).exits(0).stdout;
    assert_eq!(written, "first/vcek.der\nfirst/cert_chain.pem\nfirst/crl.der\n");
    server.join().unwrap();
    attest(&folder, &fetch).exits(0);
    assert_eq!([folder.read("first/vcek.der"), folder.read("vcek.der")], [CHIP.vcek_der(); 2]);
    let files = "--cert vcek.der --cert cert_chain.pem --crl crl.der";
    let expected = format!("--measurement {} --report-data beef --allow-debug", "aa".repeat(48));
    let run = attest(&folder, &format!("verify report.bin {files} --trust-root root.pem {expected} --json"));
    assert_eq!(json(run.exits(0))["note_codes"], serde_json::json!(["no-tcb-floor"]));
}
