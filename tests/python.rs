//! The Python package, installed outside the checkout. The tests themselves are in `attest/python/tests`.

use crate::harness::attest::{CHIP, RSA_BITS, SEED, with_quote};
use crate::harness::python::{Tools, crates};
use crate::harness::{Finished, Folder, NSVSM};
use container_abi::{Digester, Initdata, Receipt, Statement};
use nsvsm_attest::{
    AttestationReport, Choices, Evidence, Expected, LinkKind, Policy, levels_of_evidence, parse_report_data,
};
use serde_json::json;
use snp_abi::report::{GuestPolicy, PlatformInfo, TcbVersion};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use test_ca::{Authority, Boot};

const SVSM: [u8; 48] = [0x51; 48];
const GUEST: [u8; 48] = [0x62; 48];
const NONCE: [u8; 64] = [0x73; 64];

fn checkout(path: &str) -> PathBuf {
    artifacts::source_root().unwrap().join(path)
}

#[track_caller]
fn run_tests(folder: &Folder, modules: &[&str]) {
    let mut python = folder.command(folder.path("venv/bin/python"));
    python.args(["-B", "-W", "error", "-m", "unittest"]).args(modules);
    python.env("PYTHONPATH", checkout("attest/python/tests")).env("NSVSM", NSVSM);
    let run = Finished::from(python.output().unwrap()).exits(0);
    assert!(!run.stderr.contains("Ran 0 tests"));
}

/// No two of its fields are alike.
fn report(report_data: [u8; 64]) -> Evidence {
    let tcb = |svn| TcbVersion { bytes: [svn; 8] };
    let mut report = AttestationReport {
        guest_svn: 9,
        platform_info: PlatformInfo::TSME,
        host_data: [1; 32],
        family_id: [2; 16],
        image_id: [3; 16],
        id_key_digest: [4; 48],
        author_key_digest: [5; 48],
        report_id: [6; 32],
        committed_tcb: tcb(101),
        launch_tcb: tcb(102),
        current_tcb: tcb(103),
        ..CHIP.report(GUEST, report_data)
    };
    report.policy |= GuestPolicy::DEBUG;
    Evidence::report(&CHIP.sign(&report), CHIP.certificates())
}

fn app() -> Initdata {
    let description = json!({
        "version": 1,
        "image": { "digest": "sha256:d1" },
        "root": { "hash": "07".repeat(32), "blocks": 3 },
        "process": {
            "args": ["tr", "a-z", "A-Z"], "env": { "LANG": "C" }, "user": { "uid": 1, "gid": 2, "groups": [3] },
            "workdir": "/", "stop_signal": 15, "no_new_privileges": false,
        },
        "stdin": true, "ports": [80, 443], "tls_ports": [443], "network": false, "scratch": 16 << 20,
        "secrets": { "broker_key": "08".repeat(32), "names": ["token"], "logs": false },
    });
    Initdata::new(&serde_json::from_value(description).unwrap()).unwrap()
}

fn receipt(challenge: [u8; 64]) -> Statement {
    let stream = |text: &str| {
        let mut digester = Digester::default();
        digester.update(text.as_bytes());
        digester.finish()
    };
    Statement::Receipt(Receipt {
        challenge,
        input: stream(&"abc".repeat(100_000)),
        output: stream("ABC"),
        errors: stream("oh"),
        status: 3,
        memory: 256 << 20,
        cpus: 2,
        unread: 1,
        ended_first: true,
    })
}

fn container(statement: Statement) -> Evidence {
    let boot = Boot::from_seed(SEED);
    let anchor = CHIP.sign(&boot.anchor_report(&CHIP, SVSM, &NONCE));
    let mut guest = boot.guest_report(&CHIP, GUEST, statement.report_data());
    guest.host_data = app().host_data();
    Evidence::anchor(&anchor, &NONCE, boot.manifest(), CHIP.certificates())
        .with_vmpl_guest(&boot.sign(&guest))
        .with_container(&app(), statement)
}

fn policy(host_data: Option<[u8; 32]>) -> String {
    let mut leaf = Expected::new(LinkKind::VmplGuest, GUEST);
    leaf.container = true;
    leaf.host_data = host_data;
    Policy::write(&[Expected::new(LinkKind::Anchor, SVSM), leaf], None)
}

#[test]
fn the_wheel_verifies_emulated_evidence_and_has_types() {
    let Some(tools) = Tools::find() else { return };
    let folder = Folder::new();
    tools.install(&folder);
    let challenge = parse_report_data("beef").unwrap();
    folder.write("report.json", report(challenge).to_json());
    folder.write("workload.json", container(Statement::Workload(challenge)).to_json());
    folder.write("receipt.json", container(receipt(challenge)).to_json());
    folder.write("policy.toml", policy(Some(app().host_data())));
    let quoted = with_quote(container(Statement::Workload(challenge)), [3; 32], "quiet", [4; 32]);
    let levels = levels_of_evidence(&quoted, Choices::default()).unwrap();
    folder.write("quoted.json", quoted.to_json());
    folder.write("boot.toml", Policy::write(&levels, None));
    folder.write("any-app.toml", policy(None));
    folder.write("root.pem", CHIP.root_pem());
    let root = Authority::root("TEST-ARK-Milan", RSA_BITS, SEED);
    folder.write("empty.crl", root.revocation_list(&[], 0..2_400_000_000));
    folder.write("revoking.crl", root.revocation_list(&[0x1_0001], 0..2_400_000_000));
    run_tests(&folder, &["test_emulated", "test_mistakes"]);

    // Mypy finds the package only in the environment, and only if the wheel has its marker and its stub.
    let mut mypy = folder.command(&tools.0);
    mypy.args("-m mypy --strict --python-executable venv/bin/python --cache-dir".split(' '));
    mypy.arg(concat!(env!("CARGO_TARGET_TMPDIR"), "/mypy")).arg(checkout("attest/python/tests"));
    Finished::from(mypy.output().unwrap()).exits(0);
}

#[test]
fn the_wheel_verifies_real_reports() {
    let data = checkout("../shared/data");
    if !data.exists() {
        return println!("SKIPPED: needs ../shared for the reports of real hardware");
    }
    let Some(tools) = Tools::find() else { return };
    let folder = Folder::new();
    tools.install(&folder);
    symlink(data, folder.path("data")).unwrap();
    run_tests(&folder, &["test_real"]);
}

#[test]
fn the_wheel_has_no_network_code() {
    let crates = crates();
    let has = |name| crates.lines().any(|line| line.split(' ').next() == Some(name));
    assert_eq!(["nsvsm-attest", "ureq", "rustls"].map(has), [true, false, false]);
}
