//! Holding authentic evidence against a policy.

use super::Policy;
use super::boot::check_boot;
use super::file::Level;
use super::platform::{check_masking, check_platform};
use super::reference::check_references;
use super::required::author_key;
use super::values::{AnyOf, Hex, Padded, Vmpl, expect};
use crate::format::format_time;
use crate::refusal::{Check, Findings};
use crate::tpm::pcr::ACPI;
use crate::verified::Gaps;
use crate::{Authentic, Evidence, Link, LinkKind, Refusal, Verified, Verifier};
use snp_abi::report::{GuestPolicy, NO_MIGRATION_AGENT};
use std::time::SystemTime;

impl Verifier {
    /// Both steps: [`Self::authenticate`], then [`Authentic::appraise`].
    pub fn verify(&self, evidence: &Evidence, policy: &Policy) -> Result<Verified, Refusal> {
        self.authenticate(evidence)?.appraise(policy)
    }
}

impl Authentic {
    /// The second step: whether the evidence is of the guest that `policy` describes.
    pub fn appraise(&self, policy: &Policy) -> Result<Verified, Refusal> {
        let links = self.evidence.links();
        let product = self.endorsement.product;
        let mut hardware = links[0].report();
        let mut findings = Findings::of_authentic();
        let mut gaps = Gaps::default();
        let unlisted = Level::default();
        policy.check_period(self.now, &mut findings);
        for (index, link) in links.iter().enumerate() {
            findings.link = index;
            let is_leaf = index + 1 == links.len();
            let level = policy.levels.get(index).unwrap_or(&unlisted);
            let container = self.evidence.container().filter(|_| is_leaf);
            let data = self.chosen_data(index);
            gaps.identity |=
                policy.require_identity(level, link, is_leaf, container.is_some(), &mut findings);
            gaps.app |= policy.require_app(level, container, &mut findings);
            check_identity(level, link, data, &mut findings);
            check_exposure(level, link, is_leaf && policy.leaf.allow_debug, &mut findings);
            let boot = self.boot.as_ref().filter(|_| self.evidence.last_svsm() == Some(index));
            check_boot(level, boot, &mut findings);
            gaps.pins_kernel |= level.pins_boot();
            gaps.pins_acpi |= level.pins(ACPI);
            // A `vmpl` guest's platform fields are only its SVSM's copies, so the hardware's are judged.
            if let Link::KeyedGuest { report, .. } = link {
                hardware = report;
                if !level.allow_keyed {
                    findings.fail(Check::Keyed, "a vmpl guest (or allow_keyed)", "a keyed guest");
                }
            }
            check_platform(level, hardware, &self.endorsement, &mut findings);
            check_references(&level.references, link.report(), hardware, &self.endorsement, &mut findings);
            if let (Link::KeyedGuest { .. }, Some(first)) = (link, policy.levels.first()) {
                // It has its own guest policy, and may have been launched at another TCB than the anchor.
                check_platform(first, hardware, &self.endorsement, &mut findings);
            }
            gaps.has_own_floor |= level.bounds(&product.tcb(hardware.reported_tcb));
            match link {
                _ if !self.is_amd_rooted() => {}
                Link::VmplGuest { .. } => policy.require_hidden_ciphertext(hardware, &mut findings),
                _ => policy.require_tcb(hardware, product, &mut gaps, &mut findings),
            }
            if index == 0 {
                check_masking(level, hardware, &self.endorsement, &mut findings);
            }
            if is_leaf {
                policy.check_leaf(link, data, &mut findings);
                policy.check_statement(container, &mut gaps, &mut findings);
                policy.check_recipient(level, link, container, &gaps, &mut findings);
                let has_host_data = index > 0 && link.report().host_data != [0; 32];
                gaps.host_data = has_host_data && container.is_none() && level.host_data.is_none();
                // If links are missing, so is the one that holds the challenge, and `depth` says so.
                if links.len() >= policy.least_depth() {
                    gaps.challenge = policy.require_challenge(level, data, &mut findings);
                }
            }
        }
        if !gaps.identity {
            policy.require_signers(links, &mut findings);
        }
        policy.check_depth(links.len(), &mut findings);
        findings.conclude(Some(Verified { authentic: self.clone(), gaps }))
    }
}

impl Policy {
    fn least_depth(&self) -> usize {
        self.min_depth.unwrap_or(self.levels.len()).max(1)
    }

    fn check_period(&self, now: SystemTime, findings: &mut Findings) {
        if let Some(period) = self.period.as_ref().filter(|period| !period.contains(&now)) {
            let expected =
                format!("a time from {} to {}", format_time(*period.start()), format_time(*period.end()));
            findings.fail(Check::PolicyPeriod, expected, format_time(now));
        }
    }

    fn check_depth(&self, depth: usize, findings: &mut Findings) {
        let listed = self.levels.len();
        let least = self.least_depth();
        // An expected measurement of the last link describes a level too.
        let most = self.max_depth.unwrap_or(listed.max(1) + usize::from(self.leaf.measurement.is_some()));
        if !(least..=most).contains(&depth) {
            let expected = if least == most { least.to_string() } else { format!("{least} to {most}") };
            findings.fail(Check::Depth, format!("{expected}, as the policy describes"), depth);
        }
    }

