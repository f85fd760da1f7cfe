//! Outside code against the broker: a client on Python's TLS and jwcrypto, and Veraison's reader of tokens.

use crate::guest::Guest;
use crate::rig::{Rig, SECRET};
use container_abi::Statement;
use nsvsm_attest::parse_report_data;
use serde_json::{Value, json};
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

/// Runs `client.py`, and attests what it asks for.
fn python(rig: &Rig, job: &str) -> Option<Value> {
    let Some(python) = env::var_os("NSVSM_TEST_PYTHON") else {
        println!("SKIPPED: NSVSM_TEST_PYTHON names no Python with jwcrypto; scripts/test provides it");
        return None;
    };
    let mut command = Command::new(python);
    command
        .args(["-c", include_str!("client.py"), job, &rig.address.port().to_string()])
        .arg(rig.path("broker.pem"));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut result = Value::Null;
    for line in BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap) {
        match line.strip_prefix("attest ") {
            Some(binding) => {
                let evidence = Guest::new().attest(Statement::Key(parse_report_data(binding).unwrap()));
                child.stdin.take().unwrap().write_all(evidence.to_json().as_bytes()).unwrap();
            }
            None => result = serde_json::from_str(&line).unwrap(),
        }
    }
    assert!(child.wait().unwrap().success());
    Some(result)
}

#[test]
fn jwcrypto_opens_the_secret_and_verifies_the_token() {
    let rig = Rig::start();
    rig.add("default", &Guest::new().policy(), None);
    let Some(result) = python(&rig, "exchange") else { return };
    assert_eq!(result, json!({ "by_cookie": SECRET, "by_token": SECRET, "status": "contraindicated" }));
}

#[test]
fn slow_and_endless_requests_are_ended_while_another_is_served() {
    let rig = Rig::limited(|limits| limits.patience = Duration::from_secs(3));
    let Some(result) = python(&rig, "misbehave") else { return };
    let expected = json!({
        "slow head": "", "slow body": "408", "long head": "431", "large": "413", "endless": "413", "garbage": "400",
        "honest": "200",
    });
    assert_eq!(result, expected);
}

#[test]
fn veraison_reads_the_token_and_refuses_another_brokers() {
    let rig = Rig::start();
    let evidence = Guest::new().attest(Statement::Workload([7; 64]));
    let evidence: Value = serde_json::from_str(&evidence.to_json()).unwrap();
    let answer =
        rig.post("/verify", json!({ "policy": "db", "evidence": evidence, "report_data": "07".repeat(64) }));
    fs::write(rig.path("token"), answer.unwrap()["token"].as_str().unwrap()).unwrap();
    let judge = |keys: &Rig| {
        let token = fs::File::open(rig.path("token")).unwrap();
        Command::new("nsvsm-judge").arg("ear").arg(keys.path("jwks.json")).stdin(token).output()
    };
    let verdict = match judge(&rig) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return println!("SKIPPED: nsvsm-judge is not on the path; scripts/test provides it");
        }
        verdict => verdict.unwrap(),
    };
    assert_eq!(String::from_utf8_lossy(&verdict.stdout), "cpu0 contraindicated\n", "{verdict:?}");
    assert!(!judge(&Rig::start()).unwrap().status.success());
}
