//! Reading a CoRIM as a policy. Whatever could be a rule is applied or refused.

use super::cbor::{self, Result, tag};
use super::measurement::{self, Profile};
use super::{BY_CHIP, BY_PROVIDER, EXTENSION_KEY, EXTENSION_NAME, EXTENSION_VERSION, MAX_TRIPLES, implied};
use crate::MAX_LINKS;
use crate::pki::KeyKind;
use crate::policy::reference::{CHIP_ID, Condition, MEASUREMENT, Reference};
use crate::policy::values::{Item, Provider};
use crate::policy::{Policy, file};
use corim::cbor::value::Value;
use evidence::input::{MAX_INPUT_SIZE, bail};
use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

const PROFILES: [(&str, Profile); 3] = [
    ("tag:amd.com,2025:snp-corim-profile", Profile::Amd),
    ("tag:amd.com,2024:snp-corim-profile", Profile::Veraison),
    ("tag:microsoft.com,2026:launch-measurement/v1", Profile::Igvm),
];

const OTHER_TRIPLES: [(i128, &str); 8] = [
    (1, "endorsed values"),
    (2, "identity keys"),
    (3, "attestation keys"),
    (4, "dependencies"),
    (5, "memberships"),
    (6, "CoSWID links"),
    (8, "a series of conditional endorsements"),
    (10, "conditional endorsements"),
];

/// `None` unless `bytes`, or their hex or base64, start with a CBOR map, list or tag, as no policy file does.
pub fn read(bytes: &[u8]) -> Option<Result<Policy>> {
    let unwrapped = (bytes.len() <= MAX_INPUT_SIZE).then(|| evidence::forms::unwrapped(bytes)).flatten();
    let bytes = unwrapped.as_deref().unwrap_or(bytes);
    matches!(bytes, [0x84 | 0xa1..=0xb7 | 0xd2 | 0xd9, ..])
        .then(|| policy(bytes).or_else(|error| bail!("as a CoRIM: {error}")))
}

fn policy(bytes: &[u8]) -> Result<Policy> {
    let corim = match cbor::untagged(cbor::decode(bytes)?, tag::ANY_CORIM) {
        Value::Tag(tag::COSE_SIGN1 | tag::SIGNED_CORIM, _) | Value::Array(_) => {
            bail!(
                "it is signed, and this verifier checks no CoRIM's signature: verify it elsewhere, and give its payload"
            )
        }
        Value::Tag(tag::COMID, _) => bail!("it is a CoMID alone, with no CoRIM around it"),
        corim => cbor::untagged(corim, tag::CORIM),
    };
    let keys = [0, 1, 3, 4, 5, EXTENSION_KEY];
    let [_id, tags, profile, validity, _entities, extension] =
        cbor::entries(corim, "it", keys, &[(2, "other CoRIMs that it depends on")])?;
    let profile = profile.map_or(Ok(Profile::Amd), read_profile)?;
    let mut layers = vec![Vec::new(); MAX_LINKS];
    let mut count = 0;
    for comid in cbor::list(cbor::required(tags, "its list of tags")?, "its list of tags")? {
        for triple in triples(comid, profile)? {
            count += 1;
            if count > MAX_TRIPLES {
                bail!("it has more reference triples than the limit of {MAX_TRIPLES}");
            }
            let (layer, reference) =
                read_triple(triple, profile).or_else(|error| bail!("triple {count}: {error}"))?;
            layers[layer].push(reference);
        }
    }
    layers.truncate(layers.iter().rposition(|layer| !layer.is_empty()).map_or(0, |last| last + 1));
    if let Some(layer) = layers.iter().position(Vec::is_empty) {
        bail!("it has no reference values for layer {layer}, but has some for a layer below");
    }
    let mut policy = match extension {
        Some(extension) => carried(extension)?,
        None => Policy { levels: vec![file::Level::default(); layers.len()], ..Policy::default() },
    };
    if policy.levels.len() != layers.len() {
        bail!(
            "it has {} layers, and the policy that it carries has {} levels",
            layers.len(),
            policy.levels.len()
        );
    }
    for (level, references) in policy.levels.iter_mut().zip(layers) {
        // Triples that only repeat the level add nothing to it. Any others must hold as well.
        if implied::references(level).ok().as_ref() != Some(&references) {
            implied::demand(level, references);
        }
    }
    policy.period = validity.map(read_period).transpose()?;
    Ok(policy)
}

fn carried(extension: Value) -> Result<Policy> {
    match extension.into_array().as_deref() {
        Some([Value::Text(name), Value::Integer(version), rest @ ..]) if name == EXTENSION_NAME => match rest
        {
            _ if *version != EXTENSION_VERSION => {
                bail!(
                    "it has {EXTENSION_NAME} of version {version}, and the newest known is {EXTENSION_VERSION}"
                )
            }
            [Value::Text(text)] => {
                file::read(text.as_bytes()).or_else(|error| bail!("the policy that it carries: {error}"))
            }
            _ => bail!("its {EXTENSION_NAME} is not the text of one policy file"),
        },
        _ => bail!("it has an unknown extension under the key {EXTENSION_KEY}, which may be a rule"),
    }
}

