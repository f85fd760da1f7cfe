//! What a token says, and of whom there is one.

use crate::guest::{self, CHIP, Guest};
use crate::rig::{Rig, assert_error, name};
use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use broker::Limits;
use container_abi::{Digester, Receipt, Statement};
use kbs_types::RuntimeData;
use nsvsm_attest::{Evidence, Expected, Policy, Tpm, Verifier, parse_report_data};
use serde_json::{Value, json};
use snp_abi::chain::anchor_report_data;
use std::fs;
use std::path::Path;
use std::time::SystemTime;
use test_ca::tpm::{Event, QuotingKey, event_log, pcrs};
use wire::jwe::KeyPair;
use wire::kbs;

/// Where Trustee looks for the guest's key, and for the mark of evidence that is no hardware's.
const KEY_CLAIM: &str = "/ear.veraison.annotated-evidence/runtime_data_claims/tee-pubkey";
const SAMPLE_CLAIM: &str = "/ear.veraison.annotated-evidence/sample";

fn appraisal(token: &str) -> Value {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1).unwrap()).unwrap();
    serde_json::from_slice::<Value>(&claims).unwrap()["submods"]["cpu0"].take()
}

fn verify(rig: &Rig, policy: &str, evidence: &Evidence, mut question: Value) -> Result<Value> {
    question["policy"] = policy.into();
    question["evidence"] = serde_json::from_str(&evidence.to_json())?;
    Ok(appraisal(rig.post("/verify", question)?["token"].as_str().unwrap()))
}

#[test]
fn a_service_gets_a_token_under_a_stored_policy_and_for_its_own_challenge() {
    let rig = Rig::start();
    let evidence = Guest::new().attest(Statement::Workload(parse_report_data("beef").unwrap()));
    let found = verify(&rig, "db", &evidence, json!({ "report_data": "beef" })).unwrap();
    assert_eq!(found["ear.status"], "contraindicated");
    assert_eq!(found["ear.appraisal-policy-id"], "default/secret/db");
    assert!(found.pointer(SAMPLE_CLAIM).is_some() && found.pointer(KEY_CLAIM).is_none());
    assert_error(verify(&rig, "db", &evidence, json!({ "report_data": "f00d" })), "[report-data]");
    assert_error(verify(&rig, "db", &evidence, json!({})), "[no-challenge]");
    assert_error(
        verify(&rig, "db", &evidence, json!({ "report_data": "beef", "status": 0 })),
        "[no-receipt]",
    );
    assert_error(verify(&rig, "other", &evidence, json!({ "report_data": "beef" })), "no such policy");
    assert_error(verify(&rig, &Guest::new().policy(), &evidence, json!({})), "a secret's name is");
}

#[test]
fn a_token_says_what_l1_booted_if_the_evidence_does() {
    let rig = Rig::start();
    let nonce = parse_report_data("beef").unwrap();
    let events = Event::direct_boot([3; 32], "quiet", [4; 32]);
    let key = QuotingKey::from_seed(b"broker");
    let manifest = key.manifest();
    let quote = key.quote(&nonce, &pcrs(&events));
    let evidence = guest::anchor([1; 48], &nonce).with_tpm(Tpm {
        report: CHIP.sign(&CHIP.report([1; 48], anchor_report_data(&nonce, &manifest))),
        manifest,
        signature: key.sign(&quote),
        quote,
        pcrs: pcrs(&events),
        log: event_log(&events),
        command_line: Some("quiet".into()),
    });
    let pins =
        format!("kernels = '{}'\ninitrds = '{}'\ncommand_lines = 'quiet'", "03".repeat(32), "04".repeat(32));
    for (name, rules) in [("open", ""), ("pinned", &pins)] {
        rig.add(name, &(Policy::template(&[[1; 48]], None) + rules), None);
        let found = verify(&rig, name, &evidence, json!({ "report_data": "beef" })).unwrap();
        let boot = &found["ear.veraison.annotated-evidence"]["nested-svsm"]["boot"];
        assert_eq!(boot["command_line"], "quiet");
        assert_eq!(boot["pinned"], name == "pinned");
    }
}

#[test]
fn a_failed_runs_token_does_not_approve_it() {
    let rig = Rig::start();
    let [input, output, errors] = [Digester::default().finish(); 3];
    for (status, trust) in [(0, 2), (1, 32)] {
        let receipt = Receipt {
            challenge: [0; 64],
            input,
            output,
            errors,
            status,
            memory: 1,
            cpus: 1,
            unread: 0,
            ended_first: false,
        };
        let evidence = Guest::new().attest(Statement::Receipt(receipt));
        let found = verify(&rig, "db", &evidence, json!({ "report_data": "00", "status": status })).unwrap();
        assert_eq!(found["ear.trustworthiness-vector"]["executables"], trust);
        assert_eq!(
            found["ear.veraison.annotated-evidence"]["nested-svsm"]["statement"]["receipt"],
            json!(receipt)
        );
    }
}

#[test]
fn a_token_names_a_key_only_of_a_guest_that_may_have_a_secret() {
    let rig = Rig::start();
    let data = RuntimeData { nonce: "n".into(), tee_pubkey: KeyPair::generate().unwrap().public.offer() };
    let binding = kbs::binding(&data, "").unwrap();
    let ask = |policy, evidence| verify(&rig, policy, &evidence, json!({ "runtime_data": data }));
    let found = ask("db", Guest::new().attest(Statement::Key(binding))).unwrap();
    assert_eq!(found.pointer(KEY_CLAIM), Some(&json!(data.tee_pubkey)));
    assert_error(ask("db", Guest::new().attest(Statement::Workload(binding))), "[purpose]");
    rig.add("l1", &Policy::template(&[[1; 48]], None), None);
    assert_error(ask("l1", guest::anchor([1; 48], &binding)), "[secret-to-l1]");
    assert_error(rig.fetch("l1", &Guest::new()), "no such secret");

    let stranger = Guest::with(|guest| guest.app.network = true);
    for (policy, guest, has_key) in
        [("db", Guest::new(), true), ("db", stranger, false), ("none", Guest::new(), false)]
    {
        let attest = |binding| Ok(guest.attest(Statement::Key(binding)));
        let session =
            wire::block_on(async { rig.client().await?.introduce(Some(&name(policy)), attest).await });
        assert_eq!(appraisal(&session.unwrap().token).pointer(KEY_CLAIM).is_some(), has_key);
    }
    assert_eq!(rig.audit().iter().filter(|line| line["event"] == "token").count(), 2);
}

#[test]
fn a_real_report_gets_another_status_than_an_emulated_one() {
    let case = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data/reports/turin-v5-idblock");
    let Ok(report) = fs::read(case.join("report.bin")) else {
        return println!("SKIPPED: needs ../shared for evidence from real hardware");
    };
    let verifier = Verifier::new(SystemTime::now()).certificates(&fs::read(case.join("vcek.der")).unwrap());
    let rig = Rig::with(Limits::default(), verifier.unwrap());
    let evidence = Evidence::parse(&report).unwrap();
    rig.add("cloud", &(Policy::write(&Expected::like(&evidence), None) + "any_tcb = true"), None);
    let data = hex::encode(evidence.links()[0].data());
    let question =
        json!({ "policy": "cloud", "evidence": BASE64_STANDARD.encode(report), "report_data": data });
    let found = appraisal(rig.post("/verify", question).unwrap()["token"].as_str().unwrap());
    assert_eq!(found["ear.status"], "warning");
    assert_eq!(found["ear.trustworthiness-vector"]["hardware"], 2);
    assert!(found.pointer(SAMPLE_CLAIM).is_none());
}
