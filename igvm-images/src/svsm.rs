//! The image of the outer confidential VM: the SVSM and the OVMF that it starts.

use crate::executable::Executable;
use crate::ovmf::{Ovmf, SectionKind};
use crate::{DEFAULT_POLICY, Error, KernelHashes, Plan, PlannedPage, Programs, VmsaPlacement};
use igvm_defs::IgvmVariableHeaderType as HeaderType;
use log::LevelFilter;
use snp_abi::digest::PageType;
use snp_abi::image::{self, BootParameters, FirmwareRange, MAX_FIRMWARE_RANGES, STUB, SVSM_BASE};
use snp_abi::report::GuestPolicy;
use snp_abi::vmsa::{LAUNCH_VMSA_GPA, Segment, SevFeatures, Vmsa};
use snp_abi::{Frame, Gpa, HUGE_PAGE_SIZE, PAGE_SIZE, Page, Vmpl};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use zerocopy::IntoBytes;

const MEMORY_SIZES: RangeInclusive<u64> = 4 << 20..=256 << 20;

const LEAST_MEMORY_WITH_PROGRAMS: u64 = 8 << 20;

/// PE, ET and NE: what KVM makes of any protected-mode CR0.
const CR0: u64 = 0x31;
const CODE_32: Segment = Segment { attributes: 0xc9b, ..Segment::CODE_64 };

/// The recipe for the SVSM's image.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SvsmImage<'a> {
    /// The executable of the `svsm` package.
    pub elf: &'a [u8],
    /// An `OVMF.fd` of at most 4 MiB with SVSM support.
    pub ovmf: &'a [u8],
    /// Of the outer VM. It bounds what its nested guests may demand.
    pub policy: GuestPolicy,
    /// VMPL1 or VMPL2. Nested guests get the VMPLs after it.
    pub l1_vmpl: Vmpl,
    /// It is measured, so each has another digest.
    pub log_level: LevelFilter,
    /// The SVSM's own memory in bytes: a multiple of 2 MiB, from 4 to 256 MiB.
    pub memory_size: u64,
    /// For measured direct boot, which needs OVMF's AmdSev build.
    pub kernel_hashes: Option<KernelHashes>,
    /// Where the first VMSA lies, which depends on the host.
    pub vmsa: VmsaPlacement,
    /// A TPM and UEFI variables, which need an OVMF that uses them.
    pub programs: Option<Programs<'a>>,
}

fn layout(problem: impl Into<String>) -> Error {
    Error::Layout(problem.into())
}

impl<'a> SvsmImage<'a> {
    /// With L1 at VMPL1, 16 MiB for the SVSM, no kernel hashes and no TPM.
    pub fn new(elf: &'a [u8], ovmf: &'a [u8]) -> Self {
        Self {
            elf,
            ovmf,
            policy: DEFAULT_POLICY,
            l1_vmpl: Vmpl::Vmpl1,
            log_level: LevelFilter::Info,
            memory_size: 16 << 20,
            kernel_hashes: None,
            vmsa: VmsaPlacement::default(),
            programs: None,
        }
    }

    /// The IGVM file.
    pub fn build(&self) -> Result<Vec<u8>, Error> {
        self.plan()?.to_igvm()
    }

    /// The launch. Its required memory is the SVSM's own.
    pub fn plan(&self) -> Result<Plan, Error> {
        if !MEMORY_SIZES.contains(&self.memory_size)
            || !self.memory_size.is_multiple_of(HUGE_PAGE_SIZE as u64)
        {
            return Err(layout("the SVSM's memory must be a multiple of 2 MiB, from 4 to 256 MiB"));
        }
        if !matches!(self.l1_vmpl, Vmpl::Vmpl1 | Vmpl::Vmpl2) {
            return Err(layout("L1 must run at VMPL1 or VMPL2"));
        }
        let kernel = Executable::parse(self.elf)?;
        let ovmf = Ovmf::parse(self.ovmf)?;
        if ovmf.start() < STUB.end {
            return Err(Error::Firmware("it is larger than 4 MiB"));
        }

        let mut plan = Plan::new(self.policy);
        plan.required_memory.push(SVSM_BASE..Gpa(SVSM_BASE.0 + self.memory_size));
        // QEMU lets a parameter area overtake the pages before it. With none before, its order is the file's.
        plan.push_parameter(image::VCPU_COUNT_PAGE.frame(), HeaderType::IGVM_VHT_VP_COUNT_PARAMETER);
        plan.push_parameter(image::MEMORY_MAP_PAGE.frame(), HeaderType::IGVM_VHT_MEMORY_MAP);
        let first_of_l1 = plan.pages.len();
        for (frame, contents) in self.firmware_ram(&ovmf)? {
            plan.pages.push(PlannedPage::new(frame, PageType::NORMAL, &contents));
        }
        plan.push_data(ovmf.start(), ovmf.bytes);
        let mut parameters = self.parameters(&ovmf, &plan.pages[first_of_l1..])?;
        if let Some(programs) = &self.programs {
            if self.memory_size < LEAST_MEMORY_WITH_PROGRAMS {
                return Err(layout("with a TPM, the SVSM's memory must be 8 MiB or more"));
            }
            parameters.programs = programs.place(&mut plan, self.place(kernel.end())?)?;
            if parameters.programs.iter().any(|program| program.end().0 > SVSM_BASE.0 + self.memory_size) {
                return Err(layout("the TPM and the variable store do not fit the SVSM's memory"));
            }
        }

        plan.push_blank(image::CPUID_PAGE, PageType::CPUID);
        plan.push_data(image::PARAMETERS_PAGE, parameters.as_bytes());
        plan.push_blank(image::SECRETS_PAGE, PageType::SECRETS);
        for (address, page) in &kernel.pages {
            plan.push_data(self.place(*address)?, page.contents.as_slice());
        }
        let vmsa = self.vmsa_frame(&plan)?;
        plan.pages.push(PlannedPage::vmsa(vmsa, 0, &entry_vmsa(kernel.entry)?));
        plan.checked()
    }