fn read_profile(profile: Value) -> Result<Profile> {
    // Early drafts have a list.
    let [profile] =
        if let Value::Array(_) = profile { cbor::tuple(profile, "its profile")? } else { [profile] };
    let Value::Text(uri) = cbor::untagged(profile, tag::URI) else { bail!("its profile is not a URI") };
    match PROFILES.iter().find(|(known, _)| *known == uri) {
        Some(&(_, profile)) => Ok(profile),
        None => bail!("its profile is {uri:?}, which is not one for SEV-SNP"),
    }
}

fn read_period(validity: Value) -> Result<RangeInclusive<SystemTime>> {
    let time = |value| -> Result<_> {
        let seconds = cbor::unsigned(cbor::untagged(value, tag::TIME), "a time in its validity")?;
        UNIX_EPOCH
            .checked_add(Duration::from_secs(seconds))
            .map_or_else(|| bail!("a time is out of range"), Ok)
    };
    let [start, end] = cbor::entries(validity, "its validity", [0, 1], &[])?;
    Ok(start.map_or(Ok(UNIX_EPOCH), time)?..=time(cbor::required(end, "the end of its validity")?)?)
}

fn triples(tag: Value, profile: Profile) -> Result<Vec<Value>> {
    // Early drafts put the CBOR tag inside the bytes.
    let tag = match tag {
        Value::Bytes(bytes) => cbor::decode(&bytes)?,
        tag => tag,
    };
    let comid = match tag {
        Value::Tag(tag::COMID, comid) => match *comid {
            Value::Bytes(bytes) => cbor::decode(&bytes)?,
            comid => comid,
        },
        _ => bail!("it has a tag that is no CoMID, such as a CoSWID or a store of trust anchors"),
    };
    let [_language, _id, _entities, triples] =
        cbor::entries(comid, "a CoMID", [0, 1, 2, 4], &[(3, "links to other tags")])?;
    let triples = cbor::required(triples, "a CoMID's map of triples")?;
    let references = if profile == Profile::Igvm {
        // Its one series gives the digest a security version, and demands nothing.
        let [references, _series] = cbor::entries(triples, "a CoMID", [0, 8], &OTHER_TRIPLES)?;
        references
    } else {
        let [references] = cbor::entries(triples, "a CoMID", [0], &OTHER_TRIPLES)?;
        references
    };
    cbor::list(references.unwrap_or(Value::Null), "a CoMID's list of reference values")
}

/// The index of the level that it is for, and what it demands.
fn read_triple(triple: Value, profile: Profile) -> Result<(usize, Reference)> {
    let [environment, measurements] = cbor::tuple(triple, "it")?;
    let [class, instance] = cbor::entries(environment, "its environment", [0, 1], &[(2, "a group")])?;
    let (layer, key) = read_class(cbor::required(class, "its class")?, profile)?;
    let mut reference = Reference { key, ..Reference::default() };
    match (instance.map(|instance| cbor::bytes(instance, "its instance")).transpose()?, key) {
        (None, _) => {}
        (Some(digest), _) if profile == Profile::Veraison && digest.len() == MEASUREMENT.span.len() => {
            reference.conditions.push(Condition::equal(MEASUREMENT, &digest));
        }
        (Some(id), Some(KeyKind::Vcek)) => {
            let id = measurement::sized(CHIP_ID, id).or_else(|error| bail!("its chip: {error}"))?;
            reference.conditions.push(Condition::equal(CHIP_ID, &id));
        }
        (Some(name), Some(KeyKind::Vlek)) => {
            reference.provider = Some(Provider::from_text(&String::from_utf8_lossy(&name))?);
        }
        (Some(_), None) => bail!("it has an instance, which its profile does not allow"),
    }
    for item in cbor::list(measurements, "its list of measurements")? {
        reference.conditions.extend(measurement::read(item, profile)?);
    }
    Ok((layer, reference))
}

fn read_class(class: Value, profile: Profile) -> Result<(usize, Option<KeyKind>)> {
    let [id, vendor, model, layer] = cbor::entries(class, "its class", [0, 1, 2, 3], &[(4, "an index")])?;
    let layer = layer.map_or(Ok(0), |layer| cbor::unsigned(layer, "its layer"))?;
    if layer >= MAX_LINKS as u64 {
        bail!("it is for layer {layer}, and evidence has at most {MAX_LINKS} links");
    }
    let key = match (id.map(|id| cbor::untagged(id, tag::OID)), vendor, model) {
        // The draft's examples have the OID's DER header too.
        (Some(Value::Bytes(oid)), None, None) => match oid.strip_prefix(&[6, 9]).unwrap_or(&oid) {
            BY_CHIP => Some(KeyKind::Vcek),
            BY_PROVIDER => Some(KeyKind::Vlek),
            _ => bail!("its class id is neither of AMD's for SEV-SNP"),
        },
        (None, Some(Value::Text(vendor)), Some(Value::Text(model))) if profile == Profile::Igvm => {
            if [&vendor, &model] != ["AMD", "SEV-SNP"] {
                bail!("it is for {vendor} {model}, not for AMD SEV-SNP");
            }
            None
        }
        _ => bail!("its class is not one of the profile's"),
    };
    Ok((layer as usize, key))
}
