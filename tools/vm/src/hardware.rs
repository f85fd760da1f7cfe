//! SEV-SNP hardware under KVM: QEMU's arguments for it.

use crate::Parts;
use crate::image::Recipe;
use crate::snp_qemu::{IgvmSpelling, SnpQemu};
use anyhow::Result;
use emulator::with_path;
use igvm_images::{Plan, VmsaPlacement};
use snp_abi::image::SVSM_BASE;
use std::arch::x86_64::__cpuid;
use std::ffi::OsString;
use std::path::PathBuf;

/// The gap below 4 GiB in a large RAM.
const PCI_HOLE: u64 = 2 << 30;
/// Where QEMU puts the RAM after that gap, if it and the 64-bit PCI window do not fit below.
const HIGH_RAM: u64 = 1 << 40;

const MEMORY_ENCRYPTION_LEAF: u32 = 0x8000_001f;
const SNP_SUPPORTED: u32 = 1 << 4;
const SNP_MACHINE: &str = "q35,confidential-guest-support=sev0,memory-backend=ram0";

/// How QEMU's messages start when KVM gives up on a VM. QEMU then pauses, and does not exit.
const KVM_FAILURES: [&str; 4] =
    ["error: kvm run failed", "KVM internal error", "KVM: entry failed", "KVM: unknown exit"];

/// The line of QEMU's standard error which says that KVM has stopped the VM for good.
pub(crate) fn kvm_failure(errors: &str) -> Option<&str> {
    errors.lines().find(|line| KVM_FAILURES.iter().any(|start| line.starts_with(start)))
}

/// Where this CPU keeps the encryption bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encryption {
    /// Its number in a page table entry, from CPUID 0x8000001F.
    pub c_bit: u32,
}

impl Encryption {
    /// That of Milan, Genoa and Turin.
    pub const USUAL: Self = Self { c_bit: 51 };

    /// `None` if this CPU has no SEV-SNP.
    pub fn of_this_cpu() -> Option<Self> {
        let leaf =
            (__cpuid(0x8000_0000).eax >= MEMORY_ENCRYPTION_LEAF).then(|| __cpuid(MEMORY_ENCRYPTION_LEAF))?;
        (leaf.eax & SNP_SUPPORTED != 0).then_some(Self { c_bit: leaf.ebx & 0x3f })
    }

    /// That of the guests of `qemu`: this CPU's, unless it runs the emulator.
    pub fn under(qemu: &SnpQemu) -> Option<Self> {
        if qemu.is_emulator() { Some(Self::USUAL) } else { Self::of_this_cpu() }
    }

    fn guest_object(self) -> String {
        format!("sev-snp-guest,id=sev0,cbitpos={},reduced-phys-bits=1", self.c_bit)
    }
}

/// This machine's QEMU and KVM, set to launch one IGVM file.
pub struct Hardware {
    pub(crate) qemu: SnpQemu,
    encryption: Encryption,
    /// The IGVM file.
    pub image: PathBuf,
    /// The VMPL that gets the devices' interrupts. Without one it is L1's, if QEMU is seen to have planes.
    pub device_plane: Option<u8>,
    plan: Box<Plan>,
}

impl Hardware {
    /// A host for the IGVM file `image`, which holds `plan`.
    pub fn new(qemu: SnpQemu, encryption: Encryption, image: PathBuf, plan: &Plan) -> Self {
        Self { qemu, encryption, image, device_plane: None, plan: Box::new(plan.clone()) }
    }

    /// A host for the default image, with its VMSA where `qemu` needs it.
    pub fn with_svsm(qemu: SnpQemu, encryption: Encryption, parts: &Parts) -> Result<Self> {
        Self::with_recipe(qemu, encryption, parts, Recipe::default())
    }

    /// The same for a recipe that names no files.
    pub fn with_recipe(
        qemu: SnpQemu,
        encryption: Encryption,
        parts: &Parts,
        mut recipe: Recipe,
    ) -> Result<Self> {
        recipe.vmsa = qemu.vmsa_placement();
        let plan = parts.svsm(&recipe)?.plan;
        Ok(Self::new(qemu, encryption, parts.keep(&plan.to_igvm()?)?, &plan))
    }

