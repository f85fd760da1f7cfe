//! Reference values: what a CoRIM says that a report must be, field by field.

use super::values::Provider;
use crate::pki::{Endorsement, KeyKind};
use crate::refusal::{Check, Findings};
use snp_abi::report::{AttestationReport, KeyInfo};
use std::ops::Range;
use zerocopy::IntoBytes;

/// How a field is written and compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The report's own version.
    Version,
    /// The firmware's: build, minor and major.
    Firmware,
    Svn,
    /// One security version in each byte.
    Tcb,
    Number,
    Bytes,
    Digest,
}

/// A field of the report.
#[derive(Debug, PartialEq, Eq)]
pub struct Field {
    /// Its `mkey` in AMD's profile.
    pub key: u16,
    pub name: &'static str,
    pub kind: Kind,
    pub span: Range<usize>,
    /// A `vmpl` guest's report has only its SVSM's copy, so the hardware's is judged.
    of_platform: bool,
}

macro_rules! fields {
    ($($key:literal $name:ident $kind:ident $span:expr, $of_platform:literal;)*) => {
        $(pub const $name: &Field =
            &Field { key: $key, name: stringify!($name), kind: Kind::$kind, span: $span, of_platform: $of_platform };)*
        pub const FIELDS: &[&Field] = &[$($name),*];
    };
}

fields! {
    0 VERSION Version 0x000..0x004, false;
    1 GUEST_SVN Svn 0x004..0x008, false;
    2 POLICY Number 0x008..0x010, false;
    3 FAMILY_ID Bytes 0x010..0x020, false;
    4 IMAGE_ID Bytes 0x020..0x030, false;
    5 VMPL Number 0x030..0x034, false;
    6 CURRENT_TCB Tcb 0x038..0x040, true;
    7 PLATFORM_INFO Number 0x040..0x048, true;
    640 REPORT_DATA Bytes 0x050..0x090, false;
    641 MEASUREMENT Digest 0x090..0x0c0, false;
    642 HOST_DATA Digest 0x0c0..0x0e0, false;
    643 ID_KEY_DIGEST Digest 0x0e0..0x110, false;
    644 AUTHOR_KEY_DIGEST Digest 0x110..0x140, false;
    645 REPORT_ID Bytes 0x140..0x160, false;
    646 REPORT_ID_MA Bytes 0x160..0x180, false;
    647 REPORTED_TCB Tcb 0x180..0x188, true;
    648 CPUID_FAM_ID Number 0x188..0x189, true;
    649 CPUID_MOD_ID Number 0x189..0x18a, true;
    650 CPUID_STEP Number 0x18a..0x18b, true;
    3328 CHIP_ID Bytes 0x1a0..0x1e0, true;
    3329 COMMITTED_TCB Tcb 0x1e0..0x1e8, true;
    3330 CURRENT_VERSION Firmware 0x1e8..0x1eb, true;
    3936 COMMITTED_VERSION Firmware 0x1ec..0x1ef, true;
    3968 LAUNCH_TCB Tcb 0x1f0..0x1f8, true;
}

impl Field {
    /// `None` if the report does not have it.
    fn of<'a>(&self, report: &'a AttestationReport) -> Option<&'a [u8]> {
        let is_absent = [CPUID_FAM_ID, CPUID_MOD_ID, CPUID_STEP].contains(&self) && report.version < 3
            || self == AUTHOR_KEY_DIGEST && !report.key_info.contains(KeyInfo::AUTHOR_KEY);
        (!is_absent).then(|| &report.as_bytes()[self.span.clone()])
    }

    fn show(&self, bytes: &[u8]) -> String {
        match (self.kind, bytes) {
            (Kind::Bytes | Kind::Digest, _) => hex::encode(bytes),
            (Kind::Firmware, [build, minor, major]) => format!("{major}.{minor}.{build}"),
            (Kind::Version | Kind::Svn, _) => number(bytes).to_string(),
            _ => format!("{:#x}", number(bytes)),
        }
    }
}

