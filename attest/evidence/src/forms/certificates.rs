//! The forms that hold certificates alone.

use crate::bundle::{der_items, file_certificates};
use crate::input::{self, InputError, bail};
use serde::Deserialize;

/// The answer of Azure's Trusted Hardware Identity Management. Both are PEM.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Thim {
    vcek_cert: String,
    #[serde(default)]
    certificate_chain: String,
}

/// The DER certificates in DER, PEM, a GHCB table or Azure's THIM JSON. Each may be in hex or base64.
pub fn certificates(bytes: &[u8]) -> Result<Vec<Vec<u8>>, InputError> {
    input::check_size(bytes)?;
    let unwrapped = super::unwrapped(bytes);
    let bytes = unwrapped.as_deref().unwrap_or(bytes);
    let is_json = |text: &str| text.trim_start().starts_with('{') || text.contains("\"vcekCert\"");
    let Some(json) = text::decode(bytes).filter(|text| is_json(text)) else {
        return file_certificates(bytes);
    };
    match serde_json::from_str(&json) {
        Ok(Thim { vcek_cert, certificate_chain }) => {
            der_items((vcek_cert + &certificate_chain).as_bytes(), "CERTIFICATE")
        }
        Err(error) => bail!("it is not valid JSON of Azure's certificate cache: {error}"),
    }
}
