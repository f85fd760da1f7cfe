//! The forms in which files arrive, and the messages for those that cannot be read.

use crate::fixture::*;
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use nsvsm_attest::{Evidence, MAX_INPUT_SIZE, Policy, parse_report_data, parse_time};
use serde_json::{Value, json};
use snp_abi::cert_table::{ARK, ASK, CRL, VCEK};
use std::time::{Duration, UNIX_EPOCH};
use test_ca::{certificate_table, pem};
use zerocopy::IntoBytes;

fn wrapped(text: &str, width: usize, separator: &str) -> String {
    text.as_bytes().chunks(width).map(|line| format!("{}{separator}", line.escape_ascii())).collect()
}

/// `text` as editors and shells save it.
pub fn saved(text: &str) -> Vec<Vec<u8>> {
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect();
    vec![
        text.into(),
        format!("\n {text}\n\n").into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        marked.into(),
    ]
}

/// `bytes` raw, and in every text form.
pub fn wrappings(bytes: &[u8]) -> Vec<Vec<u8>> {
    let hex = hex::encode(bytes);
    let base64 = STANDARD.encode(bytes);
    let texts = [
        wrapped(&hex, 60, "\n"),
        wrapped(&hex.to_uppercase(), 2, " "),
        wrapped(&hex, 2, ":"),
        format!("0x{hex}"),
        hex,
        wrapped(&base64, 76, "\n"),
        URL_SAFE_NO_PAD.encode(bytes),
        base64,
    ];
    texts.iter().flat_map(|text| saved(text)).chain([bytes.to_vec()]).collect()
}

#[test]
fn a_report_reads_the_same_in_every_form() {
    let report = *report_with(|_| {}).links()[0].report();
    for form in wrappings(report.as_bytes()) {
        assert_eq!(Evidence::parse(&form), Ok(Evidence::report(&report, vec![])));
    }
}

#[test]
fn evidence_and_a_policy_read_the_same_however_they_were_saved() {
    let evidence = chain();
    let policy = Policy::template(&[SVSM, GUEST], Some(&NONCE));
    for (file, policy) in saved(&evidence.to_json()).iter().zip(saved(&policy)) {
        assert_eq!(Evidence::parse(file).as_ref(), Ok(&evidence));
        assert_eq!(failed(verifier().verify(&evidence, &Policy::parse(&policy).unwrap())), []);
    }
}

#[test]
fn an_unreadable_report_is_explained() {
    let hex = hex::encode(report_with(|_| {}).links()[0].report().as_bytes());
    let cases: [(&[u8], &str); 10] = [
        (b"", "it is empty"),
        (b" \n", "it is empty"),
        (&[0; 1183], "it has 1183 bytes, and a report has 1184"),
        (&hex.as_bytes()[..1184], "its hex decodes to 592 bytes"),
        (&hex.as_bytes()[1..], "odd number of hex digits"),
        (&[hex.as_bytes(), b"O"].concat(), "'O' is not a hex digit"),
        (b"what? \x1b[2J", "not JSON evidence, nor a report in hex or base64: '?'"),
        (b"HCLA\x01\0\0\0", "the HCL wrapper is cut short"),
        (&CHIP.root_pem().into_bytes(), "it is a PEM file"),
        (&vec![b' '; MAX_INPUT_SIZE + 1], "larger than the limit"),
    ];
    for (bytes, message) in cases {
        assert_error(Evidence::parse(bytes), message);
    }
}

