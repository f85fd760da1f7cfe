//! Callers who are slow, greedy or wrong do not keep the broker from the others.

use crate::guest::Guest;
use crate::rig::{Rig, SECRET, assert_error, name};
use base64::prelude::{BASE64_STANDARD, Engine};
use container_abi::Statement;
use serde_json::{Value, json};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;
use wire::kbs::{ATTEST, AUTH};

fn is_closed(mut stream: &TcpStream) -> bool {
    stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    stream
        .read_to_end(&mut Vec::new())
        .err()
        .is_none_or(|error| error.kind() == std::io::ErrorKind::ConnectionReset)
}

#[test]
fn silent_connections_lose_their_place_and_take_nobody_elses() {
    let rig = Rig::limited(|limits| limits.connections = 8);
    wire::block_on(async {
        let mut earlier = rig.client_at(2).await?;
        let silent = Vec::from_iter((0..40).map(|_| TcpStream::connect(rig.address).unwrap()));
        rig.client().await?.challenge(None).await?;
        assert!(is_closed(&silent[0]));
        earlier.challenge(None).await
    })
    .unwrap();
    assert_eq!(rig.fetch("db", &Guest::new()).unwrap(), SECRET);
}

#[test]
fn a_handshake_that_stalls_is_ended() {
    let rig = Rig::limited(|limits| limits.patience = Duration::from_millis(50));
    let mut stalled = TcpStream::connect(rig.address).unwrap();
    stalled.write_all(b"\x16\x03\x01\x02").unwrap();
    assert!(is_closed(&stalled));
}

#[test]
fn each_malformed_request_gets_its_reason() {
    let rig = Rig::start();
    let hello = |version, tee| json!({ "version": version, "tee": tee, "extra-params": "" }).to_string();
    let question = |evidence| json!({ "policy": "db", "evidence": evidence }).to_string();
    let nested = BASE64_STANDARD.encode(format!("version: 1 {}", "[a/sevsnp.Report]{".repeat(40_000)));
    for (path, body, reason) in [
        ("/verify", question(json!(nested)), "more than 200 `[`"),
        (AUTH, "{".into(), "cannot read the request"),
        (AUTH, format!(r#"{{"extra-params":{}"#, "[".repeat(100_000)), "recursion limit"),
        (AUTH, hello("0.1.0", "snp"), "it speaks version 0.4.0"),
        (AUTH, hello("0.4.0", "sample"), "for sample"),
        (ATTEST, "{}".into(), "challenge is unknown"),
        ("/verify", question(json!("\u{1b}[2J")), "cannot read the evidence"),
        ("/verify", question(json!([1])), "cannot read the evidence"),
        ("/verify", json!({ "policy": "../keys", "evidence": "" }).to_string(), "a secret's name is"),
        ("/kbs/v0/resource/default/secret/db", "mine".into(), "no such path"),
    ] {
        assert_error(rig.post(path, body), reason);
    }
    let climbing = "/kbs/v0/resource/../../keys";
    assert_error(wire::block_on(async { rig.client().await?.ask::<Value>(climbing, None).await }), "name is");
    // The broker may close the connection before all of it is sent.
    assert!(rig.post(AUTH, " ".repeat(2 << 20)).is_err());
    let mut plain = TcpStream::connect(rig.address).unwrap();
    plain.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert!(is_closed(&plain));

    assert_eq!(rig.fetch("db", &Guest::new()).unwrap(), SECRET);
    assert!(rig.audit().iter().filter(|line| line["event"] == "refusal").count() >= 10);
}

#[test]
fn a_caller_over_its_rate_is_turned_away_and_another_is_not() {
    let rig = Rig::limited(|limits| limits.rate = 2);
    wire::block_on(async {
        let mut greedy = rig.client().await?;
        let mut answers = Vec::new();
        for _ in 0..100 {
            answers.push(greedy.challenge(None).await);
        }
        assert_error(answers.into_iter().find(Result::is_err).unwrap(), "too many requests in a second");
        rig.client_at(2).await?.challenge(None).await
    })
    .unwrap();
}

#[test]
fn refusals_cannot_fill_the_log_and_stop_no_release() {
    let rig = Rig::limited(|limits| limits.refusals = 3);
    let evidence: Value = Guest::new().attest(Statement::Workload([0; 64])).to_json().parse().unwrap();
    for _ in 0..20 {
        assert_error(rig.post(AUTH, "?"), "cannot read the request");
        rig.post("/verify", json!({ "policy": "db", "evidence": evidence, "report_data": "00" })).unwrap();
    }
    let marks = rig.audit().into_iter().map(|line| line["last"].clone());
    assert_eq!(Value::from_iter(marks), json!([false, false, false, true]));
    assert_eq!(rig.fetch("db", &Guest::new()).unwrap(), SECRET);
}

#[test]
fn a_caller_with_many_sessions_ends_its_own() {
    let rig = Rig::limited(|limits| limits.sessions = 50_000);
    wire::block_on(async {
        let introduce = async |host| {
            let attest = |binding| Ok(Guest::new().attest(Statement::Key(binding)));
            rig.client_at(host).await?.introduce(None, attest).await
        };
        let mut modest = introduce(2).await?;
        let mut first = introduce(3).await?;
        for _ in 0..20 {
            introduce(3).await?;
        }
        assert_error(first.secret(&name("db")).await, "session is unknown");
        modest.secret(&name("db")).await
    })
    .unwrap();
}
