//! The digest in the emulator's reports, against `image measure` and sev-snp-measure.

use crate::harness::NSVSM;
use crate::harness::attest::CHIP;
use crate::harness::ovmf::{Judge, Spread};
use snp_abi::message::{HEADER_SIZE, Message, MessageType, ReportRequest, ReportResponse};
use snp_abi::report::AttestationReport;
use std::io::{Read, Write};
use std::process::Stdio;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// Boots `tiny.fd`, and does the cryptography of its one guest request.
fn report_of(judge: &Judge, options: &str) -> AttestationReport {
    let line = format!(
        "-enable-kvm -m 256M -display none -monitor none -serial stdio -nic none -bios tiny.fd \
         -machine q35,confidential-guest-support=sev0 {options}"
    );
    let mut command = judge.folder.command("timeout");
    command.env("NSVSM_CHIP", "chip");
    command.args(["-s", "KILL", "120", NSVSM, "qemu"]).args(shell_words::split(&line).unwrap());
    let mut qemu =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();

    let mut key = [0; 32];
    let mut message = Message::new_zeroed();
    let mut talk = || {
        qemu.stdout.as_mut().unwrap().read_exact(&mut key)?;
        message.seal(&key, 0, 1, MessageType::REPORT_REQUEST, ReportRequest::default().as_bytes()).unwrap();
        qemu.stdin.as_mut().unwrap().write_all(message.used_bytes())?;
        let response = &mut message.as_mut_bytes()[..HEADER_SIZE + size_of::<ReportResponse>()];
        qemu.stdout.as_mut().unwrap().read_exact(response)
    };
    let talked = talk();
    let ending = String::from_utf8_lossy(&qemu.wait_with_output().unwrap().stderr).into_owned();
    assert!(talked.is_ok() && ending.contains("asked to be terminated"), "{options}: {ending}");
    ReportResponse::read_from_bytes(message.open(&key).unwrap()).unwrap().report
}

#[test]
fn over_a_spread_of_launch_lines_the_report_has_the_predicted_digest() {
    let Some(judge) = Judge::new() else { return };
    judge.folder.write("chip", CHIP.save());
    let mut spread = Spread::new(2);
    let models = ["EPYC-v4", "EPYC-Milan-v2", "EPYC-Genoa", "EPYC-Turin"];
    for model in models.iter().cycle().take(8) {
        let vcpus = spread.pick(&[1, 2, 3, 4]);
        let boot = spread.boot();
        let hashes = if boot.is_empty() { "" } else { ",kernel-hashes=on" };
        let (swap, features) = spread.pick(&[("", "0x1"), (",debug-swap=on", "0x21")]);
        let object = format!("-object sev-snp-guest,id=sev0,cbitpos=51,reduced-phys-bits=1{hashes}{swap}");
        let report =
            report_of(&judge, &format!("{object} -cpu {model} -smp {vcpus} {}", boot.replace("--", "-")));

        let line = format!("tiny.fd --vcpus {vcpus} --vcpu-type {model} --guest-features {features} {boot}");
        let digest = hex::encode(report.measurement);
        assert_eq!(digest, judge.digest(&line), "{line}");
        assert_eq!(digest, judge.nsvsm(&format!("image measure {line}")).exits(0).stdout.trim(), "{line}");
    }
}
