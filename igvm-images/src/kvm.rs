//! What QEMU and KVM demand of an image, beyond what IGVM can express.

use crate::fields::{self, VMSA_LOADED};
use crate::{Plan, PlannedPage};
use snp_abi::digest::PageType;
use snp_abi::report::GuestPolicy;
use snp_abi::vmsa::{EFER_SVME, LAUNCH_VMSA_GPA, SevFeatures, Vmsa};

const CR0_PROTECTED: u64 = 1;

/// ET and NE.
const CR0_FORCED: u64 = 0x30;

impl Plan {
    /// Each reason why a launch under KVM would fail, or end in another digest than [`Self::measure`].
    pub fn kvm_problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        if !self.policy.contains(GuestPolicy::MUST_BE_ONE) {
            problems.push(format!("the policy {:#x} lacks bit 17, which must be set", self.policy.0));
        }
        if self.policy.0 & !GuestPolicy::all().0 != 0 {
            problems.push(format!("the policy {:#x} has reserved bits set", self.policy.0));
        }
        if self.policy.contains(GuestPolicy::MIGRATION_AGENT) {
            problems.push("the policy allows a migration agent, which KVM does not support".into());
        }
        let is_vmsa = |page: &&PlannedPage| page.page_type == PageType::VMSA;
        if let Some(page) = self.measured().skip_while(|page| !is_vmsa(page)).find(|page| !is_vmsa(page)) {
            problems.push(format!("the page at {} follows a VMSA, but KVM measures VMSAs last", page.frame));
        }
        let vmsas: Vec<_> = self.measured().filter(is_vmsa).collect();
        if vmsas.is_empty() || !vmsas.iter().zip(0..=u16::MAX).all(|(page, index)| page.vcpu == Some(index)) {
            problems.push("there must be VMSAs for vCPU 0, 1 and so on, in that order".into());
        }
        for page in vmsas {
            let vcpu = page.vcpu.unwrap_or_default();
            problems.extend(
                vmsa_problems(page).iter().map(|problem| format!("the VMSA of vCPU {vcpu} {problem}")),
            );
        }
        problems
    }
}

fn vmsa_problems(page: &PlannedPage) -> Vec<String> {
    let (bytes, mut problems) = (page.contents(), Vec::new());
    let vmsa: Vmsa = zerocopy::transmute!(*bytes);
    if page.frame.start() != LAUNCH_VMSA_GPA {
        problems.push(format!("is at {}, but KVM measures it at {LAUNCH_VMSA_GPA}", page.frame));
    }
    if !vmsa.sev_features.contains(SevFeatures::SNP_ACTIVE) {
        problems.push("lacks SNPActive in SEV_FEATURES".into());
    }
    if vmsa.efer & EFER_SVME == 0 {
        problems.push("lacks EFER.SVME, which KVM sets".into());
    }
    if vmsa.cr0 & CR0_PROTECTED != 0 && vmsa.cr0 & CR0_FORCED != CR0_FORCED {
        problems.push(format!("has CR0 {:#x}, but KVM makes it {:#x}", vmsa.cr0, vmsa.cr0 | CR0_FORCED));
    }
    if let Some(offset) =
        (0..bytes.len()).find(|at| bytes[*at] != 0 && fields::find(VMSA_LOADED, *at).is_none())
    {
        let name = fields::in_vmsa(offset).map_or(format!("byte {offset:#x}"), |field| field.name.into());
        problems.push(format!("sets {name}, which QEMU's loader refuses"));
    }
    problems
}
