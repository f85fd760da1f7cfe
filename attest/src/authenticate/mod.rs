//! The first step of verification: every link is what its signer made.

mod chain;
mod container;
mod hardware;
mod keyed;
pub(crate) mod signature;
pub(crate) mod tpm;

use crate::pki::{Endorsement, Origin};
use crate::refusal::{Check, Findings};
use crate::{Evidence, Link, MeasuredBoot, Refusal, Verifier};
use sha2::{Digest, Sha256};
use std::time::SystemTime;

/// Evidence whose signatures hold. That says nothing yet about what runs, so it shows none of its contents.
#[derive(Clone, Debug)]
#[must_use = "authentic evidence may be of any guest: appraise it"]
pub struct Authentic {
    pub(crate) evidence: Evidence,
    pub(crate) endorsement: Endorsement,
    /// What the TPM of the last SVSM measured.
    pub(crate) boot: Option<MeasuredBoot>,
    pub(crate) revocation_checked: bool,
    /// The time as of which dates are judged.
    pub(crate) now: SystemTime,
}

impl Authentic {
    /// Whether the root is one of AMD's rather than a named one.
    pub fn is_amd_rooted(&self) -> bool {
        matches!(self.endorsement.path.root.origin, Origin::Amd(_))
    }

    /// Whether the last link answers `challenge`, as a policy that expects it would find.
    pub fn answers(&self, challenge: &[u8; 64]) -> bool {
        self.evidence.links().len().checked_sub(1).is_some_and(|last| self.chosen_data(last) == challenge)
    }

    /// What the requester of the link at `index` chose. A container's link is over a hash of its statement, which
    /// holds that.
    pub(crate) fn chosen_data(&self, index: usize) -> &[u8; 64] {
        let links = self.evidence.links();
        let container = self.evidence.container().filter(|_| index + 1 == links.len());
        container.map_or(links[index].data(), |container| container.statement.challenge())
    }
}

impl Verifier {
    /// The first step: whether a trusted root stands behind every link.
    pub fn authenticate(&self, evidence: &Evidence) -> Result<Authentic, Refusal> {
        let links = evidence.links();
        chain::check_shape(links)?;

        let mut findings = Findings::default();
        let endorsement = hardware::check(self, links[0].report(), links[0].certificates(), &mut findings);
        if let Link::Report { report, claims: Some(claims), .. } = &links[0] {
            let expected = [&Sha256::digest(claims)[..], &[0; 32]].concat();
            if report.report_data[..] != expected {
                findings.fail(Check::ClaimsHash, hex::encode(expected), hex::encode(report.report_data));
            }
        }
        // The key that the link before vouches for. It is missing only after a failure.
        let mut parent = None;
        let mut boot = None;
        for (index, link) in links.iter().enumerate() {
            findings.link = index;
            let report = link.report();
            let mut signer = None;
            match (link, &parent) {
                (Link::VmplGuest { .. }, Some(key)) => chain::check_vmpl_guest(report, key, &mut findings),
                (Link::KeyedGuest { endorsement: by_parent, data, anchor, certificates, .. }, Some(key)) => {
                    let certificates =
                        if certificates.is_empty() { links[0].certificates() } else { certificates };
                    signer = hardware::check(self, report, certificates, &mut findings);
                    if let Some((first, signer)) = endorsement.as_ref().zip(signer.as_ref()) {
                        keyed::check_chip((links[0].report(), first), (report, signer), &mut findings);
                    }
                    keyed::check_endorsement(report, by_parent, key, &mut findings);
                    let attested = anchor.as_ref().map_or(&report.report_data, |(nonce, _)| nonce);
                    keyed::check_binding(attested, data, key, &mut findings);
                }
                _ => {}
            }
            parent = (link.anchor())
                .and_then(|(nonce, manifest)| chain::check_anchor(report, nonce, manifest, &mut findings));
            let signer = if index == 0 { &endorsement } else { &signer };
            if let (Some(tpm), Some(signer)) = (evidence.tpm(), signer)
                && evidence.last_svsm() == Some(index)
            {
                boot = tpm::check(tpm, link, signer, &mut findings);
            }
        }
        if evidence.tpm().is_some() && evidence.last_svsm().is_none() {
            findings.fail(Check::TpmLink, "an anchor", "a lone report");
        }
        if let Some(container) = evidence.container() {
            container::check(&links[links.len() - 1], container, &mut findings);
        }
        let endorsement = findings.conclude(endorsement)?;
        let revocation_checked = !self.crls.is_empty();
        Ok(Authentic { evidence: evidence.clone(), endorsement, boot, revocation_checked, now: self.now })
    }
}
