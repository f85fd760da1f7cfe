//! Telling the JSON forms apart by their keys, and reading those that hold a report whole.

use super::fields::set_bytes;
use super::supplied::Supplied;
use super::{foreign, hcl, proto, sev};
use crate::Evidence;
use crate::input::{self, InputError, bail};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use snp_abi::cert_table::{ARK, ASK, VCEK};
use snp_abi::report::AttestationReport;
use zerocopy::IntoBytes;

type Reader = fn(&Value) -> Result<Evidence, InputError>;

/// Enough to tell our own file, which has a stricter reader.
#[derive(Deserialize)]
struct Outline {
    format: Option<IgnoredAny>,
    links: Option<IgnoredAny>,
}

pub fn read(text: &str) -> Result<Evidence, InputError> {
    if text.starts_with('[')
        || !matches!(serde_json::from_str(text), Ok(Outline { format: None, links: None }))
    {
        return Evidence::from_json(text.as_bytes());
    }
    let json: Value =
        serde_json::from_str(text).or_else(|error| bail!("it is not valid evidence: {error}"))?;
    // The envelope of attestation-rs.
    match (json["platform"].as_str(), &json["evidence"]) {
        (Some("snp" | "gcp-snp" | "az-snp"), inner @ Value::Object(_)) => read_object(inner),
        (Some(other), Value::Object(_)) => {
            bail!("it is evidence of the platform {other:?}, and only snp, gcp-snp and az-snp are read")
        }
        _ => read_object(&json),
    }
}

fn read_object(json: &Value) -> Result<Evidence, InputError> {
    let has = |key: &str| json.get(key).is_some();
    if let Some(name) = foreign::json(json) {
        return foreign::refuse(name);
    }
    let (form, reader): (_, Reader) = match &json["attestation_report"] {
        Value::Object(_) => ("Trustee's evidence", trustee),
        Value::String(_) => ("the evidence of attestation-rs", attestation_rs),
        _ if has("hcl_report") || has("report") && has("vcek") && has("quote") => {
            ("Azure's vTPM evidence", azure)
        }
        _ if has("outblob") || has("OutBlob") => ("a report of configfs-tsm", configfs),
        _ if has("sig_algo") => {
            ("a report of the sev crate", |json| Supplied::default().with(sev::report(json)?))
        }
        _ if json["report"].is_object() || has("signatureAlgo") || has("signature_algo") => {
            return proto::read_json(json);
        }
        _ => bail!("it is JSON, but has no \"format\", nor the keys of another program's SEV-SNP evidence"),
    };
    reader(json).or_else(|error| bail!("it looks like {form}, but: {error}"))
}

fn trustee(json: &Value) -> Result<Evidence, InputError> {
    sev::supplied(&json["cert_chain"])?.with(sev::report(&json["attestation_report"])?)
}

fn attestation_rs(json: &Value) -> Result<Evidence, InputError> {
    let chain = &json["cert_chain"];
    if !chain.is_null() && !chain.is_object() {
        bail!("its cert_chain is not an object");
    }
    let mut supplied = Supplied::default();
    // Its `vcek` may be a VLEK. The verifier goes by the certificate.
    for (key, guid) in [("vcek", VCEK), ("ask", ASK), ("ark", ARK)] {
        supplied.add(guid, &bytes(chain, &[key])?);
    }
    supplied.with(report(json, &["attestation_report"])?)
}

/// The TPM's quote is not read, so only a challenge in the claims counts, and no PCR does.
fn azure(json: &Value) -> Result<Evidence, InputError> {
    let wrapper = bytes(json, &["hcl_report", "report"])?;
    if !wrapper.starts_with(hcl::MAGIC) {
        bail!("its report is not in an HCL wrapper");
    }
    let (report, claims) = hcl::read(&wrapper)?;
    let mut supplied = Supplied::default();
    supplied.add(VCEK, &bytes(json, &["vcek"])?);
    supplied.with_claims(report, claims)
}

/// The keys are the kernel's file names, as Veraison writes them, or the fields of go-configfs-tsm's `Response`.
fn configfs(json: &Value) -> Result<Evidence, InputError> {
    let provider = json["provider"].as_str().or(json["Provider"].as_str()).map(str::trim);
    if let Some(other) = provider.filter(|&provider| provider != "sev_guest") {
        bail!("its provider is {other:?}, and that of SEV-SNP is \"sev_guest\"");
    }
    Supplied::from_table(&bytes(json, &["auxblob", "AuxBlob"])?)?.with(report(json, &["outblob", "OutBlob"])?)
}

fn report(json: &Value, keys: &[&str]) -> Result<AttestationReport, InputError> {
    let mut report = AttestationReport::default();
    set_bytes(report.as_mut_bytes(), keys[0], &bytes(json, keys)?)?;
    Ok(report)
}

/// The value of the first of `keys` that is there: base64, PEM or a list of numbers. With none, it is empty.
fn bytes(json: &Value, keys: &[&str]) -> Result<Vec<u8>, InputError> {
    let Some(key) = keys.iter().find(|key| !json[key].is_null()) else { return Ok(Vec::new()) };
    match &json[key] {
        Value::String(pem) if pem.contains("-----BEGIN ") => Ok(pem.clone().into_bytes()),
        Value::String(text) => input::base64_bytes(text).or_else(|error| bail!("its {key}: {error}")),
        list => Vec::deserialize(list).or_else(|error| bail!("its {key}: {error}")),
    }
}