    fn vmsa_frame(&self, plan: &Plan) -> Result<Frame, Error> {
        let own = image::VMSA_PAGE.frame();
        match self.vmsa {
            VmsaPlacement::Fixed => Ok(LAUNCH_VMSA_GPA.frame()),
            VmsaPlacement::Memory if plan.pages.iter().any(|page| page.frame == own) => {
                Err(layout("this build of the SVSM's kernel leaves no page for a VMSA in memory"))
            }
            VmsaPlacement::Memory => Ok(own),
        }
    }

    /// The RAM that OVMF expects to find validated. The SVSM fills in the secrets and CPUID pages.
    fn firmware_ram(&self, ovmf: &Ovmf) -> Result<BTreeMap<Frame, Page>, Error> {
        let sections = ovmf.sections.iter().chain(&ovmf.igvm_areas);
        let frames = sections.flat_map(|section| section.start.span(section.pages));
        let mut pages: BTreeMap<_, _> = frames.map(|frame| (frame, [0; PAGE_SIZE])).collect();
        if let Some(hashes) = &self.kernel_hashes {
            let table = hashes.table();
            let space = ovmf.hash_table.and_then(|address| {
                pages.get_mut(&address.frame())?[address.page_offset()..].get_mut(..table.len())
            });
            space.ok_or(Error::NO_KERNEL_HASHES)?.copy_from_slice(&table);
        }
        Ok(pages)
    }

    fn parameters(&self, ovmf: &Ovmf, l1_pages: &[PlannedPage]) -> Result<BootParameters, Error> {
        let page = |kind| {
            let section = ovmf.sections.iter().find(|section| section.kind == kind && section.pages > 0);
            section.map(|section| section.start.start()).ok_or(Error::Firmware("it has no SVSM support"))
        };
        let mut parameters = BootParameters {
            tag: BootParameters::TAG,
            version: BootParameters::VERSION,
            l1_vmpl: self.l1_vmpl as u8,
            log_level: self.log_level as u8,
            memory_size: self.memory_size,
            l1_secrets: page(SectionKind::Secrets)?,
            l1_cpuid: page(SectionKind::Cpuid)?,
            l1_calling_area: page(SectionKind::CallingArea)?,
            ..BootParameters::default()
        };
        let runs: Vec<_> = l1_pages.chunk_by(|a, b| a.frame.number() + 1 == b.frame.number()).collect();
        if runs.len() > MAX_FIRMWARE_RANGES {
            return Err(Error::Firmware("it asks for too many separate ranges of memory"));
        }
        parameters.firmware_count = runs.len() as u16;
        for (range, run) in parameters.firmware.iter_mut().zip(runs) {
            let start = run[0].frame.start();
            *range = FirmwareRange { start, end: Gpa(start.0 + (run.len() * PAGE_SIZE) as u64) };
        }
        Ok(parameters)
    }

    /// Where a page of the executable is loaded.
    fn place(&self, address: u64) -> Result<Gpa, Error> {
        match address.checked_sub(image::SVSM_VIRTUAL_BASE) {
            None if STUB.contains(&Gpa(address)) => Ok(Gpa(address)),
            None => Err(not_an_svsm()),
            Some(offset) if offset < self.memory_size => Ok(Gpa(SVSM_BASE.0 + offset)),
            Some(_) => Err(layout("the SVSM's kernel does not fit its memory")),
        }
    }
}

fn not_an_svsm() -> Error {
    Error::Executable("it is not linked as this project's SVSM".into())
}

/// 32-bit protected mode without paging, with only fields that QEMU passes on to KVM.
fn entry_vmsa(rip: u64) -> Result<Vmsa, Error> {
    if !STUB.contains(&Gpa(rip)) {
        return Err(not_an_svsm());
    }
    Ok(Vmsa {
        cr0: CR0,
        rip,
        sev_features: SevFeatures::SNP_ACTIVE | SevFeatures::RESTRICTED_INJECTION,
        ..Vmsa::at_reset().with_segments(CODE_32, Segment::DATA)
    })
}
