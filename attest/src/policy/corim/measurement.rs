//! One `measurement-map`: the conditions on one field of the report.

use super::cbor::{self, Result, tag};
use crate::policy::reference::{
    CHIP_ID, Condition, FIELDS, Field, HOST_DATA, Kind, MEASUREMENT, POLICY, Relation, number,
};
use corim::cbor::value::Value;
use evidence::input::bail;
use snp_abi::report::GuestPolicy;

/// From IANA's registry of named hash algorithms.
const SHA_256: i128 = 1;
const SHA_384: i128 = 7;

/// The keys of a `measurement-values-map`.
const VERSION: i128 = 0;
const SVN: i128 = 1;
const DIGESTS: i128 = 2;
const FLAGS: i128 = 3;
const RAW_VALUE: i128 = 4;
const MASK: i128 = 5;
const RAW_INT: i128 = 15;

/// Who wrote a CoRIM, by the profile that it names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Profile {
    Amd,
    /// Its raw numbers are big-endian, and an instance may be the measurement.
    Veraison,
    /// The `igvm` crate's, which holds a launch digest alone.
    Igvm,
}

pub fn write(Condition { field, relation, value }: &Condition) -> Value {
    let raw = || (RAW_VALUE, cbor::tagged(tag::BYTES, Value::Bytes(value.clone())));
    let values = match relation {
        Relation::AtLeast => vec![(SVN, cbor::tagged(tag::MIN_SVN, Value::Integer(number(value).into())))],
        Relation::Masked(mask) => vec![raw(), (MASK, Value::Bytes(mask.clone()))],
        // The draft calls HOST_DATA's 32 bytes a SHA-384 digest, which Veraison refuses.
        Relation::Equal if field.kind == Kind::Digest && *field != HOST_DATA => {
            let digest = Value::Array(vec![Value::Integer(SHA_384), Value::Bytes(value.clone())]);
            vec![(DIGESTS, Value::Array(vec![digest]))]
        }
        Relation::Equal => vec![raw()],
    };
    cbor::map([(0, Value::Integer(field.key.into())), (1, cbor::map(values))])
}

pub fn read(measurement: Value, profile: Profile) -> Result<Vec<Condition>> {
    let [key, values] =
        cbor::entries(measurement, "a measurement", [0, 1], &[(2, "an authority that must vouch")])?;
    let values = cbor::required(values, "a measurement's value")?;
    let field = match key {
        None => return read_flags(values),
        Some(Value::Text(name)) if profile == Profile::Igvm && name == MEASUREMENT.name => MEASUREMENT,
        Some(Value::Integer(key)) => match FIELDS.iter().find(|field| i128::from(field.key) == key) {
            Some(field) => *field,
            None => bail!("the mkey {key} names no field of a report"),
        },
        Some(_) => bail!("an mkey is not one of the profile's numbers"),
    };
    read_values(field, values, profile).or_else(|error| bail!("{}: {error}", field.name))
}

fn read_values(field: &'static Field, values: Value, profile: Profile) -> Result<Vec<Condition>> {
    let keys = [VERSION, SVN, DIGESTS, RAW_VALUE, MASK, RAW_INT];
    let [version, svn, digests, raw, mask, integer] =
        cbor::entries(values, "its value", keys, &[(FLAGS, "flags")])?;
    if mask.is_some() && raw.is_none() {
        bail!("it has a mask and no raw value");
    }
    let conditions = [
        version.map(|version| read_version(field, version)),
        svn.map(|svn| read_svn(field, svn)),
        digests.map(|digests| read_digest(field, digests)),
        raw.map(|raw| read_raw(field, raw, mask, profile)),
        integer.map(|integer| {
            demand(field, &[Kind::Number], "an integer")?;
            Ok(Condition::equal(field, &narrowed(field, cbor::unsigned(integer, "its integer")?)?))
        }),
    ];
    if conditions.iter().all(Option::is_none) {
        bail!("its value is empty");
    }
    conditions.into_iter().flatten().collect()
}

fn demand(field: &Field, kinds: &[Kind], what: &str) -> Result<()> {
    if kinds.contains(&field.kind) { Ok(()) } else { bail!("the profile does not compare it with {what}") }
}

fn narrowed(field: &Field, number: u64) -> Result<Vec<u8>> {
    match number.to_le_bytes().split_at_checked(field.span.len()) {
        Some((low, high)) if high.iter().all(|&byte| byte == 0) => Ok(low.to_vec()),
        _ => bail!("{number} is too large for it"),
    }
}

