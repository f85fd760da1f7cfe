//! SEV-SNP hardware under KVM. QEMU's options for it differ between versions, so the binary is asked.

use anyhow::{Context, Result, bail, ensure};
use nsvsm_artifacts::tool;
use snp_emulator::with_path;
use std::arch::x86_64::__cpuid;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

const MEMORY_ENCRYPTION_LEAF: u32 = 0x8000_001f;
const SNP_SUPPORTED: u32 = 1 << 4;
const SNP_MACHINE: &str = "q35,confidential-guest-support=sev0,memory-backend=ram0";

/// Where this CPU keeps the encryption bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Encryption {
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

    fn guest_object(self) -> String {
        format!("sev-snp-guest,id=sev0,cbitpos={},reduced-phys-bits=1", self.c_bit)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum IgvmSpelling {
    /// `-object igvm-cfg,file=`
    Object,
    /// `-object sev-snp-guest,igvm-file=`
    Property,
}

/// A QEMU binary that can launch an IGVM file on SEV-SNP.
pub struct SnpQemu {
    program: PathBuf,
    spelling: IgvmSpelling,
    has_planes: bool,
    has_init_flags: bool,
}

impl SnpQemu {
    /// Whether it can keep device interrupts at L1's level once a nested guest has run.
    pub fn has_planes(&self) -> bool {
        self.has_planes
    }

    /// Asks `program` what it supports. The error names what it lacks.
    pub fn probe(program: &Path) -> Result<Self> {
        let name = program.display();
        let found = Command::new(program).arg("-version").output();
        ensure!(
            !matches!(found, Err(ref error) if error.kind() == io::ErrorKind::NotFound),
            "there is no {name}"
        );
        let ask = |arguments: &[&str]| {
            tool::output(Command::new(program).args(arguments))
                .with_context(|| format!("cannot ask {name} what it supports"))
        };
        let objects = ask(&["-object", "help"])?;
        let has_object = |object| objects.split_whitespace().any(|word| word == object);
        ensure!(has_object("sev-snp-guest"), "{name} has no SEV-SNP support, and no IGVM support for it");
        let properties = ask(&["-object", "sev-snp-guest,help"])?;
        let spelling = if has_object("igvm-cfg") {
            IgvmSpelling::Object
        } else if properties.contains("igvm-file=") {
            IgvmSpelling::Property
        } else {
            bail!("{name} has no IGVM support; docs/hardware.md says which QEMU has")
        };
        let has_planes = ask(&["-help"])?.contains("device-plane=");
        Ok(Self {
            program: program.into(),
            spelling,
            has_planes,
            has_init_flags: properties.contains("init-flags="),
        })
    }
}

#[non_exhaustive]
pub struct Hardware {
    pub qemu: SnpQemu,
    pub encryption: Encryption,
    /// The IGVM file.
    pub image: PathBuf,
    /// The VMPL that gets the devices' interrupts: L1's.
    pub device_plane: u8,
}

impl Hardware {
    pub fn new(qemu: SnpQemu, encryption: Encryption, image: PathBuf) -> Self {
        Self { qemu, encryption, image, device_plane: 1 }
    }

    pub(crate) fn program(&self) -> &Path {
        &self.qemu.program
    }

    pub(crate) fn arguments(&self, memory: u64) -> Vec<OsString> {
        let mut machine = String::from(SNP_MACHINE);
        let mut guest = self.encryption.guest_object();
        if self.qemu.has_planes {
            machine += &format!(",kernel-irqchip=split,device-plane={}", self.device_plane);
        }
        if self.qemu.has_init_flags {
            // Restricted Injection, and an SVSM.
            guest += ",init-flags=5";
        }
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
    let fixed = ["-accel", "kvm", "-cpu", "EPYC-v4", "-machine", machine].map(OsString::from);
    fixed.into_iter().chain(objects.into_iter().flat_map(|object| ["-object".into(), object])).collect()
}
