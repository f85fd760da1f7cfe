//! The rules about the machine. They are held against a report that the hardware signed.

use super::file::Level;
use super::values::{ChipId, Provider, expect};
use crate::pki::{Endorsement, KeyKind};
use crate::product::{Tcb, tcb_fields};
use crate::refusal::{Check, Findings};
use snp_abi::report::{AttestationReport, GuestPolicy, PlatformInfo};

/// The first versions of the report that have these.
const ALIAS_CHECK_SINCE: u32 = 3;
pub(super) const MITIGATIONS_SINCE: u32 = 5;

pub(super) fn check_platform(
    level: &Level,
    report: &AttestationReport,
    signer: &Endorsement,
    findings: &mut Findings,
) {
    let flags =
        || format!("guest policy {:#x}, platform info {:#x}", report.policy.0, report.platform_info.0);
    let smt = report.policy.contains(GuestPolicy::SMT) || report.platform_info.contains(PlatformInfo::SMT);
    if smt && level.allow_smt == Some(false) {
        findings.fail(Check::Smt, "guest policy bit 16 and platform info bit 0 clear", flags());
    }
    if level.require_ciphertext_hiding && !report.policy.contains(GuestPolicy::CIPHERTEXT_HIDING) {
        findings.fail(Check::CiphertextHiding, "guest policy bit 24 set", flags());
    }
    expect(Check::Product, &level.products, signer.product, findings);
    expect(Check::ChipId, &level.chip_ids, ChipId(report.chip_id), findings);
    check_floor(level, report, signer, findings);
    check_mitigations(level, report, findings);
    match (&signer.provider, &level.providers) {
        (Some(name), allowed) => expect(Check::Provider, allowed, Provider(name.clone()), findings),
        (None, Some(allowed)) => {
            findings.fail(Check::Provider, allowed, format!("a {} that names none", signer.kind))
        }
        (None, None) => {}
    }
}

/// Each bit is one mitigation, so a vector must have all that are demanded, and a greater number will not do.
fn check_mitigations(level: &Level, report: &AttestationReport, findings: &mut Findings) {
    let too_old = || format!("a report of version {}, which cannot say", report.version);
    for (name, demanded, vector) in [
        ("launch", level.min_launch_mit_vector, report.launch_mit_vector),
        ("current", level.min_current_mit_vector, report.current_mit_vector),
    ] {
        let Some(demanded) = demanded else { continue };
        let expected = format!("a {name} mitigation vector with the bits {demanded:#x}");
        if report.version < MITIGATIONS_SINCE {
            findings.fail(Check::Mitigations, expected, too_old());
        } else if demanded & !vector != 0 {
            findings.fail(
                Check::Mitigations,
                expected,
                format!("{vector:#x}, which lacks {:#x}", demanded & !vector),
            );
        }
    }
    if level.require_alias_check && !has_alias_check(report) {
        let info = format!("platform info {:#x}", report.platform_info.0);
        let found = if report.version < ALIAS_CHECK_SINCE { too_old() } else { info };
        findings.fail(Check::AliasCheck, "platform info bit 5 set", found);
    }
}

pub(super) fn has_alias_check(report: &AttestationReport) -> bool {
    report.version >= ALIAS_CHECK_SINCE && report.platform_info.contains(PlatformInfo::ALIAS_CHECK_COMPLETE)
}

fn check_floor(level: &Level, report: &AttestationReport, signer: &Endorsement, findings: &mut Findings) {
    for (name, version) in tcb_fields(report) {
        let tcb = signer.product.tcb(version);
        let missed =
            |&(part, found): &(_, u8)| Some((part, *level.min_tcb.get(&part).filter(|&&f| found < f)?));
        let floors = Tcb(tcb.0.iter().filter_map(missed).collect());
        if !floors.0.is_empty() {
            findings.fail(Check::TcbFloor, format!("at least {floors}"), format!("{name} TCB {tcb}"));
        }
    }
}

/// With a masked id, the VCEK's own id could not be compared with anything.
pub(super) fn check_masking(
    level: &Level,
    report: &AttestationReport,
    signer: &Endorsement,
    findings: &mut Findings,
) {
    if signer.kind == KeyKind::Vcek && report.chip_id == [0; 64] && !level.allow_masked_chip_id {
        findings.fail(Check::ChipIdMasked, "the chip id of the VCEK (or allow_masked_chip_id)", "zeros");
    }
}
