//! A report as other programs write it.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE, URL_SAFE_NO_PAD};
use nsvsm_attest::AttestationReport;
use serde_json::{Value, json};
use sev::firmware::host::{CertTableEntry, CertType};
use sev::parser::ByteParser;
use snp_abi::report::TcbVersion;
use test_ca::{Chip, pem};
use zerocopy::IntoBytes;

/// The firmware's reply, without the padding that Linux adds.
pub fn reply(status: u32, report: &AttestationReport) -> Vec<u8> {
    [[status, 1184, 0, 0, 0, 0, 0, 0].as_bytes(), report.as_bytes()].concat()
}

pub fn hcl(report: &AttestationReport, claims: &[u8]) -> Vec<u8> {
    let sizes = [20 + claims.len() as u32, 1, 2, 1, claims.len() as u32];
    [b"HCLA", &[0; 28][..], report.as_bytes(), sizes.as_bytes(), claims].concat()
}

/// Written by the `sev` crate itself, as Trustee's attester has it do.
pub fn trustee(report: &AttestationReport, chip: &Chip) -> Value {
    let report = sev::firmware::guest::AttestationReport::from_bytes(report.as_bytes()).unwrap();
    let kinds = [CertType::VCEK, CertType::ASK, CertType::ARK];
    let chain = kinds.into_iter().zip(chip.certificates()).map(|(kind, der)| CertTableEntry::new(kind, der));
    json!({ "attestation_report": report, "cert_chain": chain.rev().collect::<Vec<_>>() })
}

/// As that crate wrote a report up to its version 5.
pub fn old_sev(r: &AttestationReport) -> Value {
    let raw = r.as_bytes();
    let tcb = |TcbVersion { bytes: b }| json!({ "bootloader": b[0], "tee": b[1], "_reserved": b[2..6], "snp": b[6], "microcode": b[7] });
    let mut json = json!({
        "version": r.version, "guest_svn": r.guest_svn, "policy": r.policy.0, "vmpl": r.vmpl,
        "sig_algo": r.signature_algo, "plat_info": r.platform_info.0, "_author_key_en": r.key_info.0, "_reserved_0": 0,
        "current_tcb": tcb(r.current_tcb), "reported_tcb": tcb(r.reported_tcb),
        "committed_tcb": tcb(r.committed_tcb), "launch_tcb": tcb(r.launch_tcb),
        "signature": { "r": raw[0x2a0..0x2e8], "s": raw[0x2e8..0x330], "_reserved": raw[0x330..] },
    });
    let singles = "current_build current_minor current_major _reserved_2 \
                   committed_build committed_minor committed_major _reserved_3";
    for (name, &byte) in singles.split(' ').zip(&raw[0x1e8..]) {
        json[name] = byte.into();
    }
    let lists = [
        ("family_id", 0x10, 16),
        ("image_id", 0x20, 16),
        ("report_data", 0x50, 64),
        ("measurement", 0x90, 48),
        ("host_data", 0xc0, 32),
        ("id_key_digest", 0xe0, 48),
        ("author_key_digest", 0x110, 48),
        ("report_id", 0x140, 32),
        ("report_id_ma", 0x160, 32),
        ("_reserved_1", 0x188, 24),
        ("chip_id", 0x1a0, 64),
        ("_reserved_4", 0x1f8, 168),
    ];
    for (name, offset, size) in lists {
        json[name] = raw[offset..][..size].into();
    }
    json
}

pub fn attestation_rs(report: &AttestationReport, chip: &Chip) -> Value {
    let [vcek, ask, ark] = [chip.vcek_der(), chip.ask_der(), chip.ark_der()].map(|der| STANDARD.encode(der));
    let chain = json!({ "vcek": vcek, "ask": ask, "ark": ark });
    json!({ "platform": "snp", "evidence": { "attestation_report": STANDARD.encode(report.as_bytes()), "cert_chain": chain } })
}

pub fn configfs(report: &AttestationReport, table: &[u8]) -> Value {
    let [outblob, auxblob] = [report.as_bytes(), table].map(|bytes| URL_SAFE_NO_PAD.encode(bytes));
    json!({ "provider": "sev_guest\n", "outblob": outblob, "auxblob": auxblob })
}

pub fn azure(hcl: &[u8], chip: &Chip) -> Value {
    let quote = json!({ "signature": "00", "message": "00", "pcrs": [] });
    json!({ "version": 2, "tpm_quote": quote, "hcl_report": URL_SAFE.encode(hcl), "vcek": URL_SAFE.encode(chip.vcek_der()) })
}

pub fn thim(chip: &Chip) -> String {
    let chain = pem(chip.ask_der()) + &chip.root_pem();
    json!({ "vcekCert": pem(chip.vcek_der()), "tcbm": "DB18000000000004", "certificateChain": chain, "cacheControl": "86400" })
        .to_string()
}

/// go-sev-guest's `Attestation` in binary and its `Report` as text, for a report of [`Chip::report`]. Fuzzing needs no
/// Go, so these are written here.
pub fn protobufs(r: &AttestationReport) -> [Vec<u8>; 2] {
    let tcb = u64::from_le_bytes(r.reported_tcb.bytes);
    let numbers = [
        (1, "version", r.version.into()),
        (3, "policy", r.policy.0),
        (7, "signature_algo", 1),
        (8, "current_tcb", tcb),
        (18, "reported_tcb", tcb),
        (20, "committed_tcb", tcb),
        (27, "launch_tcb", tcb),
        (29, "cpuid1eax_fms", 0xa0_0f11),
    ];
    let lists: [(u64, _, &[u8]); 11] = [
        (4, "family_id", &r.family_id),
        (5, "image_id", &r.image_id),
        (11, "report_data", &r.report_data),
        (12, "measurement", &r.measurement),
        (13, "host_data", &r.host_data),
        (14, "id_key_digest", &r.id_key_digest),
        (15, "author_key_digest", &r.author_key_digest),
        (16, "report_id", &r.report_id),
        (17, "report_id_ma", &r.report_id_ma),
        (19, "chip_id", &r.chip_id),
        (28, "signature", r.signature.as_bytes()),
    ];
    let sized = |field: u64, bytes: &[u8]| {
        [varint(field << 3 | 2), varint(bytes.len() as u64), bytes.into()].concat()
    };
    let mut binary = Vec::new();
    let mut text = String::new();
    for (field, name, number) in numbers {
        binary.extend([varint(field << 3), varint(number)].concat());
        text += &format!("{name}: {number}\n");
    }
    for (field, name, bytes) in lists {
        binary.extend(sized(field, bytes));
        text += &format!("{name}: \"{}\"\n", bytes.escape_ascii());
    }
    [sized(1, &binary), text.into()]
}

fn varint(number: u64) -> Vec<u8> {
    if number < 0x80 { vec![number as u8] } else { [vec![number as u8 | 0x80], varint(number >> 7)].concat() }
}
