//! Whose key may be given a secret, and whose may end a channel.

use super::*;
use container_abi::{Channel, Secrets};
use nsvsm_attest::describe;
use snp_abi::report::GuestPolicy;

const TLS_KEY: [u8; 32] = [9; 32];

fn quiet_app() -> Initdata {
    app_with(|app| {
        app.stdin = false;
        app.secrets =
            Some(Secrets { broker_key: [8; 32], names: ["db".parse().unwrap()].into(), logs: false });
    })
}

fn for_key(text: &str) -> Policy {
    Policy::parse(text.as_bytes()).unwrap().expect_key(NONCE)
}

fn channel(port: u16) -> Statement {
    Statement::Channel(Channel { challenge: NONCE, key: TLS_KEY, port })
}

#[test]
fn no_statement_stands_in_for_one_of_inits_keys() {
    let app = quiet_app();
    for kind in KINDS {
        let text = policy_text(kind, &app);
        let judged = |statement, policy: &Policy| verdict(&evidence(kind, &app, statement), policy);
        assert_eq!(judged(Statement::Key(NONCE), &for_key(&text)), []);
        assert_eq!(judged(Statement::Key([1; 64]), &for_key(&text)), [Check::ReportData]);
        for other in [Statement::Workload(NONCE), receipt(), channel(80)] {
            assert_eq!(judged(other, &for_key(&text)), [Check::Purpose]);
        }
        for other in [Statement::Workload(NONCE), receipt(), Statement::Key(NONCE)] {
            assert_eq!(
                judged(other, &challenging(&text).expect_channel(TLS_KEY, Some(80))),
                [Check::Purpose]
            );
        }
        for own in [Statement::Key(NONCE), channel(80)] {
            assert_eq!(judged(own, &challenging(&text)), [Check::Purpose]);
        }
        let relabelled =
            links(kind, &app, Statement::Workload(NONCE)).with_container(&app, Statement::Key(NONCE));
        assert_eq!(verdict(&relabelled, &for_key(&text)), [Check::StatementBinding]);
    }
}

#[test]
fn a_refusal_names_the_kind_of_statement_that_was_demanded() {
    let app = quiet_app();
    let policy = for_key(&policy_text(LinkKind::VmplGuest, &app));
    let refusal = verifier().verify(&evidence(LinkKind::VmplGuest, &app, receipt()), &policy).unwrap_err();
    let [failure] = refusal.failures() else { panic!("{refusal}") };
    assert_eq!((failure.expected.as_str(), failure.found.as_str()), ("init's key for secrets", "a receipt"));
}

#[test]
fn a_second_kind_of_demand_does_not_replace_the_first() {
    let app = quiet_app();
    let text = policy_text(LinkKind::VmplGuest, &app);
    let for_both = [
        for_key(&text).expect_status(0),
        for_key(&text).expect_channel(TLS_KEY, Some(80)),
        challenging(&text).expect_status(0).expect_key(NONCE),
    ];
    for policy in for_both {
        for statement in [Statement::Key(NONCE), receipt(), channel(80)] {
            assert_eq!(verdict(&evidence(LinkKind::VmplGuest, &app, statement), &policy), [Check::Purpose]);
        }
    }
    assert_eq!(verdict(&chain(), &chain_policy().expect_status(0).expect_key(NONCE)), [Check::Purpose]);
}

#[test]
fn an_app_that_l1_feeds_gets_a_secret_only_if_the_policy_names_that() {
    let text = policy_text(LinkKind::VmplGuest, &app());
    let asking = evidence(LinkKind::VmplGuest, &app(), Statement::Key(NONCE));
    assert_eq!(verdict(&asking, &for_key(&text)), [Check::Stdin]);
    assert_eq!(verdict(&asking, &for_key(&text).allow_stdin()), []);
    assert_eq!(verdict(&asking, &for_key(&(text + "allow_stdin = true"))), []);
}