    fn check_leaf(&self, link: &Link, data: &[u8; 64], findings: &mut Findings) {
        let report = link.report();
        let measurement = self.leaf.measurement.map(|expected| AnyOf(vec![Hex(expected)]));
        expect(Check::Measurement, &measurement, Hex(report.measurement), findings);
        let allowed = self.leaf.report_data.map(|expected| AnyOf(vec![Padded(expected)]));
        check_data(&allowed, link, data, findings);
    }
}

/// The bytes that the requester chose. An anchor's REPORT_DATA is a hash, and its nonce is what was chosen.
fn check_data(allowed: &Option<AnyOf<Padded>>, link: &Link, data: &[u8; 64], findings: &mut Findings) {
    // Azure's REPORT_DATA is a hash of the claims, so expecting it is stricter than expecting their data.
    if let (Link::Report { report, .. }, Some(allowed)) = (link, allowed)
        && allowed.0.contains(&Padded(report.report_data))
    {
        return;
    }
    let check = if link.is_svsm() { Check::Nonce } else { Check::ReportData };
    expect(check, allowed, Padded(*data), findings);
}

/// What was launched, and what it asked the report for.
fn check_identity(level: &Level, link: &Link, data: &[u8; 64], findings: &mut Findings) {
    let report = link.report();
    expect(Check::LinkKind, &level.kinds, LinkKind::of(link), findings);
    expect(Check::Measurement, &level.measurements, Hex(report.measurement), findings);
    match (link.nonce(), &level.nonce) {
        (Some(nonce), allowed) => expect(Check::Nonce, allowed, Padded(*nonce), findings),
        (None, Some(allowed)) => findings.fail(Check::Nonce, allowed, "a link that is not an anchor"),
        (None, None) => {}
    }
    check_data(&level.report_data, link, data, findings);
    expect(Check::HostData, &level.host_data, Hex(report.host_data), findings);
    expect(Check::Vmpl, &level.vmpl, Vmpl(report.vmpl), findings);
    expect(Check::IdKey, &level.id_keys, Hex(report.id_key_digest), findings);
    expect(Check::AuthorKey, &level.author_keys, Hex(author_key(report).unwrap_or([0; 48])), findings);
    expect(Check::FamilyId, &level.family_ids, Hex(report.family_id), findings);
    expect(Check::ImageId, &level.image_ids, Hex(report.image_id), findings);
    if let Some(least) = level.min_guest_svn.filter(|&least| report.guest_svn < least) {
        findings.fail(Check::GuestSvn, format!("at least {least}"), report.guest_svn);
    }
}

/// Who else can reach into the guest. No policy can waive this for an anchor: its key would be exposed.
fn check_exposure(level: &Level, link: &Link, allow_debug: bool, findings: &mut Findings) {
    let report = link.report();
    let is_anchor = link.is_svsm();
    let mut forbid = |check, present: bool, allowed: bool, what: &str, waiver: &str| {
        if present && (is_anchor || !allowed) {
            let unless = if is_anchor { "an anchor never may" } else { waiver };
            let found = format!("guest policy {:#x}", report.policy.0);
            findings.fail(check, format!("a guest that does not allow {what} ({unless})"), found);
        }
    };
    let debug = report.policy.contains(GuestPolicy::DEBUG);
    forbid(Check::Debug, debug, allow_debug || level.allow_debug, "debugging", "or --allow-debug");
    let agent = report.policy.contains(GuestPolicy::MIGRATION_AGENT)
        || ![NO_MIGRATION_AGENT, [0; 32]].contains(&report.report_id_ma);
    forbid(Check::MigrationAgent, agent, level.allow_migration_agent, "one", "or allow_migration_agent");
    if let Some(least) = level.guest_policy.filter(|&least| !is_as_strict(report.policy, GuestPolicy(least)))
    {
        let found = format!("guest policy {:#x}", report.policy.0);
        findings.fail(Check::GuestPolicy, format!("guest policy {least:#x}, or a stricter one"), found);
    }
    if report.vmpl > 3 && !level.allow_host_requested {
        let expected = "VMPL 0 to 3 (or allow_host_requested)";
        findings.fail(Check::HostRequested, expected, format!("VMPL {:#x}", report.vmpl));
    }
}

/// The bits of a guest policy that allow something.
pub(super) const ALLOWANCES: u64 = GuestPolicy::SMT.0 | GuestPolicy::CXL_ALLOWED.0;
/// From SINGLE_SOCKET up, every other bit so far is a demand.
pub(super) const DEMANDS: u64 = !(GuestPolicy::SINGLE_SOCKET.0 - 1) & !ALLOWANCES;

/// Debugging and migration are left out: they have keys of their own.
fn is_as_strict(found: GuestPolicy, least: GuestPolicy) -> bool {
    let gained = found.0 & !least.0;
    let lost = least.0 & !found.0;
    gained & ALLOWANCES == 0 && lost & DEMANDS == 0 && found.minimum_abi() >= least.minimum_abi()
}
