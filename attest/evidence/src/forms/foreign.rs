//! Forms that are known and not read. They are told apart only so that the error can say what the file is.

use crate::input::InputError;
use crate::{Evidence, bundle};
use serde_json::Value;

const TDX_QUOTE: &str = "an Intel TDX quote, not SEV-SNP evidence";
const SGX_QUOTE: &str = "an Intel SGX quote, not SEV-SNP evidence";
const CCA_TOKEN: &str = "an Arm CCA token, not SEV-SNP evidence";
const TPM_QUOTE: &str = "a TPM's quote, not SEV-SNP evidence";

/// The keys that mark each form. The first that matches counts.
const JSON: [(&[&str], &str); 13] = [
    (&["vcekCert"], "Azure's cache of certificates, with no report: give it with --cert"),
    (&["td_quote"], "Azure's evidence for Intel TDX, not for SEV-SNP"),
    (&["attestation_report", "serial_number"], "the evidence of Hygon CSV, not of SEV-SNP"),
    (&["tee-evidence"], "a request of Trustee's KBS protocol: give the primary_evidence in its tee-evidence"),
    (&["primary_evidence"], "the evidence of all of a guest's devices: give its primary_evidence"),
    (&["quote", "cc_eventlog"], TDX_QUOTE),
    (&["quote", "event_log"], TDX_QUOTE),
    (&["tdQuoteBody"], TDX_QUOTE),
    (&["tpm_quote", "ak_public"], TPM_QUOTE),
    (&["device_evidence_list"], "the evidence of NVIDIA's devices, not of SEV-SNP"),
    (&["svn", "report_data"], "the evidence of Trustee's sample attester, which no hardware signs"),
    (&["eat_profile"], "the claims of a token, with no report"),
    (&["x-ms-attestation-type"], "the claims of a token from Azure's attestation service, with no report"),
];

pub fn refuse(name: &str) -> Result<Evidence, InputError> {
    Err(InputError::new(format!("it is {name}")))
}

pub fn json(json: &Value) -> Option<&'static str> {
    match JSON.iter().find(|(keys, _)| keys.iter().all(|key| json.get(key).is_some())) {
        Some((_, name)) => Some(name),
        None if json["quote"].is_string() => Some("an Intel SGX or TDX quote, not SEV-SNP evidence"),
        None if json["token"].is_array() => Some(CCA_TOKEN),
        None => json["token"].as_str().and_then(text),
    }
}

pub fn text(text: &str) -> Option<&'static str> {
    Some(match text {
        _ if text.starts_with("eyJ") && text.matches('.').count() == 2 => {
            "a JWT, such as another verifier's verdict, and not the report that it judged"
        }
        _ if text.contains("-----BEGIN") && !text.contains('{') => "a PEM file, not a report or evidence",
        _ if text.starts_with("current_tcb=") => "go-sev-guest's summary of a TCB, not the report",
        _ if text.starts_with("Attestation Report") => {
            "snpguest's display of a report: give the file that it shows"
        }
        _ => return None,
    })
}

pub fn binary(bytes: &[u8]) -> Option<&'static str> {
    Some(match bytes {
        // A quote starts with its version, the type of its key and that of its TEE.
        [4 | 5, 0, 2 | 3, 0, 0x81, 0, 0, 0, ..] => TDX_QUOTE,
        [3..=5, 0, 2 | 3, 0, 0, 0, 0, 0, ..] => SGX_QUOTE,
        [0x81, 0, _, 0, ..] if bytes.len() == 1024 => "an Intel TDX report, not SEV-SNP evidence",
        [0xff, b'T', b'C', b'G', ..] => TPM_QUOTE,
        [0xd9, 0x01, 0x8f, ..] => CCA_TOKEN,
        [0xd9, 0x01, 0xf4..=0xf6, ..] => "a CoRIM, not evidence: give it with --policy",
        [0xd2, 0x84, ..] | [0x84, 0x43 | 0x44, 0xa1, 0x01, ..] => {
            "a signed COSE message, such as the document of an AWS Nitro enclave, not SEV-SNP evidence"
        }
        [0xa1..=0xa7, 0x67, key @ ..] if key.starts_with(b"auxblob") || key.starts_with(b"outblob") => {
            "a report of configfs-tsm in CBOR: give it in JSON, or give its outblob"
        }
        [0x30, 0x82, ..] => "DER, such as a certificate, with no report: give a certificate with --cert",
        [0x1f, 0x8b, ..] => "compressed with gzip: unpack it first",
        _ if bundle::is_table(bytes) => "a certificate table, with no report: give it with --cert",
        _ => return None,
    })
}
