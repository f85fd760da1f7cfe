//! Any request gets an answer or a reason, and no secret.

use crate::guest::Guest;
use crate::rig::{Rig, SECRET};
use anyhow::Result;
use container_abi::Statement;
use serde_json::{Value, json};
use wire::jwe::KeyPair;
use wire::kbs::{ATTEST, AUTH, Client, RESOURCE, VERSION};

/// In an attestation, it stands for the nonce of a fresh challenge.
const NONCE: &str = "<nonce>";

/// No stored request can have evidence over a fresh nonce, so these are as far as one can come.
const LAST_CHECKS: [&str; 2] = ["not over this nonce", "session is unknown"];

/// The first byte says which request the others are.
async fn send(client: &mut Client, input: &[u8]) -> Result<Value> {
    let (kind, rest) = input.split_first().unwrap_or((&0, &[]));
    match kind % 4 {
        0 => client.ask(AUTH, Some(rest.into())).await,
        1 => {
            let body = String::from_utf8_lossy(rest).replace(NONCE, &client.challenge(None).await?);
            client.ask(ATTEST, Some(body.into())).await
        }
        2 => client.ask("/verify", Some(rest.into())).await,
        _ => {
            let in_path = rest.iter().filter(|byte| byte.is_ascii_alphanumeric() || b"/._-%?".contains(byte));
            client
                .ask(
                    &format!(
                        "{RESOURCE}{}",
                        String::from_iter(in_path.take(1000).map(|&byte| char::from(byte)))
                    ),
                    None,
                )
                .await
        }
    }
}

#[test]
fn fuzz_broker() {
    let rig = Rig::limited(|limits| limits.rate = u32::MAX);
    let evidence: Value =
        serde_json::from_str(&Guest::new().attest(Statement::Workload([0; 64])).to_json()).unwrap();
    let data = json!({ "nonce": NONCE, "tee-pubkey": KeyPair::generate().unwrap().public.offer() });
    let bodies = [
        json!({ "version": VERSION, "tee": "snp", "extra-params": { "policy": "db" } }).to_string(),
        json!({ "runtime-data": data, "tee-evidence": { "primary_evidence": evidence, "additional_evidence": "" } }).to_string(),
        json!({ "policy": "db", "evidence": evidence, "report_data": "00" }).to_string(),
        "default/secret/db".into(),
    ];
    let seeds = Vec::from_iter((0..).zip(bodies).map(|(kind, body)| [&[kind], body.as_bytes()].concat()));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut client = runtime.block_on(rig.client()).unwrap();
    fuzzing::files(&seeds, |input| {
        let answer = runtime.block_on(send(&mut client, input)).map_err(|error| format!("{error:#}"));
        assert!(!format!("{answer:?}").contains(SECRET));
        // After a panic there is no answer at all.
        assert!(
            answer.as_ref().err().is_none_or(|error| error.starts_with("the broker refuses")),
            "{answer:?}"
        );
        answer.err().is_none_or(|error| LAST_CHECKS.iter().any(|check| error.contains(check)))
    });
}
