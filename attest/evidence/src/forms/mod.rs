//! The forms in which other programs write a report and its certificates, and in which users save those.
//!
//! Each reader rebuilds the bytes that the chip signed, and keeps nothing else but certificates and Azure's claims,
//! which a verifier checks. So a reader's mistake, or a sender's lie, can only break a signature.

mod binary;
mod certificates;
mod fields;
mod foreign;
mod hcl;
mod json;
mod proto;
mod sev;
mod supplied;

pub use certificates::certificates;

use crate::Evidence;
use crate::input::{self, InputError, bail};

impl Evidence {
    /// Reads an evidence file, or a report in any form that `docs/reference/attestation.md` lists. Each may be in
    /// hex or base64. The content tells which.
    pub fn parse(bytes: &[u8]) -> Result<Self, InputError> {
        input::check_size(bytes)?;
        let Some(text) = text::decode(bytes) else { return binary::read(bytes, "it has") };
        let text = serde_json::from_str::<String>(&text).map_or(text, Into::into);
        if let Some(evidence) = read_text(&text) {
            return evidence;
        } else if text.trim().is_empty() {
            bail!("it is empty");
        } else if text.contains('{') {
            bail!("it has text before its JSON, such as a comment or a code fence");
        }
        let as_hex = match text::hex_bytes(&text) {
            Ok(decoded) => return read_decoded(&decoded, "its hex decodes to"),
            Err(error) => error,
        };
        let as_base64 = match input::base64_bytes(&text) {
            Ok(decoded) => read_decoded(&decoded, "as base64 it decodes to"),
            Err(error) => Err(InputError::new(format!(
                "it is not JSON evidence, nor a report in hex or base64: {error}"
            ))),
        };
        if as_base64.is_err() && is_mostly_hex(&text) {
            bail!("it looks like a report in hex, but {as_hex}");
        }
        as_base64
    }
}

fn read_decoded(bytes: &[u8], size_is: &str) -> Result<Evidence, InputError> {
    text::decode(bytes).and_then(|text| read_text(&text)).unwrap_or_else(|| binary::read(bytes, size_is))
}

/// What `bytes` stand for, if they are hex or base64.
pub fn unwrapped(bytes: &[u8]) -> Option<Vec<u8>> {
    let text = text::decode(bytes)?;
    text::hex_bytes(&text).ok().or_else(|| input::base64_bytes(&text).ok())
}

/// `None` if the text is of no known form, and so may be hex or base64.
fn read_text(text: &str) -> Option<Result<Evidence, InputError>> {
    let text = text.trim_start();
    if text.starts_with(['{', '[']) {
        Some(json::read(text))
    } else {
        proto::read_text(text).or_else(|| foreign::text(text).map(foreign::refuse))
    }
}

/// Decides only which error to give. Hex is mostly decimal digits, and base64 has few.
fn is_mostly_hex(text: &str) -> bool {
    text.bytes().filter(|byte| byte.is_ascii_digit()).count() > text.len() / 3
}
