//! Evidence that passed both steps, and whom its guest must trust.

use crate::pki::Origin;
use crate::{Authentic, Link, MeasuredBoot, Product};
use container_abi::{Initdata, Statement};
use snp_abi::report::{AttestationReport, GuestPolicy};

/// Evidence that is authentic and meets a policy. It displays as a tree from the root to the last link.
#[derive(Clone, Debug)]
pub struct Verified {
    pub(crate) authentic: Authentic,
    pub(crate) gaps: Gaps,
}

/// The required appraisals that passed only by a waiver, and what else went unchecked.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Gaps {
    pub identity: bool,
    pub challenge: bool,
    pub bulletins: bool,
    /// Whether the policy's own floor stood in for one that the bulletins lack.
    pub unlisted_processor: bool,
    /// Whether the policy has a TCB floor of its own.
    pub has_own_floor: bool,
    /// Whether the policy has no `host_data` for a container.
    pub app: bool,
    /// Whether it has none for another nested guest, which was launched with some.
    pub host_data: bool,
    /// The streams of a receipt that were compared with nothing.
    pub input: bool,
    pub output: bool,
    pub errors: bool,
    /// Whether the policy pins the kernel that the TPM measured, and all that goes with it.
    pub pins_kernel: bool,
    /// Whether it pins the PCR that has the host's ACPI tables.
    pub pins_acpi: bool,
}

impl Verified {
    /// The links, from the hardware down.
    pub fn links(&self) -> &[Link] {
        self.authentic.evidence.links()
    }

    /// The report of the attested guest: the last link's.
    pub fn leaf(&self) -> &AttestationReport {
        self.links()[self.links().len() - 1].report()
    }

    /// The app and what its init attested, if the guest is a container's.
    pub fn container(&self) -> Option<(&Initdata, &Statement)> {
        self.authentic.evidence.container().map(|container| (&container.initdata, &container.statement))
    }

    /// What L1's TPM measured, if the evidence has a quote. Rely on it only if [`Self::is_boot_pinned`], or after
    /// judging all of it.
    pub fn boot(&self) -> Option<&MeasuredBoot> {
        self.authentic.boot.as_ref()
    }

    /// Whether the policy pinned L1's kernel, and with it all that decides what that kernel runs first.
    pub fn is_boot_pinned(&self) -> bool {
        self.gaps.pins_kernel
    }

    /// The processor, as the certificates say.
    pub fn product(&self) -> Product {
        self.authentic.endorsement.product
    }

    /// Whether the root is one of AMD's rather than a named one.
    pub fn is_amd_rooted(&self) -> bool {
        self.authentic.is_amd_rooted()
    }

    pub(crate) fn origin(&self) -> Origin {
        self.authentic.endorsement.path.root.origin
    }

    /// The last link whose report the hardware signs.
    pub(crate) fn innermost_vm(&self) -> &Link {
        let is_keyed = |link: &&Link| matches!(link, Link::KeyedGuest { .. });
        self.links().iter().rfind(is_keyed).unwrap_or(&self.links()[0])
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
            let launcher = match self.links().last() {
                Some(Link::VmplGuest { .. }) => "L1",
                Some(Link::KeyedGuest { .. }) => "the host and L1",
                _ => "the host",
            };
            parties.push(format!("{launcher}, which may debug it"));
        }
        if leaf.policy.contains(GuestPolicy::MIGRATION_AGENT) {
            parties.push("its migration agent".into());
        }
        parties
    }
}