/// Up to eight little-endian bytes.
pub fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Relation {
    Equal,
    /// Equal in these bits.
    Masked(Vec<u8>),
    AtLeast,
}

/// `value`, and any mask, have the field's size and byte order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub field: &'static Field,
    pub relation: Relation,
    pub value: Vec<u8>,
}

impl Condition {
    pub fn equal(field: &'static Field, value: &[u8]) -> Self {
        Self { field, relation: Relation::Equal, value: value.to_vec() }
    }

    /// The bits `set` must be set, and the bits `clear` clear.
    pub fn bits(field: &'static Field, set: u64, clear: u64) -> Self {
        let relation = Relation::Masked((set | clear).to_le_bytes().into());
        Self { field, relation, value: set.to_le_bytes().into() }
    }

    fn holds(&self, found: &[u8]) -> bool {
        let mut pairs = found.iter().zip(&self.value);
        match &self.relation {
            Relation::Equal => found == self.value,
            Relation::Masked(mask) => {
                pairs.zip(mask).all(|((found, value), mask)| (found ^ value) & mask == 0)
            }
            // As one number, a newer microcode would make up for any older firmware.
            Relation::AtLeast if self.field.kind == Kind::Tcb => pairs.all(|(found, least)| found >= least),
            Relation::AtLeast => number(found) >= number(&self.value),
        }
    }

    /// What was expected and what was found, unless it holds.
    fn miss(&self, own: &AttestationReport, hardware: &AttestationReport) -> Option<(String, String)> {
        let Self { field, relation, value } = self;
        let found = match field.of(if field.of_platform { hardware } else { own }) {
            Some(found) if self.holds(found) => return None,
            Some(found) => format!("{} {}", field.name, field.show(found)),
            None => format!("no {}", field.name),
        };
        let qualifier = match relation {
            Relation::Equal => String::new(),
            Relation::Masked(mask) => format!(" under the mask {}", field.show(mask)),
            Relation::AtLeast => " or later".into(),
        };
        Some((format!("{} {}{qualifier}", field.name, field.show(value)), found))
    }
}

/// One reference triple. All that it says must hold.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reference {
    pub key: Option<KeyKind>,
    pub provider: Option<Provider>,
    pub conditions: Vec<Condition>,
}

impl Reference {
    /// The one value that it allows `field` to have.
    pub fn pin(&self, field: &Field) -> Option<&[u8]> {
        let is_pin =
            |condition: &&Condition| condition.field == field && condition.relation == Relation::Equal;
        self.conditions.iter().find(is_pin).map(|condition| &condition.value[..])
    }

    fn misses(
        &self,
        own: &AttestationReport,
        hardware: &AttestationReport,
        signer: &Endorsement,
    ) -> Vec<(String, String)> {
        let mut misses: Vec<_> =
            self.conditions.iter().filter_map(|condition| condition.miss(own, hardware)).collect();
        if let Some(key) = self.key.filter(|&key| key != signer.kind) {
            misses.push((format!("a {key}"), format!("a {}", signer.kind)));
        } else if let Some(name) =
            self.provider.as_ref().filter(|name| Some(&name.0) != signer.provider.as_ref())
        {
            misses
                .push((format!("the provider {name}"), signer.provider.as_deref().unwrap_or("none").into()));
        }
        misses
    }
}

/// Demands that one of `references` matches whole, if there are any. A failure describes the nearest.
pub(super) fn check_references(
    references: &[Reference],
    own: &AttestationReport,
    hardware: &AttestationReport,
    signer: &Endorsement,
    findings: &mut Findings,
) {
    let nearest =
        references.iter().map(|reference| reference.misses(own, hardware, signer)).min_by_key(Vec::len);
    for (expected, found) in nearest.unwrap_or_default() {
        findings.fail(Check::ReferenceValues, expected, found);
    }
}
