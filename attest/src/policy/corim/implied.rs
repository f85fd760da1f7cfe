//! What a level's keys imply as reference values, and what reference values imply as keys.

use super::MAX_TRIPLES;
use super::cbor::Result;
use crate::pki::KeyKind;
use crate::policy::appraise::{ALLOWANCES, DEMANDS};
use crate::policy::file::Level;
use crate::policy::reference::*;
use crate::policy::values::{AnyOf, Hex};
use evidence::input::bail;
use snp_abi::report::{GuestPolicy, PlatformInfo, TcbVersion};

/// One reference for each combination of the level's lists. A report that the level accepts matches one of them.
pub fn references(level: &Level) -> Result<Vec<Reference>> {
    let signed_by =
        |key, provider| Reference { key: Some(key), provider, conditions: common_conditions(level) };
    let mut references = match &level.providers {
        Some(names) => names.0.iter().map(|name| signed_by(KeyKind::Vlek, Some(name.clone()))).collect(),
        None => vec![signed_by(KeyKind::Vcek, None), signed_by(KeyKind::Vlek, None)],
    };
    let lists = [
        choices(FAMILY_ID, &level.family_ids, |id| id.0),
        choices(IMAGE_ID, &level.image_ids, |id| id.0),
        choices(VMPL, &level.vmpl, |vmpl| vmpl.0.to_le_bytes()),
        choices(MEASUREMENT, &level.measurements, |digest| digest.0),
        choices(HOST_DATA, &level.host_data, |data| data.0),
        choices(ID_KEY_DIGEST, &level.id_keys, |key| key.0),
        choices(AUTHOR_KEY_DIGEST, &level.author_keys, |key| key.0),
        choices(CHIP_ID, &level.chip_ids, |id| id.0),
    ];
    for list in lists.iter().flatten() {
        if references.len() * list.len() > MAX_TRIPLES {
            bail!("its lists have more combinations than the limit of {MAX_TRIPLES} reference triples");
        }
        references = references
            .iter()
            .flat_map(|reference| list.iter().map(|choice| with(reference, choice)))
            .collect();
    }
    let names_software = |reference: &Reference| {
        let is_key = |field| reference.pin(field).is_some_and(|key| key != [0; 48]);
        reference.pin(MEASUREMENT).is_some() || is_key(ID_KEY_DIGEST) || is_key(AUTHOR_KEY_DIGEST)
    };
    if !references.iter().all(names_software) {
        bail!("it has no `measurements` and no signer, so its reference values would match any software");
    }
    Ok(references)
}

fn choices<T, const N: usize>(
    field: &'static Field,
    allowed: &Option<AnyOf<T>>,
    bytes: fn(&T) -> [u8; N],
) -> Option<Vec<Condition>> {
    Some(allowed.as_ref()?.0.iter().map(|item| Condition::equal(field, &bytes(item))).collect())
}

fn with(reference: &Reference, condition: &Condition) -> Reference {
    let mut reference = reference.clone();
    // The profile cannot say that there must be no author key.
    if *condition != Condition::equal(AUTHOR_KEY_DIGEST, &[0; 48]) {
        reference.conditions.push(condition.clone());
    }
    reference
}

fn common_conditions(level: &Level) -> Vec<Condition> {
    let when = |applies: bool, bits: u64| if applies { bits } else { 0 };
    let at_least =
        |field, value: &[u8]| Condition { field, relation: Relation::AtLeast, value: value.to_vec() };
    let mut conditions =
        Vec::from_iter(level.min_guest_svn.map(|svn| at_least(GUEST_SVN, &svn.to_le_bytes())));

    let least = level.guest_policy.unwrap_or(ALLOWANCES);
    let forbidden = when(!level.allow_debug, GuestPolicy::DEBUG.0)
        | when(!level.allow_migration_agent, GuestPolicy::MIGRATION_AGENT.0)
        | ALLOWANCES & !least;
    let alias_check = when(level.require_alias_check, PlatformInfo::ALIAS_CHECK_COMPLETE.0);
    let smt = when(level.allow_smt == Some(false), PlatformInfo::SMT.0);
    for (field, set, clear) in [(POLICY, least & DEMANDS, forbidden), (PLATFORM_INFO, alias_check, smt)] {
        conditions.extend((set | clear != 0).then(|| Condition::bits(field, set, clear)));
    }
    if let Some(floor) = tcb_floor(level) {
        conditions.extend(
            [CURRENT_TCB, REPORTED_TCB, COMMITTED_TCB, LAUNCH_TCB].map(|field| at_least(field, &floor)),
        );
    }
    conditions
}

/// `min_tcb` as a TCB field, if it is the same one for all of the level's products.
fn tcb_floor(level: &Level) -> Option<[u8; 8]> {
    let mut floors = level.products.as_ref()?.0.iter().map(|product| {
        let mut floor = [0; 8];
        for (part, byte) in product.tcb(TcbVersion { bytes: [0, 1, 2, 3, 4, 5, 6, 7] }).0 {
            floor[usize::from(byte)] = level.min_tcb.get(&part).copied().unwrap_or(0);
        }
        floor
    });
    floors.next().filter(|first| *first != [0; 8] && floors.all(|floor| floor == *first))
}

/// Makes the level demand one of `references`. A field that all of them pin counts towards an identity, as its key does.
pub fn demand(level: &mut Level, references: Vec<Reference>) {
    fill(&mut level.measurements, MEASUREMENT, &references);
    fill(&mut level.host_data, HOST_DATA, &references);
    fill(&mut level.id_keys, ID_KEY_DIGEST, &references);
    fill(&mut level.author_keys, AUTHOR_KEY_DIGEST, &references);
    fill(&mut level.image_ids, IMAGE_ID, &references);
    let svn = |reference: &Reference| {
        let condition = reference.conditions.iter().find(|condition| condition.field == GUEST_SVN)?;
        u32::try_from(number(&condition.value)).ok()
    };
    // `None` is the least, so one reference with no security version leaves the level with none.
    level.min_guest_svn = level.min_guest_svn.or(references.iter().map(svn).min().flatten());
    level.references = references;
}

fn fill<const N: usize>(allowed: &mut Option<AnyOf<Hex<N>>>, field: &Field, references: &[Reference]) {
    let pins = references.iter().map(|reference| Some(Hex(reference.pin(field)?.try_into().ok()?)));
    if let (None, Some(mut pins)) = (&allowed, pins.collect::<Option<Vec<_>>>()) {
        pins.sort_by_key(|pin| pin.0);
        pins.dedup();
        *allowed = Some(AnyOf(pins));
    }
}
