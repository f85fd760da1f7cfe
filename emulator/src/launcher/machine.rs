//! A launch, and the QEMU machine that carries it out.

use super::dimm::Dimm;
use super::{
    Error, MAX_CERTIFICATE_BYTES, MAX_MEMORY, MAX_VCPUS, MIN_MEMORY, Status, chip_model, slots, stand_in,
};
use crate::abi::faults::Faults;
use crate::abi::policy;
use crate::abi::{
    BOOT_INFO_OFFSET, BootInfo, EXIT_PORT, Extent, LaunchPage, MAX_SLOTS, Slot, TRACE_PORT, Throttle,
};
use igvm_images::{CpuSignature, Plan};
use snp_abi::report::AttestationReport;
use snp_abi::vmsa::LAUNCH_VMSA_GPA;
use snp_abi::{Gpa, HUGE_PAGE_SIZE};
use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use test_ca::Chip;
use zerocopy::{FromZeros, IntoBytes};

/// The file in a machine's folder that backs L0's memory.
pub const DIMM_FILE: &str = "l0.dimm";
/// The one that QEMU starts as its firmware.
pub const ROM_FILE: &str = "l0.rom";

/// What to launch.
pub struct Launch<'a> {
    /// The ELF file of `snp-l0`.
    pub hypervisor: &'a [u8],
    /// Its parameter areas are filled at launch.
    pub plan: Plan,
    /// The source of its reports' signatures and its derived keys.
    pub chip: &'a Chip,
    /// From 1 to [`MAX_VCPUS`].
    pub vcpus: u32,
    /// Bytes of RAM.
    pub memory: u64,
    /// How the host behaves.
    pub options: Options,
}

/// How the emulated host behaves. By default it is honest, never busy, and has the `standard` profile.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// Bits of the GHCB's hypervisor features that the host neither announces nor serves.
    pub withheld_features: u64,
    /// The HOST_DATA of the guest's reports.
    pub host_data: [u8; 32],
    /// The model in the guest's CPUID, or `None` for the chip's own. The chip must be of its [`chip_model`].
    pub cpu: Option<CpuSignature>,
    /// VCEK_DIS: the AMD-SP gives the guest no report, and no key but from the VMRK.
    pub vcek_disabled: bool,
    /// What answers extended guest requests in place of the chip's certificates. At most [`MAX_CERTIFICATE_BYTES`].
    pub certificates: Option<Vec<u8>>,
    /// GOSVW, the workarounds that the guest finds in its secrets page.
    pub workarounds: [u8; 16],
    /// A file that gets one line for each GHCB request and RMP change.
    pub trace: Option<PathBuf>,
    /// Whether the host has the `nested` profile, and so offers nested run.
    pub nested: bool,
    /// Lets the guest make the hypervisor remap pages and read the RMP, for tests.
    pub dishonest: bool,
    /// When the host answers guest requests with "busy".
    pub throttle: Throttle,
    /// What else it does to be awkward or dishonest.
    pub faults: Faults,
}

/// A prepared machine. It can be run once, and its folder must stay until it has been asked what happened.
pub struct Machine {
    arguments: Vec<OsString>,
    dimm: PathBuf,
    vcpus: u32,
}