#[test]
fn unreadable_evidence_is_explained() {
    let good = chain().to_json();
    type Change = fn(&mut Value);
    let cases: [(Change, &str); 13] = [
        (|file| file["format"] = "other".into(), "its \"format\" is not"),
        (
            |file| {
                file["version"] = 4.into();
                file["new"] = 1.into();
            },
            "evidence of version 4",
        ),
        (|file| file["root"] = 1.into(), "unknown field `root`"),
        (|file| file["links"] = json!([]), "it has 0 links"),
        (|file| file["links"] = vec![json!({}); 10_000].into(), "it has 10000 links"),
        (|file| file["links"][1]["kind"] = "keyed".into(), "link 1: its kind \"keyed\""),
        (|file| file["links"][1]["nonce"] = "".into(), "link 1: a vmpl-guest link has only a report"),
        (|file| file["links"][1]["report"] = "AAAA".into(), "link 1: its report has 3 bytes"),
        (|file| file["links"][0]["nonce"] = "AAAA".into(), "link 0: its nonce has 3 bytes"),
        (|file| file["links"][0]["nonce"] = "AB==".into(), "not standard base64"),
        (|file| file["links"][0]["manifest"] = Value::Null, "link 0: an anchor needs"),
        (|file| file["links"][0]["certificates"] = vec![""; 9].into(), "9 certificates"),
        (|file| *file = json!([]), "a JSON array"),
    ];
    for (change, message) in cases {
        let mut file = serde_json::from_str(&good).unwrap();
        change(&mut file);
        assert_error(Evidence::parse(file.to_string().as_bytes()), message);
    }
    assert_error(Evidence::parse(format!("// saved\n{good}").as_bytes()), "text before its JSON");
    assert_error(Evidence::parse(&good.as_bytes()[..good.len() / 2]), "EOF while parsing");
    assert_error(
        Evidence::parse(good.replacen("\"kind\"", "\"kind\":\"report\",\"kind\"", 1).as_bytes()),
        "duplicate",
    );
    assert_error(
        Evidence::parse(format!("{{\"links\":{}", "[".repeat(500_000)).as_bytes()),
        "not valid evidence",
    );
}

#[test]
fn certificates_read_the_same_in_every_form() {
    let evidence = Evidence::report(report_with(|_| {}).links()[0].report(), vec![]);
    let [vcek, ask, ark] = [CHIP.vcek_der(), CHIP.ask_der(), CHIP.ark_der()].map(pem);
    let padded_pem = format!("{vcek}\0\0\0");
    let mut forms = vec![
        CHIP.certificates().concat(),
        CHIP.certificate_table(),
        [CHIP.certificate_table(), vec![0; 4096]].concat(),
        certificate_table(&[
            (CRL, b"?"),
            (ARK, ark.as_bytes()),
            (ASK, CHIP.ask_der()),
            (VCEK, padded_pem.as_bytes()),
        ]),
    ];
    forms.extend(saved(&format!("subject=0\n{ark}{vcek}\ntext\n{ask}")));
    forms.extend(saved(&format!("{ask}{vcek}").replace('\n', "")));
    for form in forms {
        assert_eq!(failed(verifier().certificates(&form).unwrap().verify(&evidence, &waived())), []);
    }
}

#[test]
fn unreadable_certificates_are_explained() {
    let table = CHIP.certificate_table();
    let root = CHIP.root_pem();
    let cases: [(&[u8], &str); 9] = [
        (b"hello", "it holds no certificate"),
        (&CHIP.ark_der()[..500], "its DER is cut short"),
        (&[CHIP.ark_der(), b"junk"].concat(), "4 stray bytes"),
        (&root.as_bytes()[..500], "PEM block 1 is cut short"),
        (&root.replacen("MII", "M*I", 1).into_bytes(), "PEM block 1: '*'"),
        (&root.repeat(33).into_bytes(), "33 items"),
        (&table[..30], "cut short before its last entry"),
        (&table[..200], "the certificate table has 200 bytes"),
        (&table[..24].repeat(40), "more than 32 entries"),
    ];
    for (bytes, message) in cases {
        assert_error(amd_only().certificates(bytes), message);
    }
    assert_error(amd_only().revocation_list(CHIP.ark_der()), "revocation list 1 of 1 is malformed");
    assert_error(amd_only().revocation_list(root.as_bytes()), "it holds no revocation list");
}

#[test]
fn typed_values() {
    for text in [NOW.0, "2026-07-01T00:00:00Z", "2026-07-01 00:00:00", "2026-07-01T00:00:00+00:00"] {
        assert_eq!(parse_time(text), Ok(UNIX_EPOCH + Duration::from_secs(NOW.1)), "{text}");
    }
    for text in ["01/07/2026", "2026-02-30", "2026-07-01T00:00:00+02:00", "", "２０２6"] {
        assert_error(parse_time(text), "expected a date");
    }
    assert_eq!(parse_report_data("0xAb01").unwrap()[..3], [0xab, 1, 0]);
    assert_error(parse_report_data(&"00".repeat(65)), "found 130");
}
