//! `nsvsm attest`, with a test chip's report and a key service for it.

use super::{Finished, Folder, NSVSM};
use nsvsm_attest::{Evidence, Tpm};
use serde_json::Value;
use snp_abi::chain::anchor_report_data;
use snp_abi::report::GuestPolicy;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::LazyLock;
use std::thread::{self, JoinHandle};
use test_ca::tpm::{Event, QuotingKey, event_log, pcrs};
use test_ca::{Authority, Chip, pem};
use zerocopy::IntoBytes;

pub const SEED: &[u8] = b"cli";
pub const RSA_BITS: usize = 2048;

pub static CHIP: LazyLock<Chip> = LazyLock::new(|| Chip::from_seed(SEED, RSA_BITS));

/// Runs `nsvsm attest` with the words of `line`.
pub fn attest(folder: &Folder, line: &str) -> Finished {
    let mut command = folder.command(NSVSM);
    command.env("NSVSM_CACHE", "cache").arg("attest").args(line.split(' ')).output().unwrap().into()
}

pub fn json(run: Finished) -> Value {
    serde_json::from_str(&run.stdout).unwrap()
}

/// `evidence`, which starts with an anchor of that chip, with a quote of a direct boot.
pub fn with_quote(evidence: Evidence, kernel: [u8; 32], command_line: &str, initrd: [u8; 32]) -> Evidence {
    let anchor = &evidence.links()[0];
    let events = Event::direct_boot(kernel, command_line, initrd);
    let key = QuotingKey::from_seed(SEED);
    let manifest = key.manifest();
    let report = CHIP.report(anchor.report().measurement, anchor_report_data(anchor.data(), &manifest));
    let quote = key.quote(anchor.data(), &pcrs(&events));
    evidence.with_tpm(Tpm {
        report: CHIP.sign(&report),
        manifest,
        signature: key.sign(&quote),
        quote,
        pcrs: pcrs(&events),
        log: event_log(&events),
        command_line: Some(command_line.into()),
    })
}

/// Holds `root.pem`, `table.bin`, and `report.bin` from a guest that allows debugging.
pub fn folder_with_report() -> Folder {
    let folder = Folder::new();
    let mut report = CHIP.report([0xaa; 48], nsvsm_attest::parse_report_data("beef").unwrap());
    report.policy |= GuestPolicy::DEBUG;
    folder.write("report.bin", CHIP.sign(&report).as_bytes());
    folder.write("table.bin", CHIP.certificate_table());
    folder.write("root.pem", CHIP.root_pem());
    folder
}

/// The URL of a key service that serves one fetch for that report, and ends.
pub fn key_service() -> (String, JoinHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let crl = Authority::root("TEST-ARK-Milan", RSA_BITS, SEED).revocation_list(&[], 0..2_400_000_000);
    let bodies = [CHIP.vcek_der().to_vec(), (pem(CHIP.ask_der()) + &CHIP.root_pem()).into(), crl];
    let server = thread::spawn(move || {
        for body in bodies {
            let (mut stream, _) = listener.accept().unwrap();
            assert!(BufReader::new(&stream).lines().any(|line| line.unwrap().is_empty()));
            write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len()).unwrap();
            stream.write_all(&body).unwrap();
        }
    });
    (url, server)
}