/// The field's own size, or the 8 bytes of a chip id from Turin on.
pub fn sized(field: &Field, mut bytes: Vec<u8>) -> Result<Vec<u8>> {
    if bytes.len() != field.span.len() && (field, bytes.len()) != (CHIP_ID, 8) {
        bail!("expected {} bytes, found {}", field.span.len(), bytes.len());
    }
    bytes.resize(field.span.len(), 0);
    Ok(bytes)
}

/// Versions are compared for equality, so their scheme does not matter.
fn read_version(field: &'static Field, version: Value) -> Result<Condition> {
    demand(field, &[Kind::Version, Kind::Firmware], "a version")?;
    let [text, _scheme] = cbor::entries(version, "its version", [0, 1], &[])?;
    let text = text.and_then(Value::into_text).unwrap_or_default();
    let value = match field.kind {
        Kind::Firmware => text.rsplit('.').map(|part| part.parse().ok()).collect(),
        _ => text.parse::<u32>().ok().map(|version| version.to_le_bytes().to_vec()),
    };
    match value.filter(|value| value.len() == field.span.len()) {
        Some(value) => Ok(Condition::equal(field, &value)),
        None => bail!("it cannot have the version {text:?}"),
    }
}

fn read_svn(field: &'static Field, svn: Value) -> Result<Condition> {
    demand(field, &[Kind::Svn, Kind::Tcb], "a security version")?;
    let (relation, svn) = match svn {
        Value::Tag(tag::MIN_SVN, least) => (Relation::AtLeast, *least),
        exact => (Relation::Equal, cbor::untagged(exact, tag::SVN)),
    };
    Ok(Condition { field, relation, value: narrowed(field, cbor::unsigned(svn, "its security version")?)? })
}

fn read_digest(field: &'static Field, digests: Value) -> Result<Condition> {
    demand(field, &[Kind::Digest], "a digest")?;
    // Several would be one thing's hashes under several algorithms, and a report has one.
    let [digest] = cbor::tuple(digests, "its list of digests")?;
    let [algorithm, value] = cbor::tuple(digest, "its digest")?;
    match algorithm {
        Value::Integer(SHA_384) => {}
        Value::Integer(SHA_256) if field == HOST_DATA => {}
        Value::Text(name) if name == "sha-384" => {}
        _ => bail!("its digest is not SHA-384"),
    }
    Ok(Condition::equal(field, &sized(field, cbor::bytes(value, "its digest")?)?))
}

fn read_raw(field: &'static Field, raw: Value, mask: Option<Value>, profile: Profile) -> Result<Condition> {
    demand(field, &[Kind::Number, Kind::Bytes, Kind::Digest], "a raw value")?;
    let (value, mask) = match (raw, mask) {
        (Value::Tag(tag::MASKED_BYTES, pair), None) => {
            let [value, mask] = cbor::tuple(*pair, "its masked value")?;
            (value, Some(mask))
        }
        other => other,
    };
    let bytes = |value| -> Result<_> {
        let mut bytes = sized(field, cbor::bytes(value, "its raw value or mask")?)?;
        if profile == Profile::Veraison && field.kind == Kind::Number {
            bytes.reverse();
        }
        Ok(bytes)
    };
    let relation = mask.map(bytes).transpose()?.map_or(Relation::Equal, Relation::Masked);
    Ok(Condition { field, relation, value: bytes(value)? })
}

/// A measurement with no key holds flags. Of those, only `is-debug` differs between SEV-SNP guests.
fn read_flags(values: Value) -> Result<Vec<Condition>> {
    let [flags] = cbor::entries(values, "a measurement with no mkey", [FLAGS], &[])?;
    let flags = cbor::required(flags, "a measurement's mkey")?;
    let [debug, protections @ ..] = cbor::entries(flags, "the map of flags", [3, 4, 5, 9], &[])?;
    if protections.into_iter().flatten().any(|flag| flag != Value::Bool(true)) {
        bail!("its flags deny a protection that every SEV-SNP guest has");
    }
    match debug {
        None => Ok(Vec::new()),
        Some(Value::Bool(true)) => Ok(vec![Condition::bits(POLICY, GuestPolicy::DEBUG.0, 0)]),
        Some(Value::Bool(false)) => Ok(vec![Condition::bits(POLICY, 0, GuestPolicy::DEBUG.0)]),
        Some(_) => bail!("the flag is-debug is neither true nor false"),
    }
}
