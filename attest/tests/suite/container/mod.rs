//! A container's evidence: an app, a run of it, and chains for both kinds of guest.

mod keys;
mod output;
mod verdicts;

use crate::fixture::*;
use container_abi::{
    Description, Digester, Image, Initdata, Process, Receipt, Root, Statement, Stream, User,
};
use nsvsm_attest::{AttestationReport, Check, Evidence, Expected, LinkKind, Policy};
use serde_json::Value;
use snp_abi::keyed::bind_parent;

const KINDS: [LinkKind; 2] = [LinkKind::VmplGuest, LinkKind::KeyedGuest];

fn app_with(change: impl FnOnce(&mut Description)) -> Initdata {
    let digest = |byte: &str| Some(format!("sha256:{}", byte.repeat(32)));
    let mut description = Description {
        version: Description::VERSION,
        image: Image { digest: digest("d1"), id: digest("1d") },
        root: Root { hash: [7; 32], blocks: 3 },
        process: Process {
            args: vec!["tr".into(), "a-z".into(), "A-Z".into()],
            env: [("LANG".into(), "C".into()), ("PATH".into(), "/bin".into())].into(),
            user: User::default(),
            workdir: "/".into(),
            stop_signal: 15,
            no_new_privileges: false,
        },
        stdin: true,
        ports: [].into(),
        network: false,
        scratch: None,
        tls_ports: [].into(),
        secrets: None,
    };
    change(&mut description);
    Initdata::new(&description).unwrap()
}

fn app() -> Initdata {
    app_with(|_| {})
}

fn stream(text: &str) -> Stream {
    let mut digester = Digester::default();
    digester.update(text.as_bytes());
    digester.finish()
}

fn receipt_with(change: impl FnOnce(&mut Receipt)) -> Statement {
    let mut receipt = Receipt {
        challenge: NONCE,
        input: stream("abc"),
        output: stream("ABC"),
        errors: stream(""),
        status: 0,
        memory: 256 << 20,
        cpus: 2,
        unread: 0,
        ended_first: false,
    };
    change(&mut receipt);
    Statement::Receipt(receipt)
}

fn receipt() -> Statement {
    receipt_with(|_| {})
}

fn anchor() -> Evidence {
    let report = CHIP.sign(&BOOT.anchor_report(&CHIP, SVSM, &[0; 64]));
    Evidence::anchor(&report, &[0; 64], BOOT.manifest(), CHIP.certificates())
}

/// The links alone, of a guest that was launched for `app` and attests `statement`.
fn links(kind: LinkKind, app: &Initdata, statement: Statement) -> Evidence {
    let data = statement.report_data();
    let host_data = app.host_data();
    if kind == LinkKind::VmplGuest {
        let report = AttestationReport { host_data, ..BOOT.guest_report(&CHIP, GUEST, data) };
        return anchor().with_vmpl_guest(&BOOT.sign(&report));
    }
    let report = AttestationReport { host_data, ..CHIP.report(GUEST, bind_parent(BOOT.public_key(), &data)) };
    let own = Evidence::report(&CHIP.sign(&report), Vec::new());
    anchor().with_keyed_guest(&own.links()[0], &BOOT.endorse(&report), &data)
}

fn evidence(kind: LinkKind, app: &Initdata, statement: Statement) -> Evidence {
    links(kind, app, statement).with_container(app, statement)
}

/// Pins both measurements and the app, and has no challenge.
fn policy_text(kind: LinkKind, app: &Initdata) -> String {
    let mut leaf = Expected::new(kind, GUEST);
    leaf.container = true;
    leaf.host_data = Some(app.host_data());
    Policy::write(&[Expected::new(LinkKind::Anchor, SVSM), leaf], None)
}

fn challenging(text: &str) -> Policy {
    Policy::parse(text.as_bytes()).unwrap().expect_report_data(NONCE)
}

fn for_workload(kind: LinkKind) -> Policy {
    challenging(&policy_text(kind, &app()))
}

fn for_receipt(kind: LinkKind) -> Policy {
    for_workload(kind).expect_input(stream("abc")).expect_output(stream("ABC")).expect_errors(stream(""))
}

/// The failures of `evidence` after a trip through its file.
fn verdict(evidence: &Evidence, policy: &Policy) -> Vec<Check> {
    failed(verifier().verify(&Evidence::parse(evidence.to_json().as_bytes()).unwrap(), policy))
}

fn file(evidence: &Evidence) -> Value {
    serde_json::from_str(&evidence.to_json()).unwrap()
}
