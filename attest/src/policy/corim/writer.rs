//! Writing a policy file as a CoRIM.

use super::cbor::{self, Result, map, tag, tagged};
use super::{
    BY_CHIP, BY_PROVIDER, EXTENSION_KEY, EXTENSION_NAME, EXTENSION_VERSION, MAX_TRIPLES, implied, measurement,
};
use crate::pki::KeyKind;
use crate::policy::file;
use crate::policy::reference::Reference;
use corim::cbor::value::Value;
use evidence::input::{self, bail};
use sha2::{Digest, Sha256};

/// It names no profile. AMD's draft makes that optional, and CoRIM's drafts disagree on whether it is a list.
pub fn write(bytes: &[u8]) -> Result<Vec<u8>> {
    let policy = file::read(bytes)?;
    let mut triples = Vec::new();
    for (layer, level) in policy.levels.iter().enumerate() {
        let references = implied::references(level).or_else(|error| bail!("level {}: {error}", layer + 1))?;
        triples.extend(references.iter().map(|reference| triple(layer, reference)));
    }
    if !(1..=MAX_TRIPLES).contains(&triples.len()) {
        bail!("its levels make {} reference triples, and a CoRIM has 1 to {MAX_TRIPLES}", triples.len());
    }
    let text = text::decode(bytes).unwrap_or_default().into_owned();
    let id = Value::Text(format!("{EXTENSION_NAME}-{}", hex::encode(&Sha256::digest(&text)[..16])));
    let comid = map([(1, map([(0, id.clone())])), (4, map([(0, Value::Array(triples))]))]);
    let tags = vec![tagged(tag::COMID, Value::Bytes(cbor::encode(&comid)?))];
    let extension =
        vec![Value::Text(EXTENSION_NAME.into()), Value::Integer(EXTENSION_VERSION), Value::Text(text)];
    let corim = map([(0, id), (1, Value::Array(tags)), (EXTENSION_KEY, Value::Array(extension))]);
    let corim = cbor::encode(&tagged(tag::CORIM, corim))?;
    input::check_size(&corim).or_else(|error| bail!("as a CoRIM, {error}"))?;
    Ok(corim)
}

/// A nested level's class has a `layer`. Classes are compared whole, so no other verifier takes it for a VM's own.
fn triple(layer: usize, reference: &Reference) -> Value {
    let oid = if reference.key == Some(KeyKind::Vlek) { BY_PROVIDER } else { BY_CHIP };
    let mut class = vec![(0, tagged(tag::OID, Value::Bytes(oid.into())))];
    class.extend((layer > 0).then_some((3, Value::Integer(layer as i128))));
    let mut environment = vec![(0, map(class))];
    environment
        .extend(reference.provider.clone().map(|name| (1, tagged(tag::BYTES, Value::Bytes(name.0.into())))));
    Value::Array(vec![
        map(environment),
        Value::Array(reference.conditions.iter().map(measurement::write).collect()),
    ])
}
