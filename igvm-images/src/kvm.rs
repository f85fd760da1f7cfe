//! What QEMU and KVM demand of an image's policy and VMSAs, beyond what IGVM can express.

use crate::fields::{self, VMSA_LOADED};
use crate::{Plan, PlannedPage};
use snp_abi::PageSize;
use snp_abi::digest::PageType;
use snp_abi::report::GuestPolicy;
use snp_abi::vmsa::{EFER_SVME, LAUNCH_VMSA_GPA, SevFeatures, Vmsa};
use std::collections::HashSet;
use x86_64::registers::control::{Cr0Flags, Cr4Flags};

const CR0_PROTECTED: u64 = Cr0Flags::PROTECTED_MODE_ENABLE.bits();
const CR0_FORCED: u64 = Cr0Flags::EXTENSION_TYPE.bits() | Cr0Flags::NUMERIC_ERROR.bits();
const CR4_MCE: u64 = Cr4Flags::MACHINE_CHECK_EXCEPTION.bits();

/// The address at which an image has its first VMSA. It is part of the digest, and decides on the host.
/// It displays as recipes and manifests name it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, derive_more::Display)]
#[display(rename_all = "lowercase")]
pub enum VmsaPlacement {
    /// At [`LAUNCH_VMSA_GPA`], where no memory is. Every QEMU that loads IGVM launches it, but most KVMs
    /// then measure a VMSA for each vCPU.
    #[default]
    Fixed,
    /// In the guest's memory. Only QEMU and KVM with the second version of the "direct VMSA" patches launch
    /// it, and they measure the file's VMSAs and no others.
    Memory,
}

impl VmsaPlacement {
    pub(crate) fn of(vmsa: &PlannedPage) -> Self {
        if vmsa.frame.start() == LAUNCH_VMSA_GPA { Self::Fixed } else { Self::Memory }
    }
}

impl Plan {
    /// `None` if the image has no VMSA.
    pub fn vmsa_placement(&self) -> Option<VmsaPlacement> {
        self.vmsas().next().map(VmsaPlacement::of)
    }

    /// Each reason why a launch under KVM would fail, or end in another digest than [`Self::measure`], on the
    /// host that [`Self::vmsa_placement`] calls for.
    pub fn kvm_problems(&self) -> Vec<String> {
        let mut problems = policy_problems(self.policy);
        problems.extend(self.order_problems());
        problems.extend(self.refused_vmsas());
        problems.extend(self.each_vmsa(altered));
        if self.vmsas().map(|page| registers(page).sev_features.0).collect::<HashSet<_>>().len() > 1 {
            problems.push("the VMSAs differ in SEV_FEATURES, but KVM has one value for the VM".into());
        }
        problems
    }

    /// The problems for which QEMU does not start the guest at all.
    pub(crate) fn refused_vmsas(&self) -> Vec<String> {
        self.each_vmsa(refused)
    }

    fn vmsas(&self) -> impl Iterator<Item = &PlannedPage> {
        self.measured().filter(|page| is_vmsa(page))
    }

    fn each_vmsa(&self, check: fn(&PlannedPage) -> Vec<String>) -> Vec<String> {
        let named = |page: &PlannedPage| {
            let vcpu = page.vcpu.unwrap_or_default();
            check(page).into_iter().map(move |problem| format!("the VMSA of vCPU {vcpu} {problem}"))
        };
        self.vmsas().flat_map(named).collect()
    }