    /// What it launches.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Why this host would refuse the image's VMSA or report another digest, and what to do about it.
    /// `extra` are the user's own arguments for QEMU.
    pub fn vmsa_problem(&self, vcpus: u16, extra: &[OsString]) -> Option<String> {
        let is_wide =
            |model: &OsString| matches!(model.to_string_lossy().split(',').next(), Some("host" | "max"));
        let has_wide_cpu = extra.windows(2).any(|pair| pair[0] == "-cpu" && is_wide(&pair[1]));
        let placement = self.qemu.vmsa_placement()?;
        let problem = match (self.plan.vmsa_placement()?, placement) {
            (VmsaPlacement::Memory, VmsaPlacement::Fixed) => "refuses a VMSA in guest memory",
            (VmsaPlacement::Fixed, VmsaPlacement::Memory) if has_wide_cpu => {
                "takes the VMSA's fixed address for memory under this -cpu, and fails"
            }
            (VmsaPlacement::Fixed, VmsaPlacement::Memory) if vcpus > 1 => {
                "measures a VMSA for each vCPU with this image, so reports would carry another digest"
            }
            _ => return None,
        };
        Some(format!("a QEMU of this version {problem}; use `nsvsm image build --vmsa {placement}`"))
    }

    pub(crate) fn arguments(&self, memory: u64) -> Vec<OsString> {
        let mut machine = String::from(SNP_MACHINE);
        let mut guest = self.encryption.guest_object();
        let l1_vmpl = self.plan.boot_parameters().map_or(1, |parameters| parameters.l1_vmpl);
        if let Some(plane) = self.device_plane.or(self.qemu.has_planes.then_some(l1_vmpl)) {
            machine += &format!(",kernel-irqchip=split,device-plane={plane}");
        }
        if self.qemu.has_init_flags {
            // Restricted Injection, and an SVSM.
            guest += ",init-flags=5";
        }
        // QEMU starts the launch before it reads the image's policy, so that must be on the command line too.
        guest += &format!(",policy={:#x}", self.plan.policy.0);
        let objects = match self.qemu.spelling {
            IgvmSpelling::Property => vec![with_path(&format!("{guest},igvm-file="), &self.image)],
            IgvmSpelling::Object => {
                machine += ",igvm-cfg=igvm0";
                vec![guest.into(), with_path("igvm-cfg,id=igvm0,file=", &self.image)]
            }
        };
        under_kvm(&machine, objects, memory)
    }
}

/// The same machine for firmware that `-bios` names.
pub(crate) fn without_svsm(encryption: Option<Encryption>, memory: u64) -> Vec<OsString> {
    match encryption {
        Some(encryption) => under_kvm(SNP_MACHINE, vec![encryption.guest_object().into()], memory),
        None => under_kvm("q35,smm=off,memory-backend=ram0", Vec::new(), memory),
    }
}

fn under_kvm(machine: &str, mut objects: Vec<OsString>, memory: u64) -> Vec<OsString> {
    let size = memory >> 20;
    objects
        .push(format!("memory-backend-memfd,id=ram0,size={size}M,share=on,prealloc=off,reserve=off").into());
    let fixed = ["-accel", "kvm", "-machine", machine].map(OsString::from).into_iter().chain(cpu(memory));
    fixed.chain(objects.into_iter().flat_map(|object| ["-object".into(), object])).collect()
}

/// The CPU model has 40 address bits. With `-cpu host`, some QEMUs would take the VMSA's fixed address for memory.
fn cpu(memory: u64) -> Vec<OsString> {
    if memory + PCI_HOLE <= SVSM_BASE.0 {
        return vec!["-cpu".into(), "EPYC-v4".into()];
    }
    // This much RAM would cover the SVSM. A wide PCI window makes QEMU move it out of the way.
    let window = HIGH_RAM - SVSM_BASE.0;
    let bits = (HIGH_RAM + memory + window).next_power_of_two().ilog2();
    let window = format!("q35-pcihost.pci-hole64-size={}G", window >> 30);
    vec!["-cpu".into(), format!("EPYC-v4,phys-bits={bits}").into(), "-global".into(), window.into()]
}