#[test]
fn no_policy_gives_a_secret_to_l1_or_to_a_guest_that_l1_can_read() {
    let svsm = format!("version = 1\n[[level]]\nmeasurements = '{}'\n", hex::encode(SVSM));
    let trusting = "trust_guest_key = true\n";
    let report = CHIP.sign(&BOOT.anchor_report(&CHIP, SVSM, &NONCE));
    let anchor = Evidence::anchor(&report, &NONCE, BOOT.manifest(), CHIP.certificates());
    let at_vmpl1 = report_with(|report| {
        report.measurement = SVSM;
        report.vmpl = 1;
    });
    for of_l1 in [anchor, at_vmpl1] {
        assert_eq!(verdict(&of_l1, &for_key(&format!("{svsm}{trusting}"))), [Check::SecretToL1]);
    }

    let named = Policy::template(&[SVSM, GUEST], None);
    assert_eq!(verdict(&chain(), &for_key(&named)), [Check::GuestKey]);
    assert_eq!(verdict(&chain(), &for_key(&format!("{named}{trusting}"))), []);
    let debug = chain_with(|_, guest| guest.policy |= GuestPolicy::DEBUG);
    assert_eq!(verdict(&debug, &for_key(&format!("{named}{trusting}"))), [Check::Debug]);
    assert_eq!(
        verdict(&debug, &for_key(&format!("{named}{trusting}allow_debug = true"))),
        [Check::SecretWaiver]
    );
    let movable = chain_with(|_, guest| guest.policy |= GuestPolicy::MIGRATION_AGENT);
    let lax = for_key(&format!("{named}{trusting}allow_migration_agent = true"));
    assert_eq!(verdict(&movable, &lax), [Check::SecretWaiver]);
    let anybody = format!("{svsm}[[level]]\n{trusting}any_measurement = true");
    assert_eq!(verdict(&chain(), &for_key(&anybody)), [Check::SecretWaiver]);
    let any_app = for_key(&format!("{named}container = true\nany_host_data = true"));
    let asking = evidence(LinkKind::VmplGuest, &quiet_app(), Statement::Key(NONCE));
    assert_eq!(verdict(&asking, &any_app), [Check::SecretWaiver]);
}

#[test]
fn a_policy_that_cannot_guard_a_secret_says_so_beforehand() {
    let text = policy_text(LinkKind::VmplGuest, &quiet_app());
    let checked = |text: &str| Policy::parse(text.as_bytes()).unwrap().check_for_secrets();
    assert_eq!(checked(&text), Ok(()));
    assert_error(checked("version = 1"), "names no guest");
    assert_error(checked(&format!("{text}allow_debug = true")), "`allow_debug`");
    assert_error(checked(&format!("{text}report_data = '01'")), "pins a challenge");
    assert_error(checked(&Policy::template(&[SVSM, GUEST], None)), "trust_guest_key");
}

#[test]
fn a_channel_needs_the_guests_key_and_the_port_that_was_meant() {
    for (ports, key, port, failures) in [
        (&[80][..], TLS_KEY, None, &[][..]),
        (&[80], [1; 32], None, &[Check::ChannelKey]),
        (&[80], TLS_KEY, Some(81), &[Check::ChannelPort]),
        (&[80, 81], TLS_KEY, None, &[Check::ChannelPort]),
        (&[80, 81], TLS_KEY, Some(80), &[]),
    ] {
        let app = app_with(|app| {
            app.ports.extend(ports);
            app.tls_ports.extend(ports);
        });
        let policy = challenging(&policy_text(LinkKind::VmplGuest, &app)).expect_channel(key, port);
        assert_eq!(verdict(&evidence(LinkKind::VmplGuest, &app, channel(80)), &policy), failures);
    }
    assert_eq!(verdict(&chain(), &chain_policy().expect_channel(TLS_KEY, None)), [Check::Purpose]);
}

#[test]
fn the_description_of_an_app_with_secrets_shows_l1_no_output() {
    let text = describe(&quiet_app());
    assert!(text.contains("secrets      db\nbroker's key 0808"), "{text}");
    assert!(!text.contains("standard output"), "{text}");
}
