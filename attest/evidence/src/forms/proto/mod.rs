//! go-sev-guest's `Attestation` and `Report`, in protobuf's binary, text and JSON formats.

mod schema;

use super::fields::{set_bytes, set_number};
use super::supplied::Supplied;
use crate::Evidence;
use crate::input::{InputError, bail};
use prost_reflect::{DeserializeOptions, DynamicMessage, ReflectMessage, Value};
use schema::{CERTIFICATES, CPUID, REPORT, SCHEMA};
use snp_abi::report::AttestationReport;
use std::fmt::Display;

/// The text parser recurses, with no limit of its own, at each field name in brackets. Certificates have a few dozen.
const MAX_BRACKETS: usize = 200;

/// `None` unless it starts with the first field of either message. A bare report has three zeros after its first byte.
pub fn read_binary(bytes: &[u8]) -> Option<Result<Evidence, InputError>> {
    let message = match bytes {
        [0x0a, 0x80..=0xff, ..] => &SCHEMA.attestation,
        [0x08, 1..=0x7f, ..] => &SCHEMA.report,
        _ => return None,
    };
    Some(read(DynamicMessage::decode(message.clone(), bytes), "binary"))
}

/// `None` unless its first word, after any comments, is a field of either message.
pub fn read_text(text: &str) -> Option<Result<Evidence, InputError>> {
    let line = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'))?;
    let name = line.split_once([':', '{', '<'])?.0.trim();
    let messages = [&SCHEMA.attestation, &SCHEMA.report];
    let message = messages.into_iter().find(|message| message.get_field_by_name(name).is_some())?;
    if text.matches('[').count() > MAX_BRACKETS {
        return Some(read(Err(format!("it has more than {MAX_BRACKETS} `[`")), "text"));
    }
    Some(read(DynamicMessage::parse_text_format(message.clone(), text), "text"))
}

/// An `Attestation` if it has a `report`, and else a `Report`.
pub fn read_json(json: &serde_json::Value) -> Result<Evidence, InputError> {
    let message = if json.get("report").is_some() { &SCHEMA.attestation } else { &SCHEMA.report };
    let options = DeserializeOptions::new().deny_unknown_fields(false);
    read(DynamicMessage::deserialize_with_options(message.clone(), json, &options), "JSON")
}

fn read(parsed: Result<DynamicMessage, impl Display>, format: &str) -> Result<Evidence, InputError> {
    let evidence = parsed.map_err(|error| InputError::new(error.to_string())).and_then(|message| {
        if message.descriptor() == SCHEMA.report {
            return Supplied::default().with(report(&message)?);
        }
        let Some(inner) = part(&message, "report") else { bail!("it has no report") };
        let chain = part(&message, "certificate_chain").map(supplied).transpose()?;
        chain.unwrap_or_default().with(report(inner)?)
    });
    evidence.or_else(|error| bail!("it looks like go-sev-guest's protobuf in {format} format, but: {error}"))
}

fn part<'a>(message: &'a DynamicMessage, name: &str) -> Option<&'a DynamicMessage> {
    message.fields().find(|(field, _)| field.name() == name)?.1.as_message()
}

fn report(message: &DynamicMessage) -> Result<AttestationReport, InputError> {
    let mut report = AttestationReport::default();
    for (_, name, field) in REPORT {
        match message.get_field_by_name(name).as_deref() {
            Some(&Value::U32(number)) => set_number(field(&mut report), name, number.into())?,
            Some(&Value::U64(number)) => set_number(field(&mut report), name, number)?,
            Some(Value::Bytes(bytes)) => set_bytes(field(&mut report), name, bytes)?,
            _ => bail!("it has no {name}"),
        }
    }
    let cpuid = message.get_field_by_name(CPUID).and_then(|value| value.as_u32()).unwrap_or(0);
    let nibble = |shift: u32| (cpuid >> shift) as u8 & 0xf;
    report.cpuid_family = nibble(8).wrapping_add((cpuid >> 20) as u8);
    report.cpuid_model = nibble(16) << 4 | nibble(4);
    report.cpuid_stepping = nibble(0);
    Ok(report)
}

fn supplied(chain: &DynamicMessage) -> Result<Supplied, InputError> {
    let mut supplied = Supplied::default();
    for (_, name, guid) in CERTIFICATES {
        if let Some(Value::Bytes(item)) = chain.get_field_by_name(name).as_deref() {
            supplied.add(guid, item);
        }
    }
    if let Some(Value::Map(extras)) = chain.get_field_by_name("extras").as_deref() {
        for (guid, item) in extras.iter().filter_map(|(key, value)| key.as_str().zip(value.as_bytes())) {
            supplied.add_named(guid, item)?;
        }
    }
    Ok(supplied)
}
