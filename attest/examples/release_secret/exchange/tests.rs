//! Whom the service gives its secret to.

use super::*;
use container_abi::{Digester, Initdata, Receipt, Statement};
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;
use std::thread;
use test_ca::{Boot, Chip};

const SVSM: [u8; 48] = [1; 48];
const GUEST: [u8; 48] = [2; 48];

static CHIP: LazyLock<Chip> = LazyLock::new(|| Chip::from_seed(b"example", 2048));
static BOOT: LazyLock<Boot> = LazyLock::new(|| Boot::from_seed(b"example"));

fn anchor(nonce: &[u8; 64]) -> Evidence {
    let report = CHIP.sign(&BOOT.anchor_report(&CHIP, SVSM, nonce));
    Evidence::anchor(&report, nonce, BOOT.manifest(), CHIP.certificates())
}

fn chain(measurement: [u8; 48], data: &[u8; 64], flags: GuestPolicy) -> Evidence {
    let mut report = BOOT.guest_report(&CHIP, measurement, *data);
    report.policy |= flags;
    anchor(&[0; 64]).with_vmpl_guest(&BOOT.sign(&report))
}

/// The secret as the guest reads it, or the service's reason to keep it.
fn exchange(policy: &str, attest: impl FnOnce(&[u8; 64]) -> Evidence) -> String {
    let service = Service {
        verifier: Verifier::new(SystemTime::now()).trust_root(CHIP.ark_der()).unwrap(),
        policy: Policy::parse(policy.as_bytes()).unwrap(),
        secret: b"s3cret".into(),
    };
    let (near, mut far) = UnixStream::pair().unwrap();
    thread::scope(|scope| {
        let served = scope.spawn(|| service.release(&mut { near }));
        match ask(&mut far, |data| Ok(attest(data))) {
            Ok(secret) => String::from_utf8(secret).unwrap(),
            Err(_) => served.join().unwrap().unwrap_err().to_string(),
        }
    })
}

#[test]
fn only_the_expected_nested_guest_gets_the_secret() {
    let policy = Policy::template(&[SVSM, GUEST], None);
    let none = GuestPolicy::empty();
    assert_eq!(exchange(&policy, |data| chain(GUEST, data, none)), "s3cret");
    assert!(exchange(&policy, |data| chain([3; 48], data, none)).contains("[measurement]"));
    assert!(exchange(&policy, |_| chain(GUEST, &[4; 64], none)).contains("[report-data]"));
    assert!(exchange(&policy, |data| chain(GUEST, data, GuestPolicy::DEBUG)).contains("[debug]"));
}

#[test]
fn no_policy_gives_it_to_l1_or_to_a_guest_that_l1_can_read() {
    let svsm = format!("version = 1\n[[level]]\nmeasurements = '{}'\n", hex::encode(SVSM));
    let lax = format!("{svsm}[[level]]\nany_measurement = true\nallow_debug = true");
    assert!(exchange(&lax, |data| chain(GUEST, data, GuestPolicy::DEBUG)).contains("it allows debugging"));
    assert!(exchange(&lax, |data| chain(GUEST, data, GuestPolicy::empty())).contains("any software"));
    assert!(exchange(&svsm, anchor).contains("whatever L1 asks"));
    let of_l1 = |data: &[u8; 64]| {
        let mut report = CHIP.report(SVSM, *data);
        report.vmpl = 1;
        Evidence::report(&CHIP.sign(&report), CHIP.certificates())
    };
    assert!(exchange(&svsm, of_l1).contains("L1 or the host asked"));
}

#[test]
fn only_a_named_apps_workload_gets_it_and_a_receipt_never_does() {
    let text = include_str!("../../../../guests/container-abi/src/initdata-v1.toml");
    let app = Initdata::parse(text.into()).unwrap();
    let container = |statement: Statement| {
        let mut report = BOOT.guest_report(&CHIP, GUEST, statement.report_data());
        report.host_data = app.host_data();
        anchor(&[0; 64]).with_vmpl_guest(&BOOT.sign(&report)).with_container(&app, statement)
    };
    let workload = |data: &[u8; 64]| container(Statement::Workload(*data));
    let receipt = |&challenge: &[u8; 64]| {
        let [input, output, errors] = [Digester::default().finish(); 3];
        let receipt = Receipt {
            challenge,
            input,
            output,
            errors,
            status: 0,
            memory: 1 << 28,
            cpus: 1,
            unread: 0,
            ended_first: false,
        };
        container(Statement::Receipt(receipt))
    };
    let guest = Policy::template(&[SVSM, GUEST], None) + "container = true\n";
    let named = format!("{guest}host_data = '{}'", hex::encode(app.host_data()));
    assert_eq!(exchange(&named, workload), "s3cret");
    assert!(exchange(&named, receipt).contains("[unexpected-receipt]"));
    assert!(exchange(&(guest + "any_host_data = true"), workload).contains("anybody's app"));
}
