//! What every parser shares: the size limit, and values as people type them.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};

/// The most bytes that any parser of this crate reads: 1 MiB.
pub const MAX_INPUT_SIZE: usize = 1 << 20;

/// Why an input could not be read. It is no verdict on the evidence.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InputError(String);

impl InputError {
    /// The message is made [`printable`].
    pub fn new(message: impl AsRef<str>) -> Self {
        Self(printable(message.as_ref()))
    }
}

impl From<text::Error> for InputError {
    fn from(error: text::Error) -> Self {
        Self::new(error.to_string())
    }
}

/// Returns an [`InputError`] with a formatted message.
#[macro_export]
macro_rules! bail {
    ($($message:tt)*) => { return Err($crate::InputError::new(format!($($message)*))) };
}
pub use bail;

/// Makes text from an input safe for a terminal: one line of ASCII, cut short in the middle if long.
pub fn printable(text: &str) -> String {
    const KEPT: usize = 400;
    let mut line = escaped(text);
    if line.len() > 2 * KEPT {
        line.replace_range(KEPT..line.len() - KEPT, " ... ");
    }
    line
}

/// Spells out every character that is not printable ASCII.
pub fn escaped(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            ' '..='~' => line.push(character),
            _ => line.extend(character.escape_default()),
        }
    }
    line
}

/// Refuses an input that is empty or too large.
pub fn check_size(bytes: &[u8]) -> Result<(), InputError> {
    match bytes.len() {
        0 => bail!("it is empty"),
        1..=MAX_INPUT_SIZE => Ok(()),
        _ => bail!("it is larger than the limit of {MAX_INPUT_SIZE} bytes"),
    }
}

/// Base64 in either alphabet, with any white space, padded or not.
pub fn base64_bytes(text: &str) -> Result<Vec<u8>, InputError> {
    let symbols: String = text.split_whitespace().collect();
    let symbols = symbols.trim_end_matches('=');
    if let Some(stray) = symbols.chars().find(|&c| !c.is_ascii_alphanumeric() && !"+/-_".contains(c)) {
        bail!("{stray:?} is not a base64 symbol");
    }
    let engine = if symbols.contains(['-', '_']) { &URL_SAFE_NO_PAD } else { &STANDARD_NO_PAD };
    engine.decode(symbols).or_else(|_| bail!("its base64 is cut short or damaged"))
}

/// Report data or a nonce, from 1 to 64 bytes of hex. Zeros fill the rest.
pub fn parse_report_data(text: &str) -> Result<[u8; 64], InputError> {
    Ok(text::hex_padded(text)?)
}
