//! A report and a certificate table as the `sev` crate serializes them, which is what Trustee sends.
//!
//! Up to its version 5 the JSON has every byte of the report, reserved or not. Later ones name the newer fields, and
//! leave the reserved bytes out.

use super::fields::{Field, field, set_bytes, set_number};
use super::supplied::Supplied;
use crate::input::{InputError, bail};
use serde::Deserialize;
use serde_json::Value;
use snp_abi::cert_table::{ARK, ASK, VCEK, VLEK};
use snp_abi::report::AttestationReport;
use zerocopy::IntoBytes;

/// Each field under its old name and its new one. A slash leads into an object.
const REQUIRED: [(&[&str], Field); 25] = [
    (&["version"], field!(version)),
    (&["guest_svn"], field!(guest_svn)),
    (&["policy"], field!(policy)),
    (&["family_id"], field!(family_id)),
    (&["image_id"], field!(image_id)),
    (&["vmpl"], field!(vmpl)),
    (&["sig_algo"], field!(signature_algo)),
    (&["plat_info"], field!(platform_info)),
    (&["key_info", "_author_key_en"], field!(key_info)),
    (&["report_data"], field!(report_data)),
    (&["measurement"], field!(measurement)),
    (&["host_data"], field!(host_data)),
    (&["id_key_digest"], field!(id_key_digest)),
    (&["author_key_digest"], field!(author_key_digest)),
    (&["report_id"], field!(report_id)),
    (&["report_id_ma"], field!(report_id_ma)),
    (&["chip_id"], field!(chip_id)),
    (&["current/build", "current_build"], field!(current_version.build)),
    (&["current/minor", "current_minor"], field!(current_version.minor)),
    (&["current/major", "current_major"], field!(current_version.major)),
    (&["committed/build", "committed_build"], field!(committed_version.build)),
    (&["committed/minor", "committed_minor"], field!(committed_version.minor)),
    (&["committed/major", "committed_major"], field!(committed_version.major)),
    (&["signature/r"], field!(signature.r)),
    (&["signature/s"], field!(signature.s)),
];

/// Zeros where they are absent or null.
const OPTIONAL: [(&str, Field); 11] = [
    ("_reserved_0", field!(reserved_4c)),
    // These two spans hold the CPUID and the mitigation vectors of reports that are newer than their writer.
    ("_reserved_1", |report| &mut report.as_mut_bytes()[0x188..0x1a0]),
    ("_reserved_4", |report| &mut report.as_mut_bytes()[0x1f8..0x2a0]),
    ("_reserved_2", field!(current_version.reserved)),
    ("_reserved_3", field!(committed_version.reserved)),
    ("signature/_reserved", field!(signature.reserved)),
    ("cpuid_fam_id", field!(cpuid_family)),
    ("cpuid_mod_id", field!(cpuid_model)),
    ("cpuid_step", field!(cpuid_stepping)),
    ("launch_mit_vector", field!(launch_mit_vector)),
    ("current_mit_vector", field!(current_mit_vector)),
];

const TCBS: [(&str, Field); 4] = [
    ("current_tcb", field!(current_tcb)),
    ("reported_tcb", field!(reported_tcb)),
    ("committed_tcb", field!(committed_tcb)),
    ("launch_tcb", field!(launch_tcb)),
];

#[derive(Deserialize)]
struct Tcb {
    fmc: Option<u8>,
    bootloader: u8,
    tee: u8,
    #[serde(default, rename = "_reserved")]
    reserved: [u8; 4],
    snp: u8,
    microcode: u8,
}

impl Tcb {
    /// The writer gives an `fmc` exactly where it has read Turin's layout.
    fn bytes(self) -> [u8; 8] {
        let Self { fmc, bootloader, tee, reserved: [a, b, c, d], snp, microcode } = self;
        match fmc {
            Some(fmc) => [fmc, bootloader, tee, snp, 0, 0, 0, microcode],
            None => [bootloader, tee, a, b, c, d, snp, microcode],
        }
    }
}

pub fn report(json: &Value) -> Result<AttestationReport, InputError> {
    let find = |name: &str| json.pointer(&format!("/{name}")).filter(|value| !value.is_null());
    let mut report = AttestationReport::default();
    for (names, field) in REQUIRED {
        let Some(value) = names.iter().find_map(|name| find(name)) else { bail!("it has no {}", names[0]) };
        set(field(&mut report), names[0], value)?;
    }
    for (name, field) in OPTIONAL {
        find(name).map_or(Ok(()), |value| set(field(&mut report), name, value))?;
    }
    for (name, field) in TCBS {
        let tcb = Tcb::deserialize(&json[name]).or_else(|error| bail!("its {name}: {error}"))?;
        set_bytes(field(&mut report), name, &tcb.bytes())?;
    }
    Ok(report)
}

fn set(field: &mut [u8], name: &str, value: &Value) -> Result<(), InputError> {
    match (value.as_u64(), Vec::<u8>::deserialize(value)) {
        (Some(number), _) => set_number(field, name, number),
        (_, Ok(bytes)) => set_bytes(field, name, &bytes),
        _ => bail!("its {name} is neither a whole number nor a list of bytes"),
    }
}

#[derive(Deserialize)]
struct Entry {
    cert_type: Kind,
    data: Vec<u8>,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Kind {
    #[serde(rename = "Empty")]
    Empty,
    Ark,
    Ask,
    Vcek,
    Vlek,
    Crl,
    Other(String),
}

pub fn supplied(json: &Value) -> Result<Supplied, InputError> {
    let entries =
        Option::<Vec<Entry>>::deserialize(json).or_else(|error| bail!("its cert_chain: {error}"))?;
    let mut supplied = Supplied::default();
    for Entry { cert_type, data } in entries.unwrap_or_default() {
        match cert_type {
            Kind::Empty | Kind::Crl => {}
            Kind::Ark => supplied.add(ARK, &data),
            Kind::Ask => supplied.add(ASK, &data),
            Kind::Vcek => supplied.add(VCEK, &data),
            Kind::Vlek => supplied.add(VLEK, &data),
            Kind::Other(guid) => supplied.add_named(&guid, &data)?,
        }
    }
    Ok(supplied)
}
