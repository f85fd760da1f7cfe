//! Walking CBOR so that no key is passed over by accident.

use corim::cbor::value::Value;
use corim::cbor::{self, DecodeLimits};
use evidence::input::{InputError, MAX_INPUT_SIZE, bail};

pub type Result<T> = std::result::Result<T, InputError>;

const MAX_DEPTH: usize = 16;
const MAX_VALUES: usize = 250_000;

/// The CBOR tags that a CoRIM uses.
pub mod tag {
    pub const TIME: u64 = 1;
    pub const COSE_SIGN1: u64 = 18;
    pub const URI: u64 = 32;
    pub const OID: u64 = 111;
    /// Early drafts put this around either kind of CoRIM.
    pub const ANY_CORIM: u64 = 500;
    pub const CORIM: u64 = 501;
    pub const SIGNED_CORIM: u64 = 502;
    pub const COMID: u64 = 506;
    pub const SVN: u64 = 552;
    pub const MIN_SVN: u64 = 553;
    pub const BYTES: u64 = 560;
    pub const MASKED_BYTES: u64 = 563;
}

pub fn decode(bytes: &[u8]) -> Result<Value> {
    let mut limits = DecodeLimits::default();
    limits.max_input_bytes = MAX_INPUT_SIZE;
    limits.max_depth = MAX_DEPTH;
    limits.max_values = MAX_VALUES;
    cbor::decode_exact_with_limits(bytes, &limits).or_else(|error| bail!("its CBOR: {error}"))
}

pub fn encode(value: &Value) -> Result<Vec<u8>> {
    cbor::encode(value).or_else(|error| bail!("it cannot be written as CBOR: {error}"))
}

pub fn tagged(tag: u64, value: Value) -> Value {
    Value::Tag(tag, Box::new(value))
}

pub fn map(entries: impl IntoIterator<Item = (i128, Value)>) -> Value {
    Value::Map(entries.into_iter().map(|(key, value)| (Value::Integer(key), value)).collect())
}

/// `value` without `tag`, if it has that.
pub fn untagged(value: Value, tag: u64) -> Value {
    match value {
        Value::Tag(found, inner) if found == tag => *inner,
        other => other,
    }
}

pub fn bytes(value: Value, what: &str) -> Result<Vec<u8>> {
    untagged(value, tag::BYTES).into_bytes().map_or_else(|| bail!("{what} is not bytes"), Ok)
}

pub fn unsigned(value: Value, what: &str) -> Result<u64> {
    let number = value.into_integer().and_then(|number| number.try_into().ok());
    number.map_or_else(|| bail!("{what} is not a whole number from 0 up"), Ok)
}

/// CoRIM has no empty lists.
pub fn list(value: Value, what: &str) -> Result<Vec<Value>> {
    let items = value.into_array().filter(|items| !items.is_empty());
    items.map_or_else(|| bail!("{what} is not a list with something in it"), Ok)
}

pub fn tuple<const N: usize>(value: Value, what: &str) -> Result<[Value; N]> {
    let items = value.into_array().and_then(|items| items.try_into().ok());
    items.map_or_else(|| bail!("{what} is not a list of {N}"), Ok)
}

/// The values of `keys` in a map, which may have no other key and none twice. `refused` names some other keys.
pub fn entries<const N: usize>(
    value: Value,
    what: &str,
    keys: [i128; N],
    refused: &[(i128, &str)],
) -> Result<[Option<Value>; N]> {
    let Value::Map(entries) = value else { bail!("{what} is not a map") };
    let mut values = [const { None }; N];
    for (key, value) in entries {
        let Value::Integer(key) = key else { bail!("{what} has a key that is no number") };
        let Some(index) = keys.iter().position(|&known| known == key) else {
            match refused.iter().find(|(known, _)| *known == key) {
                Some((_, name)) => bail!("{what} has {name} (key {key}), which this verifier does not apply"),
                None => bail!("{what} has the unknown key {key}, which may be a rule"),
            }
        };
        if values[index].replace(value).is_some() {
            bail!("{what} has the key {key} twice");
        }
    }
    Ok(values)
}

pub fn required(value: Option<Value>, what: &str) -> Result<Value> {
    value.map_or_else(|| bail!("{what} is missing"), Ok)
}
