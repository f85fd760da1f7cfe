//! What every verdict needs, however little the policy says. Each has a waiver of its own.

use super::Policy;
use super::bulletins::{self, Floor};
use super::file::Level;
use crate::product::{Component, Cpuid};
use crate::refusal::{Check, Findings};
use crate::verified::Gaps;
use crate::{Link, Product};
use snp_abi::report::{AttestationReport, GuestPolicy, KeyInfo, PlatformInfo};

pub(crate) fn is_signed(report: &AttestationReport) -> bool {
    report.id_key_digest != [0; 48]
}

/// AUTHOR_KEY_DIGEST, if the report says that there is an author key.
pub(super) fn author_key(report: &AttestationReport) -> Option<[u8; 48]> {
    report.key_info.contains(KeyInfo::AUTHOR_KEY).then_some(report.author_key_digest)
}

/// Whether the level names the key that the guest's derived keys follow: the author key, if there is one.
/// Anyone can certify a genuine ID key with an author key of their own.
fn pins_owner(level: &Level, report: &AttestationReport) -> bool {
    if author_key(report).is_some() { level.author_keys.is_some() } else { level.id_keys.is_some() }
}

/// Whether the level names who signed the guest, and how old a version it accepts.
fn names_signer(level: &Level, report: &AttestationReport) -> bool {
    is_signed(report)
        && (level.id_keys.is_some() || pins_owner(level, report))
        && level.min_guest_svn.is_some()
}

impl Policy {
    /// Demands that something says what the link runs. Returns whether that was waived.
    pub(super) fn require_identity(
        &self,
        level: &Level,
        link: &Link,
        is_leaf: bool,
        is_container: bool,
        findings: &mut Findings,
    ) -> bool {
        let report = link.report();
        if level.measurements.is_some() || is_leaf && self.leaf.measurement.is_some() {
            return false;
        }
        let found = format!("measurement {}", hex::encode(report.measurement));
        if link.is_svsm() || is_container {
            // The signer's other images could run in its place, and there vouch for any key or any statement.
            if !names_signer(level, report) || level.image_ids.is_none() || report.image_id == [0; 16] {
                let expected = "a measurement, or a signer with an image id and a least security version";
                let check = if is_container { Check::UnpinnedContainer } else { Check::UnpinnedSvsm };
                findings.fail(check, expected, found);
            }
        } else if !names_signer(level, report) {
            if self.leaf.any_measurement || level.any_measurement {
                return true;
            }
            let expected = "a measurement, or a signer with a least security version";
            findings.fail(Check::NoIdentity, expected, found);
        }
        false
    }

    /// Demands both signers of a signed SVSM and its signed `vmpl` guest, which is the last link.
    ///
    /// The guest's derived keys then follow the signers and not the digests. No digest covers an ID block,
    /// so the host and L1 could sign the genuine images themselves.
    pub(super) fn require_signers(&self, links: &[Link], findings: &mut Findings) {
        let [.., svsm, Link::VmplGuest { report: guest, .. }] = links else { return };
        if !is_signed(svsm.report()) || !is_signed(guest) {
            return;
        }
        for (index, link) in links.iter().enumerate().skip(links.len() - 2) {
            if !self.levels.get(index).is_some_and(|level| pins_owner(level, link.report())) {
                let found = match author_key(link.report()) {
                    Some(key) => format!("author key {}", hex::encode(key)),
                    None => format!("ID key {}", hex::encode(link.report().id_key_digest)),
                };
                findings.link = index;
                findings.fail(Check::UnpinnedSigner, "a signer that the policy names", found);
            }
        }
    }

    /// Demands that the last link answers a challenge. Returns whether that was waived.
    pub(super) fn require_challenge(&self, level: &Level, data: &[u8; 64], findings: &mut Findings) -> bool {
        if level.report_data.is_some() || level.nonce.is_some() || self.leaf.report_data.is_some() {
            return false;
        }
        let is_waived = self.leaf.any_challenge || level.any_challenge;
        if !is_waived {
            let found = format!("data {}", hex::encode(data));
            findings.fail(Check::NoChallenge, "a challenge that the last link must answer", found);
        }
        is_waived
    }

    /// Holds a report that one of AMD's chips signed against the bulletins.
    pub(super) fn require_tcb(
        &self,
        report: &AttestationReport,
        product: Product,
        gaps: &mut Gaps,
        findings: &mut Findings,
    ) {
        let lowest = product.lowest_tcb(report);
        let floors = [bulletins::snp(product), bulletins::microcode(report)];
        let is_missed = |floor: &&Floor| lowest.svn(floor.component).is_some_and(|found| found < floor.svn);
        let describe = |floor: &Floor| format!("{} {} ({})", floor.component, floor.svn, floor.bulletin);
        let missed: Vec<_> = floors.iter().flatten().filter(is_missed).map(describe).collect();

        let unlisted = [Component::Snp, Component::Microcode].into_iter().zip(floors);
        let unlisted = unlisted.filter(|(part, floor)| floor.is_none() && lowest.svn(*part).is_some());
        let (bounded, open): (Vec<_>, Vec<_>) =
            unlisted.map(|(part, _)| part).partition(|&part| self.bounds(part));
        gaps.unlisted_processor |= !bounded.is_empty();

        let (check, expected, found) = if !missed.is_empty() {
            (Check::VulnerableTcb, format!("at least {}", missed.join(" and ")), lowest.to_string())
        } else if !open.is_empty() {
            let processor = Cpuid::of(report).map_or("no CPUID".into(), |cpuid| cpuid.to_string());
            let found = format!("{product} with {processor}, at {lowest}");
            let names: Vec<_> = open.iter().map(Component::to_string).collect();
            (Check::UnknownTcb, format!("a floor for {}", names.join(" and ")), found)
        } else {
            return;
        };
        let is_waived = self.any_tcb || self.levels.iter().any(|level| level.any_tcb);
        if !is_waived {
            findings.fail(check, expected, found);
        }
        gaps.bulletins |= is_waived;
    }

    /// Whether the first level, whose platform rules hold for every link, has a floor for `part`.
    fn bounds(&self, part: Component) -> bool {
        self.levels.first().and_then(|first| first.min_tcb.get(&part)).is_some_and(|&floor| floor > 0)
    }

    /// Demands that the host cannot see the ciphertext of the VM in which a `vmpl` guest runs.
    pub(super) fn require_hidden_ciphertext(&self, vm: &AttestationReport, findings: &mut Findings) {
        if !hides_ciphertext(vm) && !self.levels.iter().any(|level| level.allow_visible_ciphertext) {
            let found = format!("guest policy {:#x}, platform info {:#x}", vm.policy.0, vm.platform_info.0);
            findings.fail(Check::VisibleCiphertext, "guest policy bit 24 or platform info bit 4 set", found);
        }
    }
}

/// Whether the platform hides this VM's ciphertext: it says so, or the launch would have failed without.
pub(crate) fn hides_ciphertext(vm: &AttestationReport) -> bool {
    vm.policy.contains(GuestPolicy::CIPHERTEXT_HIDING)
        || vm.platform_info.contains(PlatformInfo::CIPHERTEXT_HIDING)
}

#[cfg(test)]
mod tests;