    fn order_problems(&self) -> Vec<String> {
        let placement = self.vmsa_placement().unwrap_or_default();
        let mut problems = Vec::new();
        if self.vmsas().any(|page| VmsaPlacement::of(page) != placement) {
            problems.push(format!("either every VMSA must be at {LAUNCH_VMSA_GPA}, or none"));
        } else if placement == VmsaPlacement::Memory {
            let mut frames = HashSet::new();
            if let Some(page) = self.vmsas().find(|page| !frames.insert(page.frame)) {
                problems.push(format!("two VMSAs share the page at {}", page.frame));
            }
            if self.vmsas().all(|page| page.vcpu != Some(0)) {
                problems.push("there must be a VMSA for vCPU 0".into());
            }
        } else {
            if let Some(page) = self.measured().skip_while(|page| !is_vmsa(page)).find(|page| !is_vmsa(page))
            {
                problems
                    .push(format!("the page at {} follows a VMSA, but KVM measures VMSAs last", page.frame));
            }
            let in_order = self.vmsas().zip(0..=u16::MAX).all(|(page, index)| page.vcpu == Some(index));
            if self.vmsas().next().is_none() || !in_order {
                problems.push("there must be VMSAs for vCPU 0, 1 and so on, in that order".into());
            }
        }
        problems
    }
}

fn is_vmsa(page: &PlannedPage) -> bool {
    page.page_type == PageType::VMSA
}

pub(crate) fn registers(page: &PlannedPage) -> Vmsa {
    zerocopy::transmute!(*page.contents())
}

fn policy_problems(policy: GuestPolicy) -> Vec<String> {
    let mut problems = Vec::new();
    if !policy.contains(GuestPolicy::MUST_BE_ONE) {
        problems.push(format!("the policy {:#x} lacks bit 17, which must be set", policy.0));
    }
    if policy.0 & !GuestPolicy::all().0 != 0 {
        problems.push(format!("the policy {:#x} has reserved bits set", policy.0));
    }
    if policy.contains(GuestPolicy::MIGRATION_AGENT) {
        problems.push("the policy allows a migration agent, which KVM does not support".into());
    }
    problems
}

fn refused(page: &PlannedPage) -> Vec<String> {
    let vmsa = registers(page);
    let mut problems = Vec::new();
    if !vmsa.sev_features.contains(SevFeatures::SNP_ACTIVE) {
        problems.push("lacks SNPActive in SEV_FEATURES".into());
    }
    if VmsaPlacement::of(page) == VmsaPlacement::Fixed {
        problems.extend(unloaded_field(page).map(|name| format!("sets {name}, which QEMU's loader refuses")));
        return problems;
    }
    if page.frame.is_aligned(PageSize::Size2M) {
        problems.push(format!("is at {}, on a 2 MiB boundary, which QEMU's loader refuses", page.frame));
    }
    if vmsa.vmpl != 0 {
        problems.push(format!("is for VMPL{}, which QEMU's loader refuses", vmsa.vmpl));
    }
    problems
}

/// The first field that is set although QEMU has no way to pass it to KVM.
fn unloaded_field(page: &PlannedPage) -> Option<String> {
    let bytes = page.contents();
    let offset = (0..bytes.len()).find(|at| bytes[*at] != 0 && fields::find(VMSA_LOADED, *at).is_none())?;
    Some(fields::in_vmsa(offset).map_or(format!("byte {offset:#x}"), |field| field.name.into()))
}

/// KVM rebuilds a VMSA at the fixed address from its own registers. One in memory it takes as it is.
fn altered(page: &PlannedPage) -> Vec<String> {
    let vmsa = registers(page);
    let mut problems = Vec::new();
    if vmsa.efer & EFER_SVME == 0 {
        problems.push("lacks EFER.SVME, without which no vCPU runs".into());
    }
    if VmsaPlacement::of(page) == VmsaPlacement::Memory {
        return problems;
    }
    let rebuilt = rebuilt(vmsa);
    for (name, filed, made) in [("CR0", vmsa.cr0, rebuilt.cr0), ("CR4", vmsa.cr4, rebuilt.cr4)] {
        if filed != made {
            problems.push(format!("has {name} {filed:#x}, but KVM makes it {made:#x}"));
        }
    }
    problems
}

/// `vmsa` with the bits that KVM forces.
pub(crate) fn rebuilt(vmsa: Vmsa) -> Vmsa {
    let cr0 = if vmsa.cr0 & CR0_PROTECTED == 0 { vmsa.cr0 } else { vmsa.cr0 | CR0_FORCED };
    Vmsa { cr0, cr4: vmsa.cr4 | CR4_MCE, ..vmsa }
}
