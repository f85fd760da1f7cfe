//! Times, streams and text, as people write and read them.

use container_abi::Stream;
use evidence::input::{InputError, bail, escaped};
use std::time::SystemTime;

/// A time in UTC: `2025-06-01`, which means its midnight, or `2025-06-01T12:00:00Z`.
pub fn parse_time(text: &str) -> Result<SystemTime, InputError> {
    let text = text.trim();
    let midnight = if text.len() == "2025-06-01".len() { "T00:00:00Z" } else { "" };
    match text.is_ascii().then(|| humantime::parse_rfc3339_weak(&format!("{text}{midnight}"))) {
        Some(Ok(time)) => Ok(time),
        _ => bail!("expected a date such as 2025-06-01, or a UTC time such as 2025-06-01T12:00:00Z"),
    }
}

/// The inverse of [`parse_time`].
pub fn format_time(time: SystemTime) -> String {
    x509_cert::der::DateTime::from_system_time(time).map_or("a time out of range".into(), |t| t.to_string())
}

pub fn format_stream(Stream { sha256, size }: &Stream) -> String {
    let unit = if *size == 1 { "byte" } else { "bytes" };
    format!("{size} {unit}, SHA-256 {}", hex::encode(sha256))
}

/// Only the last quote is bare, so the text can end neither itself nor its line.
pub fn quoted(text: &str) -> String {
    format!("\"{}\"", escaped(&text.replace('\\', r"\\").replace('"', "\\\"")))
}
