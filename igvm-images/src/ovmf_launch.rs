//! Plain OVMF at VMPL0: what a host adds to the file, all of which enters the digest.

use crate::ovmf::{Ovmf, Section, SectionKind};
use crate::{CpuSignature, DEFAULT_POLICY, Error, KernelHashes, Plan, PlannedPage};
use snp_abi::PAGE_SIZE;
use snp_abi::digest::PageType;
use snp_abi::vmsa::{LAUNCH_VMSA_GPA, SevFeatures, Vmsa};

/// What KVM leaves in RDX when nobody tells it the vCPU's signature.
const KVM_SIGNATURE: u64 = 0x600;

/// The program that launches a plain OVMF. Each has its own page types and first register values.
/// It displays as `--vmm-type` names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, derive_more::Display)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum VmmType {
    /// QEMU with KVM.
    #[default]
    #[display("QEMU")]
    #[cfg_attr(feature = "clap", value(name = "QEMU"))]
    Qemu,
    /// Amazon EC2.
    #[display("ec2")]
    Ec2,
    /// Google Compute Engine.
    #[display("gce")]
    Gce,
    /// QEMU with a KVM from before KVM_SEV_INIT2, which left MXCSR and the x87 control word zero.
    #[display("QEMU-legacy")]
    #[cfg_attr(feature = "clap", value(name = "QEMU-legacy"))]
    QemuLegacy,
    /// Amazon EC2 while it left RDX zero.
    #[display("ec2-legacy")]
    Ec2Legacy,
}

impl VmmType {
    /// Whether the vCPUs' model enters the digest.
    pub fn measures_signature(self) -> bool {
        matches!(self, Self::Qemu | Self::QemuLegacy)
    }

    fn is_ec2(self) -> bool {
        matches!(self, Self::Ec2 | Self::Ec2Legacy)
    }
}

/// Everything beside the firmware's bytes that decides the digest of a plain OVMF.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OvmfLaunch {
    /// How many vCPUs the VM starts with. Each has a VMSA.
    pub vcpus: u16,
    /// Their model.
    pub signature: CpuSignature,
    /// SEV_FEATURES of each VMSA.
    pub guest_features: SevFeatures,
    /// What launches it.
    pub vmm: VmmType,
    /// For measured direct boot: QEMU's `kernel-hashes=on`.
    pub kernel: Option<KernelHashes>,
}

impl OvmfLaunch {
    /// As QEMU and KVM launch `vcpus` EPYC-Milan CPUs, with no feature but SNPActive and no kernel hashes.
    pub fn new(vcpus: u16) -> Self {
        Self {
            vcpus,
            signature: CpuSignature::MILAN,
            guest_features: SevFeatures::SNP_ACTIVE,
            vmm: VmmType::default(),
            kernel: None,
        }
    }

    /// Appends the pages that the firmware's metadata asks for.
    pub(crate) fn push_sections(&self, ovmf: &Ovmf, plan: &mut Plan) -> Result<(), Error> {
        let has_place = ovmf.sections.iter().any(|section| section.kind == SectionKind::KernelHashes);
        if self.kernel.is_some() && !has_place {
            return Err(Error::NO_KERNEL_HASHES);
        }
        let mut sections = ovmf.sections.clone();
        sections.sort_by_key(|section| self.vmm.is_ec2() && section.kind == SectionKind::Cpuid);
        for section in &sections {
            let page_type = match (section.kind, &self.kernel) {
                (SectionKind::KernelHashes, Some(hashes)) => {
                    let bytes = with_table(ovmf, section, hashes).ok_or(Error::NO_KERNEL_HASHES)?;
                    plan.push_data(section.start.start(), &bytes);
                    continue;
                }
                (SectionKind::Validated, _) if self.vmm == VmmType::Gce => PageType::UNMEASURED,
                (SectionKind::Validated | SectionKind::KernelHashes | SectionKind::CallingArea, _) => {
                    PageType::ZERO
                }
                (SectionKind::Secrets, _) => PageType::SECRETS,
                (SectionKind::Cpuid, _) => PageType::CPUID,
            };
            let frames = section.start.span(section.pages);
            plan.pages.extend(frames.map(|frame| PlannedPage::blank(frame, page_type)));
        }
        Ok(())
    }

    /// The first state of a vCPU: of the first one, or of one that starts at `ap_entry`.
    pub(crate) fn vmsa(&self, ap_entry: Option<u32>) -> Vmsa {
        let mut vmsa = Vmsa { sev_features: self.guest_features, ..Vmsa::at_reset() };
        vmsa.rdx = match self.vmm {
            VmmType::Qemu | VmmType::QemuLegacy => self.signature.0.into(),
            VmmType::Ec2 | VmmType::Gce => KVM_SIGNATURE,
            VmmType::Ec2Legacy => 0,
        };
        if let Some(entry) = ap_entry {
            vmsa.cs.base = (entry & 0xffff_0000).into();
            vmsa.rip = (entry & 0xffff).into();
        }
        if self.vmm != VmmType::Qemu {
            vmsa.mxcsr = 0;
            vmsa.x87_fcw = 0;
        }
        if self.vmm == VmmType::Gce {
            vmsa.g_pat = 0x0007_0106;
        }
        if self.vmm.is_ec2() {
            // Segments that are not marked as accessed, and a 16-bit TSS.
            vmsa.cs.attributes = if ap_entry.is_some() { 0x9b } else { 0x9a };
            vmsa.ss.attributes = 0x92;
            vmsa.tr.attributes = 0x83;
        }
        vmsa
    }
}

/// The bytes of `section` with the table of `hashes` where the firmware looks for it, if it does.
fn with_table(ovmf: &Ovmf, section: &Section, hashes: &KernelHashes) -> Option<Vec<u8>> {
    let table = hashes.table();
    let mut bytes = vec![0; section.pages as usize * PAGE_SIZE];
    bytes.get_mut(ovmf.hash_table?.page_offset()..)?.get_mut(..table.len())?.copy_from_slice(&table);
    Some(bytes)
}

impl Plan {
    /// Plain OVMF at VMPL0. Kernel hashes are an error if the firmware has no place for them.
    pub fn from_ovmf(firmware: &[u8], launch: &OvmfLaunch) -> Result<Self, Error> {
        let ovmf = Ovmf::parse(firmware)?;
        let mut plan = Self::new(DEFAULT_POLICY);
        plan.push_data(ovmf.start(), ovmf.bytes);
        launch.push_sections(&ovmf, &mut plan)?;
        for vcpu in 0..launch.vcpus {
            let vmsa = launch.vmsa((vcpu > 0).then_some(ovmf.ap_entry));
            plan.pages.push(PlannedPage::vmsa(LAUNCH_VMSA_GPA.frame(), vcpu, &vmsa));
        }
        plan.checked()
    }
}

/// Why `file` is not a plain OVMF for SEV-SNP, if it is none.
pub fn check_ovmf(file: &[u8]) -> Result<(), Error> {
    Ovmf::parse(file).map(drop)
}
