//! Who gets a secret, and who does not.

use crate::guest::{self, CHIP, Guest};
use crate::rig::{Rig, SECRET, assert_error, name};
use broker::Limits;
use container_abi::{Secrets, Statement};
use kbs_types::{Response, RuntimeData};
use nsvsm_attest::Verifier;
use serde_json::json;
use snp_abi::report::GuestPolicy;
use std::fs;
use std::time::{Duration, SystemTime};
use wire::jwe::KeyPair;
use wire::kbs::{self, Client};

const DB: &str = "/kbs/v0/resource/default/secret/db";

fn offer(nonce: &str) -> RuntimeData {
    RuntimeData { nonce: nonce.into(), tee_pubkey: KeyPair::generate().unwrap().public.offer() }
}

#[test]
fn each_secret_goes_to_the_app_of_its_own_policy_and_the_log_says_so() {
    let rig = Rig::start();
    let other = Guest::with(|guest| guest.app.process.args.push("--other".into()));
    let largest = "x".repeat(Secrets::MAX_SIZE);
    rig.add("team/key/1", &other.policy(), Some(largest.as_bytes()));
    assert_eq!(rig.fetch("db", &Guest::new()).unwrap(), SECRET);
    assert!(rig.fetch("team/key/1", &other).unwrap() == largest);
    assert_error(rig.fetch("team/key/1", &Guest::new()), "[host-data]");
    rig.store.remove(&name("db")).unwrap();
    assert_error(rig.fetch("db", &Guest::new()), "no such secret");

    let log = rig.audit();
    let summary = Vec::from_iter(log.iter().map(|line| json!([line["event"], line["name"], line["codes"]])));
    let expected = json!([
        ["release", "default/secret/db", null],
        ["release", "team/key/1", null],
        ["refusal", "team/key/1", ["host-data"]],
        ["refusal", "default/secret/db", []],
    ]);
    assert_eq!(json!(summary), expected);
    assert_eq!(log[0]["guest"]["emulated"], true);
    assert!(Guest::new().policy().contains(log[0]["guest"]["levels"][1]["host_data"].as_str().unwrap()));
}

#[test]
fn no_secret_goes_to_another_image_argument_list_or_svsm_or_to_a_debug_guest() {
    let rig = Rig::start();
    for (guest, reason) in [
        (Guest::with(|guest| guest.app.root.hash[0] ^= 1), "link 1: the host data is not an expected one"),
        (Guest::with(|guest| guest.app.process.args.push("-x".into())), "[host-data]"),
        (Guest::with(|guest| guest.app.secrets.as_mut().unwrap().logs = true), "[host-data]"),
        (
            Guest::with(|guest| guest.parent = guest::anchor([9; 48], &[0; 64])),
            "link 0: the launch measurement",
        ),
        (Guest::with(|guest| guest.flags = GuestPolicy::DEBUG), "[debug]"),
    ] {
        assert_error(rig.fetch("db", &guest), reason);
    }
    assert_error(rig.fetch_with("db", |binding| guest::anchor([1; 48], &binding)), "[secret-to-l1]");
    assert_error(
        rig.fetch_with("db", |binding| Guest::new().attest(Statement::Workload(binding))),
        "[purpose]",
    );
    assert!(rig.audit().iter().all(|line| line["event"] != "release"));
}

#[test]
fn a_refusal_shows_the_guest_no_value_of_the_policy() {
    let rig = Rig::start();
    let expected = hex::encode(Guest::new().attest(Statement::Key([0; 64])).links()[1].report().host_data);
    let error = rig.fetch("db", &Guest::with(|guest| guest.app.network = true)).unwrap_err();
    assert!(!format!("{error:#}").contains(&expected));
    assert!(rig.audit().last().unwrap()["cause"].as_str().unwrap().contains(&expected));
}

#[test]
fn an_app_with_input_needs_a_policy_that_allows_it() {
    let rig = Rig::start();
    let fed = Guest::with(|guest| guest.app.stdin = true);
    rig.add("db", &fed.policy(), Some(SECRET.as_bytes()));
    assert_error(rig.fetch("db", &fed), "[stdin]");
    rig.add("db", &(fed.policy() + "allow_stdin = true"), Some(SECRET.as_bytes()));
    assert_eq!(rig.fetch("db", &fed).unwrap(), SECRET);
}

#[test]
fn emulated_evidence_gets_nothing_unless_its_root_is_named() {
    let rig =
        Rig::with(Limits::default(), Verifier::new(SystemTime::now()).certificates(CHIP.ark_der()).unwrap());
    assert_error(rig.fetch("db", &Guest::new()), "[untrusted-root]");
}

#[test]
fn replayed_evidence_and_a_swapped_key_get_nothing() {
    let rig = Rig::start();
    wire::block_on(async {
        let mut first = rig.client().await?;
        let data = offer(&first.challenge(None).await?);
        let evidence = Guest::new().attest(Statement::Key(kbs::binding(&data, "")?));
        assert_error(first.ask::<Response>(DB, None).await, "session is unknown");
        first.attest(data.clone(), &evidence).await?;
        assert_error(first.attest(data.clone(), &evidence).await, "challenge is unknown, used or expired");

        let mut second = rig.client().await?;
        assert_error(second.attest(data.clone(), &evidence).await, "challenge is unknown");
        second.challenge(None).await?;
        assert_error(second.attest(data.clone(), &evidence).await, "nonce is not this challenge's");
        let nonce = second.challenge(None).await?;
        assert_error(second.attest(RuntimeData { nonce, ..data }, &evidence).await, "not over this nonce");

        // A relay has the guest answer a fresh challenge, and sends a key of its own with that.
        let honest = offer(&second.challenge(None).await?);
        let evidence = Guest::new().attest(Statement::Key(kbs::binding(&honest, "")?));
        assert_error(second.attest(offer(&honest.nonce), &evidence).await, "this nonce and this key");
        assert_error(second.attest(honest, &evidence).await, "used or expired");
        assert_error(second.ask::<Response>(DB, None).await, "session is unknown");
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_challenge_and_a_session_expire() {
    let rig = Rig::limited(|limits| limits.challenge_lifetime = Duration::ZERO);
    assert_error(rig.fetch("db", &Guest::new()), "challenge is unknown, used or expired");
    let rig = Rig::limited(|limits| limits.session_lifetime = Duration::ZERO);
    assert_error(rig.fetch("db", &Guest::new()), "session is unknown or expired");
}

#[test]
fn a_guest_tells_another_broker_nothing() {
    let own = Rig::start();
    let other = Rig::start();
    let connected = wire::block_on(async {
        Client::connect(tokio::net::TcpStream::connect(other.address).await?, &own.key).await
    });
    assert_error(connected, "this is another broker");
    assert!(other.audit().is_empty());
}

#[test]
fn no_secret_leaves_without_its_line_in_the_log() {
    let rig = Rig::start();
    wire::block_on(async {
        let attest = |binding| Ok(Guest::new().attest(Statement::Key(binding)));
        let mut session = rig.client().await?.introduce(None, attest).await?;
        fs::remove_file(rig.store.audit_file())?;
        std::os::unix::fs::symlink("/dev/full", rig.store.audit_file())?;
        assert_error(session.secret(&name("db")).await, "it has failed");
        fs::remove_file(rig.store.audit_file())?;
        assert_eq!(session.secret(&name("db")).await?, SECRET.as_bytes());
        Ok(())
    })
    .unwrap();
    assert_eq!(rig.audit()[0]["event"], "release");
}
