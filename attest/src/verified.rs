//! Evidence that passed both steps, and what that does and does not prove.

use crate::pki::Origin;
use crate::{Authentic, Link, Product};
use snp_abi::report::{AttestationReport, GuestPolicy};

/// Evidence that is authentic and meets a policy. It displays as a tree from the root to the last link.
#[derive(Clone, Debug)]
pub struct Verified {
    pub(crate) authentic: Authentic,
    pinned: Pinned,
}

/// What the policy had an opinion on.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pinned {
    pub measurement: bool,
    pub data: bool,
    pub tcb: bool,
}

impl Verified {
    pub(crate) fn new(authentic: Authentic, pinned: Pinned) -> Self {
        Self { authentic, pinned }
    }

    /// The links, from the hardware down.
    pub fn links(&self) -> &[Link] {
        self.authentic.evidence.links()
    }

    /// The report of the attested guest: the last link's.
    pub fn leaf(&self) -> &AttestationReport {
        self.links()[self.links().len() - 1].report()
    }

    /// The processor, as the certificates say.
    pub fn product(&self) -> Product {
        self.authentic.endorsement.product
    }

    /// Whether the root is one of AMD's rather than a named one.
    pub fn is_amd_rooted(&self) -> bool {
        matches!(self.origin(), Origin::Amd(_))
    }

    pub(crate) fn origin(&self) -> Origin {
        self.authentic.endorsement.path.root.origin
    }

    fn innermost_vm(&self) -> &Link {
        let is_keyed = |link: &&Link| matches!(link, Link::KeyedGuest { .. });
        self.links().iter().rfind(is_keyed).unwrap_or(&self.links()[0])
    }

    fn has_keyed_link(&self) -> bool {
        matches!(self.innermost_vm(), Link::KeyedGuest { .. })
    }

    /// Whom the attested guest must trust, for people to read.
    pub fn trusted_parties(&self) -> Vec<String> {
        let mut parties = vec![match self.origin() {
            Origin::Amd(_) => "AMD: the processor, its firmware and its key service".to_string(),
            Origin::Test => "whoever runs the emulator, which keeps nothing confidential".into(),
            Origin::Named => "whoever holds the named root's key".into(),
        }];
        if let Some(provider) = &self.authentic.endorsement.provider {
            parties.push(format!("the cloud provider that was given the VLEK ({provider})"));
        }
        let leaf = self.leaf();
        // Only the innermost VM, the last whose report the hardware signs, holds the leaf's secrets.
        match self.innermost_vm() {
            Link::KeyedGuest { anchor: Some(_), .. } => parties.push("the innermost SVSM, at VMPL0".into()),
            Link::Anchor { .. } => parties.push("the SVSM at VMPL0".into()),
            Link::Report { claims: Some(_), .. } => parties.push("Azure's paravisor at VMPL0".into()),
            _ if (1..=3).contains(&leaf.vmpl) => {
                parties.push(format!("whatever runs in the same VM at a VMPL below {}", leaf.vmpl));
            }
            _ => {}
        }
        if leaf.policy.contains(GuestPolicy::DEBUG) {
            let host = match self.links().last() {
                Some(Link::VmplGuest { .. }) => "L1",
                Some(Link::KeyedGuest { .. }) => "the host and L1",
                _ => "the host",
            };
            parties.push(format!("{host}, which may debug it"));
        }
        if leaf.policy.contains(GuestPolicy::MIGRATION_AGENT) {
            parties.push("its migration agent".into());
        }
        parties
    }

    /// What was not checked, and what evidence of this kind cannot prove, for people to read.
    pub fn notes(&self) -> Vec<String> {
        let Pinned { measurement, data, tcb } = self.pinned;
        let is_nested = matches!(self.links().last(), Some(Link::VmplGuest { .. }));
        let vm = self.innermost_vm();
        let hides_ciphertext = vm.report().policy.contains(GuestPolicy::CIPHERTEXT_HIDING);
        let notes = [
            (!measurement, "No measurement was expected of the leaf, so it may be any software."),
            (!data, "No report data was expected of the leaf, so this may be a replay."),
            (!tcb, "The policy sets no TCB floor, so firmware with known flaws passes."),
            (!self.authentic.revocation_checked, "No revocation list was given."),
            (self.leaf().vmpl > 3, "The host asked for this report, so the guest did not choose its data."),
            (
                is_nested && !hides_ciphertext,
                "The guest shares L1's memory key and ciphertext is visible: L1 and the host together \
                 can test guesses at its memory.",
            ),
            (is_nested, "The guest must stay inside its measured memory map: L1 can plant pages outside it."),
            (is_nested, "Only private memory is protected from the guest: it can speak to the host itself."),
            (
                vm.nonce().is_some() && !is_nested,
                "L1's kernel is not measured unless the image carries kernel hashes that OVMF enforces.",
            ),
            (self.has_keyed_link(), "A keyed link proves mutual endorsement on one chip, not containment."),
            (
                self.has_keyed_link() && vm.nonce().is_none(),
                "A keyed guest's kernel is not measured unless its image holds it, or holds hashes that \
                 its firmware enforces.",
            ),
        ];
        notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.into()).collect()
    }
}
