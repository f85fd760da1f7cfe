//! What a command has found, as text for people or as JSON for programs. docs/reference/json.md has the formats.

use clap::{Args, ValueEnum};
use serde::{Serialize, Serializer};
use snp_abi::Gpa;
use std::fmt::{self, Display};
use std::io::{self, BufWriter, Write};
use std::ops::Range;

/// A value that is a whole JSON file.
pub trait Document: Serialize {
    /// Its `format`, which starts with `nested-svsm-`.
    const FORMAT: &str;
    /// It rises when a key goes or changes its meaning.
    const VERSION: u32 = 1;

    /// `format`, `version` and then the value's own fields, with a final newline.
    fn to_json(&self) -> serde_json::Result<String> {
        #[derive(Serialize)]
        struct Versioned<T> {
            format: &'static str,
            version: u32,
            #[serde(flatten)]
            fields: T,
        }
        let document = Versioned { format: Self::FORMAT, version: Self::VERSION, fields: self };
        Ok(serde_json::to_string_pretty(&document)? + "\n")
    }
}

#[derive(Args)]
pub struct Format {
    /// Prints JSON.
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Writes `found` to standard output in the form that the user chose.
    pub fn print(&self, found: &(impl Document + Display)) -> io::Result<()> {
        let mut out = BufWriter::new(io::stdout());
        if self.json { out.write_all(found.to_json()?.as_bytes()) } else { write!(out, "{found}") }?;
        out.flush()
    }
}

/// An option's value, as the user types it.
pub fn value_name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

/// An address, a policy or a register. In JSON it is a string, since many readers round a number of 64 bits.
#[derive(Clone, Copy, PartialEq)]
pub struct Hex(pub u64);

impl Display for Hex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:#x}", self.0))
    }
}

impl Serialize for Hex {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// The addresses from `start` up to, but without, `end`.
#[derive(Serialize)]
pub struct Addresses {
    pub start: Hex,
    pub end: Hex,
}

impl From<&Range<Gpa>> for Addresses {
    fn from(range: &Range<Gpa>) -> Self {
        Self { start: Hex(range.start.0), end: Hex(range.end.0) }
    }
}

impl Display for Addresses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}..{}", self.start, self.end)
    }
}