impl Launch<'_> {
    /// Writes the machine's two files to `folder`. One holds the chip's private key.
    pub fn prepare(mut self, folder: &Path) -> Result<Machine, Error> {
        self.check()?;
        let ram = slots::ram(self.memory);
        let guest_ram: Vec<_> = ram.iter().map(|range| Gpa(range.start)..Gpa(range.end)).collect();
        self.plan.fill_parameters(self.vcpus, &guest_ram).map_err(|error| Error::Image(error.to_string()))?;

        let dimm_path = folder.join(DIMM_FILE);
        let rom_path = folder.join(ROM_FILE);
        let mut dimm = Dimm::create(&dimm_path, slots::dimm_base(&ram))?;
        fs::write(&rom_path, dimm.load_hypervisor(self.hypervisor)?).map_err(Error::file(&rom_path))?;
        let info = self.boot_info(&mut dimm, &slots::identity(&ram))?;
        dimm.write(BOOT_INFO_OFFSET, info.as_bytes())?;
        let arguments = self.arguments(&rom_path, &dimm_path, info.dimm);
        Ok(Machine { arguments, dimm: dimm_path, vcpus: self.vcpus })
    }

    fn check(&self) -> Result<(), Error> {
        if !(1..=MAX_VCPUS).contains(&self.vcpus) {
            return Err(Error::Vcpus(self.vcpus));
        }
        if !(MIN_MEMORY..=MAX_MEMORY).contains(&self.memory)
            || !self.memory.is_multiple_of(HUGE_PAGE_SIZE as u64)
        {
            return Err(Error::Memory);
        }
        if let Some(cpu) = self.options.cpu
            && chip_model(cpu)? != self.chip.model()
        {
            return Err(Error::OtherChip(cpu));
        }
        if self.options.certificates.as_ref().is_some_and(|bytes| bytes.len() as u64 > MAX_CERTIFICATE_BYTES)
        {
            return Err(Error::Certificates);
        }
        policy::check(self.plan.policy, &self.report())
            .map_err(|refusal| Error::Policy(self.plan.policy.0, refusal))?;
        let vcpus = || self.plan.pages.iter().filter_map(|page| page.vcpu);
        if let Some(vcpu) = vcpus().find(|vcpu| u32::from(*vcpu) >= self.vcpus) {
            return Err(Error::Image(format!("it has a VMSA for vCPU {vcpu}, which the machine lacks")));
        }
        if vcpus().all(|vcpu| vcpu != 0) {
            return Err(Error::Image("it has no VMSA for the first vCPU".into()));
        }
        let mut in_memory = self.plan.pages.iter().filter(|page| slots::is_in_memory(page));
        let mut used = HashSet::new();
        if let Some(page) = in_memory.find(|page| !used.insert(page.frame)) {
            let frame = page.frame;
            return Err(Error::Image(format!(
                "two pages lie at {frame}; only VMSAs at {LAUNCH_VMSA_GPA} may"
            )));
        }
        Ok(())
    }

    fn boot_info(&self, dimm: &mut Dimm<'_>, identity: &[std::ops::Range<u64>]) -> Result<BootInfo, Error> {
        let extra = slots::extra(&self.plan, identity)?;
        if identity.len() + extra.len() > MAX_SLOTS {
            return Err(Error::Image(format!("its memory lies in over {MAX_SLOTS} separate ranges")));
        }
        let mut info = BootInfo::new_zeroed();
        // The RMP takes 1/256 of the address space, and the eight nested tables at most 1/512 of memory each.
        let memory: u64 = identity.iter().chain(&extra).map(|range| range.end - range.start).sum();
        info.heap = dimm.reserve((64 << 20) + memory / 32);

        let mut pages = Vec::new();
        for page in &self.plan.pages {
            pages.push(LaunchPage {
                address: page.frame.start(),
                contents: dimm.push(page.contents())?.start,
                page_type: page.page_type,
                shared: page.shared.into(),
                vcpu: page.vcpu.unwrap_or_default(),
                reserved: 0,
            });
        }
        info.pages = dimm.push(pages.as_bytes())?;
        let certificates = self.options.certificates.clone();
        info.certificates = dimm.push(&certificates.unwrap_or_else(|| self.chip.certificate_table()))?;
        for (slot, range) in info.slots.iter_mut().zip(identity.iter().chain(&extra)) {
            let start = range.start;
            let bytes = range.end - range.start;
            let host =
                if extra.contains(range) { dimm.reserve_for(start, bytes) } else { Extent { start, bytes } };
            *slot = Slot { guest: Gpa(start), host };
        }
        info.dimm = dimm.close()?;
        info.withheld_features = self.options.withheld_features;
        info.cpus = self.vcpus;
        info.dishonest = self.options.dishonest.into();
        info.throttle = self.options.throttle;
        info.faults = self.options.faults;
        info.madt = self.plan.madt_address().unwrap_or(Gpa(0));
        info.trace = self.options.trace.is_some().into();
        info.nested = self.options.nested.into();
        info.unix_seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        info.vcek_scalar = self.chip.vcek_scalar();
        info.chip_secret = self.chip.secret();
        info.vcek_disabled = self.options.vcek_disabled.into();
        info.workarounds = self.options.workarounds;
        info.report = self.report();
        let AttestationReport { cpuid_family, cpuid_model, cpuid_stepping, .. } = info.report;
        info.chip_signature = CpuSignature::new(cpuid_family.into(), cpuid_model, cpuid_stepping).0;
        super::identity::apply(&self.plan, &mut info.report)?;
        Ok(info)
    }

    /// As the AMD-SP takes no CPUID page that is newer than its chip, a later model of the product is the chip's too.
    fn report(&self) -> AttestationReport {
        let model = self.chip.model();
        let [cpuid_family, cpuid_model, cpuid_stepping] = model.cpuid.max(self.guest_cpuid());
        AttestationReport {
            policy: self.plan.policy,
            host_data: self.options.host_data,
            cpuid_family,
            cpuid_model,
            cpuid_stepping,
            current_version: model.firmware,
            committed_version: model.firmware,
            ..self.chip.report([0; 48], [0; 64])
        }
    }

    /// The family, model and stepping that the guest sees.
    fn guest_cpuid(&self) -> [u8; 3] {
        self.options
            .cpu
            .map_or(self.chip.model().cpuid, |cpu| [cpu.family() as u8, cpu.model(), cpu.stepping()])
    }

    fn arguments(&self, rom: &Path, dimm_path: &Path, dimm: Extent) -> Vec<OsString> {
        let [family, model, stepping] = self.guest_cpuid();
        let memory = self.memory >> 20;
        let most = (self.memory + dimm.bytes) >> 20;
        let fixed = format!(
            "-accel tcg -machine q35,smm=off -no-reboot -smp {vcpus} -m {memory}M,slots=1,maxmem={most}M \
             -cpu max,vendor=AuthenticAMD,family={family},model={model},stepping={stepping},phys-bits=52 \
             -global hpet.msi=on -global hpet.timers={MAX_VCPUS} \
             -device isa-debug-exit,iobase={EXIT_PORT:#x},iosize=1 \
             -device pc-dimm,memdev=snp-l0,addr={base:#x} -object",
            vcpus = self.vcpus,
            base = dimm.start,
        );
        let mut arguments: Vec<_> = fixed.split(' ').map(OsString::from).collect();
        let backend = format!("memory-backend-file,id=snp-l0,share=on,size={},mem-path=", dimm.bytes);
        arguments.extend([with_path(&backend, dimm_path), "-machine".into(), with_path("firmware=", rom)]);
        if let Some(trace) = &self.options.trace {
            let device = format!("isa-debugcon,iobase={TRACE_PORT:#x},chardev=snp-trace");
            let chardev = with_path("file,id=snp-trace,path=", trace);
            arguments.extend(["-chardev".into(), chardev, "-device".into(), device.into()]);
        }
        arguments
    }
}

/// A QEMU option list that ends in a path, whose commas are doubled.
pub fn with_path(options: &str, path: &Path) -> OsString {
    let parts: Vec<_> = path.as_os_str().as_bytes().split(|byte| *byte == b',').collect();
    OsString::from_vec([options.as_bytes(), &parts.join(&b",,"[..])].concat())
}

impl Machine {
    /// QEMU's whole command line: the accelerator, machine, CPUs, memory and firmware, with `-no-reboot`, and
    /// `further` arguments such as devices. Virtio devices need `disable-legacy=on,iommu_platform=on`, as on hardware.
    pub fn qemu_arguments(&self, further: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
        let mut arguments: Vec<_> = self.arguments.iter().cloned().chain(further).collect();
        let socket = stand_in::arguments(&arguments).filter(|_| self.vcpus > 1);
        arguments.extend(socket.into_iter().flatten().map(OsString::from));
        arguments
    }

    /// What the hypervisor has recorded so far. It can be asked while QEMU runs, and afterwards.
    pub fn status(&self) -> Result<Status, Error> {
        Status::read(&self.dimm, self.vcpus)
    }
}
