//! The values in a policy file.

use crate::format::quoted;
use crate::refusal::{Check, Findings};
use crate::{LinkKind, Product};
use derive_more::Display;
use evidence::PCR_COUNT;
use evidence::input::{self, InputError, bail};
use serde::de::{DeserializeSeed, Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use std::fmt;
use std::marker::PhantomData;

/// A value that [`AnyOf`] can hold. It is written as a string, or else as a number.
pub trait Item: Sized {
    fn from_text(text: &str) -> Result<Self, InputError> {
        bail!("expected a number, found the string {text:?}")
    }

    fn from_number(number: i64) -> Result<Self, InputError> {
        bail!("expected a string in quotes, found {number}")
    }
}

/// Exactly `N` bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[display("{}", hex::encode(_0))]
pub struct Hex<const N: usize>(pub [u8; N]);

/// Up to 64 bytes, filled up with zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[display("{}", hex::encode(_0))]
pub struct Padded(pub [u8; 64]);

/// 64 bytes, or 8 from Turin on. Never the zeros of a masked id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[display("{}", hex::encode(_0))]
pub struct ChipId(pub [u8; 64]);

impl<const N: usize> Item for Hex<N> {
    fn from_text(text: &str) -> Result<Self, InputError> {
        Ok(Self(text::hex(text)?))
    }
}

impl Item for Padded {
    fn from_text(text: &str) -> Result<Self, InputError> {
        input::parse_report_data(text).map(Self)
    }
}

impl Item for ChipId {
    fn from_text(text: &str) -> Result<Self, InputError> {
        let size = text::hex_bytes(text)?.len();
        if Product::ALL.iter().all(|product| product.chip_id_size() != size) {
            bail!("expected 128 hex digits, or 16 for Turin and Venice, found {}", 2 * size);
        }
        match input::parse_report_data(text)? {
            id if id == [0; 64] => bail!("a chip id of zeros is a masked one, and names no chip"),
            id => Ok(Self(id)),
        }
    }
}

/// Whom AMD gave a VLEK to, as its certificate spells the name.
#[derive(Clone, Debug, PartialEq, Eq, Display)]
pub struct Provider(pub String);

impl Item for Provider {
    fn from_text(text: &str) -> Result<Self, InputError> {
        match text.trim() {
            name if !name.is_empty() && name == input::printable(name) => Ok(Self(name.into())),
            _ => bail!("expected a provider's name in printable ASCII, found {text:?}"),
        }
    }
}

/// L1's whole command line, as `/proc/cmdline` has it.
#[derive(Clone, Debug, PartialEq, Eq, Display)]
#[display("{}", quoted(_0))]
pub struct CommandLine(pub String);

impl Item for CommandLine {
    fn from_text(text: &str) -> Result<Self, InputError> {
        Ok(Self(text.into()))
    }
}

/// The number of a PCR, as a key. It has one spelling, so that no PCR is given twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Pcr(pub usize);

impl TryFrom<String> for Pcr {
    type Error = InputError;

    fn try_from(text: String) -> Result<Self, InputError> {
        match (0..PCR_COUNT).find(|pcr| pcr.to_string() == text) {
            Some(pcr) => Ok(Self(pcr)),
            None => bail!("expected a PCR's number from 0 to {}, found {text:?}", PCR_COUNT - 1),
        }
    }
}

impl Item for Product {
    fn from_text(text: &str) -> Result<Self, InputError> {
        match Self::from_name(text) {
            Some(product) => Ok(product),
            None => bail!("{text:?} is none of Milan, Genoa, Bergamo, Siena, Turin and Venice"),
        }
    }
}

impl Item for LinkKind {
    fn from_text(text: &str) -> Result<Self, InputError> {
        match Self::ALL.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(text.trim())) {
            Some(kind) => Ok(kind),
            None => bail!("{text:?} is none of report, azure-report, anchor, vmpl-guest and keyed-guest"),
        }
    }
}

/// One allowed value, or a list of them that is not empty.
#[derive(Clone, Debug)]
pub struct AnyOf<T>(pub Vec<T>);

impl<T: fmt::Display> fmt::Display for AnyOf<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(T::to_string).collect::<Vec<_>>().join(" or "))
    }
}

/// Fails `check` unless `found` is allowed. An absent list allows anything.
pub(super) fn expect<T: PartialEq + fmt::Display>(
    check: Check,
    allowed: &Option<AnyOf<T>>,
    found: T,
    findings: &mut Findings,
) {
    if let Some(allowed) = allowed.as_ref().filter(|allowed| !allowed.0.contains(&found)) {
        findings.fail(check, allowed, found);
    }
}

/// A VMPL that a guest can ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[display("VMPL {_0}")]
pub struct Vmpl(pub u32);

impl Item for Vmpl {
    fn from_number(number: i64) -> Result<Self, InputError> {
        match number {
            0..=3 => Ok(Self(number as u32)),
            _ => bail!("expected a VMPL from 0 to 3, found {number}"),
        }
    }
}

/// Each value is read inside the visitor, so that an error has the line of the item and not of its list.
struct Reader<T> {
    in_list: bool,
    items: PhantomData<T>,
}

impl<'de, T: Item> DeserializeSeed<'de> for Reader<T> {
    type Value = Vec<T>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Vec<T>, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de, T: Item> Visitor<'de> for Reader<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value or a list of values")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Vec<T>, E> {
        Ok(vec![T::from_text(text).map_err(E::custom)?])
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<Vec<T>, E> {
        Ok(vec![T::from_number(number).map_err(E::custom)?])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<T>, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element_seed(Self { in_list: true, ..self })? {
            items.extend(item);
        }
        match (self.in_list, items.is_empty()) {
            (true, _) => Err(Error::custom("expected a value, found a list within the list")),
            (_, true) => {
                Err(Error::custom("an empty list allows nothing; to allow anything, leave the key out"))
            }
            _ => Ok(items),
        }
    }
}

impl<'de, T: Item> Deserialize<'de> for AnyOf<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Reader { in_list: false, items: PhantomData }).map(Self)
    }
}
