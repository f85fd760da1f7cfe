//! CoRIMs as other programs write them, built from their parts.

use corim::cbor::value::Value;

/// The classes of a VCEK's reports and of a VLEK's.
pub const BY_CHIP: &[u8] = b"\x2b\x06\x01\x04\x01\x9c\x78\x03\x01";
pub const BY_PROVIDER: &[u8] = b"\x2b\x06\x01\x04\x01\x9c\x78\x03\x02";

pub fn int(number: impl Into<i128>) -> Value {
    Value::Integer(number.into())
}

pub fn text(text: &str) -> Value {
    Value::Text(text.into())
}

pub fn list(items: impl IntoIterator<Item = Value>) -> Value {
    Value::Array(items.into_iter().collect())
}

pub fn map(entries: impl IntoIterator<Item = (i32, Value)>) -> Value {
    Value::Map(entries.into_iter().map(|(key, value)| (int(key), value)).collect())
}

pub fn tag(tag: u64, value: Value) -> Value {
    Value::Tag(tag, value.into())
}

pub fn raw(bytes: &[u8]) -> Value {
    tag(560, Value::Bytes(bytes.into()))
}

pub fn encode(value: &Value) -> Vec<u8> {
    corim::cbor::encode(value).unwrap()
}

pub fn class(oid: &[u8]) -> (i32, Value) {
    (0, map([(0, tag(111, Value::Bytes(oid.into())))]))
}

pub fn measured(mkey: i32, values: impl IntoIterator<Item = (i32, Value)>) -> Value {
    map([(0, int(mkey)), (1, map(values))])
}

pub fn digest(mkey: i32, digest: &[u8]) -> Value {
    measured(mkey, [(2, list([list([int(7), Value::Bytes(digest.into())])]))])
}

pub fn by_chip(measurements: impl IntoIterator<Item = Value>) -> Value {
    list([map([class(BY_CHIP)]), list(measurements)])
}

pub fn comid(triples: impl IntoIterator<Item = (i32, Value)>) -> Value {
    tag(506, Value::Bytes(encode(&map([(1, map([(0, text("tag"))])), (4, map(triples))]))))
}

/// A CoRIM of these reference triples, with further entries in its map.
pub fn corim(
    triples: impl IntoIterator<Item = Value>,
    more: impl IntoIterator<Item = (i32, Value)>,
) -> Vec<u8> {
    let entries = [(0, text("id")), (1, list([comid([(0, list(triples))])]))];
    encode(&tag(501, map(entries.into_iter().chain(more))))
}
