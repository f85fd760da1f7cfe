//! The boot CPU's way from the entry stub to L1's first instruction.

use crate::cpu::{self, Cpu, CpuPages};
use crate::hw::ghcb::Ghcb;
use crate::hw::guest::GuestMemory;
use crate::hw::memory::Memory;
use crate::hw::{heap, launched, msr, traps};
use crate::platform::{CallPages, Hardware, Machine};
use crate::programs::Programs;
use crate::requests::Requests;
use crate::{console, smp, terminate};
use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;
use log::LevelFilter;
use snp_abi::cpuid::{CpuidPage, LEAF_ENCRYPTION};
use snp_abi::ghcb::HypervisorFeatures;
use snp_abi::image::{self, BootParameters, STUB, SVSM_BASE};
use snp_abi::termination::Termination;
use snp_abi::vmsa::{SevFeatures, Vmsa};
use snp_abi::{Frame, Gpa, PAGE_SIZE, PageSize, Vmpl};
use svsm_ext::{Boot, BootError, Config, Platform, Svsm};
use svsm_logic::{handover, machine};
use zerocopy::IntoBytes;

const REQUIRED_FEATURES: [(HypervisorFeatures, Termination); 5] = [
    (HypervisorFeatures::SNP, Termination::SVSM_NO_SNP),
    (HypervisorFeatures::AP_CREATION, Termination::SVSM_NO_AP_CREATION),
    (HypervisorFeatures::RESTRICTED_INJECTION, Termination::SVSM_NO_RESTRICTED_INJECTION),
    (HypervisorFeatures::MULTI_VMPL, Termination::SVSM_NO_MULTI_VMPL),
    (HypervisorFeatures::APIC_ID_LIST, Termination::SVSM_NO_APIC_ID_LIST),
];

/// EBX of [`LEAF_ENCRYPTION`]: this CPU is not affected by CVE-2024-36331.
const COHERENCY_SFW_NO: u32 = 1 << 31;

/// What the image and the host say about this VM.
struct Layout {
    parameters: &'static BootParameters,
    l1_vmpl: Vmpl,
    c_bit: u32,
    ram: Vec<Range<Gpa>>,
    firmware: Vec<Range<Gpa>>,
    apic_ids: Vec<u32>,
}

pub fn boot(c_bit: u32) -> ! {
    traps::init();
    let (parameters, l1_vmpl, log_level) = parameters();
    console::init(log_level);
    msr::negotiate();
    let mut memory = Memory::new(c_bit, parameters.memory_size, &parameters.programs);
    let boot_pages = CpuPages::new(&mut memory);
    let ghcb = Ghcb::register(boot_pages.ghcb);
    let features = check_features();
    heap::add(memory.take_heap(heap::FIRST_PAGES));

    let layout = Layout::read(parameters, l1_vmpl, c_bit, ghcb, &mut memory);
    let guest = memory.map_guest(layout.ram.iter().chain(&layout.firmware).chain([&STUB]));
    let cpuid = leave_stub(guest);
    let coherent = cpuid.find(LEAF_ENCRYPTION, 0).is_some_and(|leaf| leaf.ebx & COHERENCY_SFW_NO != 0);
    let machine = Box::leak(Box::new(Machine {
        guest,
        features,
        l1_vmpl,
        evict_caches: !coherent,
        requests: Requests::new(&mut memory, launched::secrets().vmpck[0]),
        nested_snp: features.contains(snp_abi::nested_snp::FEATURE).then(|| CallPages::new(&mut memory)),
        programs: Programs::load(&mut memory, ghcb, &parameters.programs),
    }));
    let others: Vec<_> =
        layout.apic_ids[1..].iter().map(|id| smp::prepare(&mut memory, machine, *id)).collect();
    let l1_vmsa = memory.take_vmsa();
    heap::add(memory.into_heap());

    let hardware = Hardware { machine, cpu: Cpu::new(layout.apic_ids[0], ghcb, boot_pages, features) };
    if let Some(programs) = &machine.programs
        && let Err(reason) = programs.start(&hardware, &hardware.cpu, &parameters.state_signer)
    {
        terminate(reason, "L1 was not started");
    }
    let svsm = layout.create_l1(&hardware, &cpuid, l1_vmsa).unwrap_or_else(|error| refuse(error));
    let svsm = smp::start_others(&hardware, svsm, &others);
    if hardware.attach_vmsa(l1_vmsa, l1_vmpl, SevFeatures::SNP_ACTIVE).is_err() {
        terminate(Termination::SVSM_HOST_REFUSED, format_args!("AP Creation for {l1_vmpl}"));
    }
    let mib = layout.ram.iter().map(|range| range.end.0 - range.start.0).sum::<u64>() >> 20;
    log::info!("{}, {} vCPU, {mib} MiB, L1 at {l1_vmpl}", env!("CARGO_PKG_VERSION"), layout.apic_ids.len());
    log::debug!("C-bit {c_bit}, host features {:#x}, {} KiB of heap free", features.0, heap::free() >> 10);
    smp::serve(&hardware, svsm)
}

fn parameters() -> (&'static BootParameters, Vmpl, LevelFilter) {
    let parameters = launched::parameters();
    let known = (parameters.tag, parameters.version) == (BootParameters::TAG, BootParameters::VERSION);
    match (Vmpl::new(parameters.l1_vmpl.into()), LevelFilter::iter().nth(parameters.log_level.into())) {
        (Some(l1_vmpl), Some(level)) if known && l1_vmpl != Vmpl::Vmpl0 => (parameters, l1_vmpl, level),
        _ => msr::terminate(Termination::SVSM_BAD_IMAGE),
    }
}

fn check_features() -> HypervisorFeatures {
    let features = msr::hypervisor_features();
    if let Some((_, reason)) = REQUIRED_FEATURES.iter().find(|(feature, _)| !features.contains(*feature)) {
        terminate(*reason, format_args!("the host offers {:#x}", features.0));
    }
    cpu::require_restricted_injection();
    features
}

/// Copies the CPUID page and invalidates the pages below 4 GiB. The host may list them as L1's RAM, and
/// all RAM must start out invalid.
fn leave_stub(guest: GuestMemory) -> Box<CpuidPage> {
    let mut cpuid = Box::<CpuidPage>::default();
    let mut frames = STUB.start.frame().span((STUB.end.0 - STUB.start.0) / PAGE_SIZE as u64);
    if guest.read(image::CPUID_PAGE, cpuid.as_mut_bytes()).is_err()
        || !frames.all(|frame| guest.pvalidate(frame, PageSize::Size4K, false) == Ok(true))
    {
        terminate(Termination::SVSM_BAD_PAGE, "the entry stub");
    }
    cpuid
}

fn refuse(error: BootError) -> ! {
    let reason = match error {
        BootError::OutOfMemory => Termination::SVSM_OUT_OF_MEMORY,
        BootError::Page(_) => Termination::SVSM_BAD_PAGE,
        BootError::NoRandomness => Termination::SVSM_NO_RANDOMNESS,
        _ => Termination::SVSM_BAD_MACHINE,
    };
    terminate(reason, error)
}

impl Layout {
    fn read(
        parameters: &'static BootParameters,
        l1_vmpl: Vmpl,
        c_bit: u32,
        ghcb: Ghcb,
        memory: &mut Memory,
    ) -> Self {
        let buffer = memory.take_shared(1);
        let mut list = [0; PAGE_SIZE];
        if ghcb.apic_id_list(buffer).is_err() {
            terminate(Termination::SVSM_HOST_REFUSED, "APIC ID List");
        }
        buffer.read(0, &mut list);
        let described = machine::ram(launched::memory_map())
            .and_then(|ram| Ok((ram, machine::apic_ids(&list, launched::vcpu_count())?)));
        let (ram, apic_ids) = described.unwrap_or_else(|why| terminate(Termination::SVSM_BAD_MACHINE, why));
        if ram.iter().any(|range| range.end.0 > 1 << c_bit) {
            terminate(Termination::SVSM_BAD_MACHINE, "RAM reaches the C-bit");
        }
        let firmware = parameters.firmware.iter().take(parameters.firmware_count.into());
        let firmware = firmware.map(|range| range.start..range.end).collect();
        Self { parameters, l1_vmpl, c_bit, ram, firmware, apic_ids }
    }

    /// Hands OVMF its pages, and makes the VMSA that enters it at the reset vector.
    #[inline(never)]
    fn create_l1(&self, hardware: &Hardware, cpuid: &CpuidPage, vmsa: Frame) -> Result<Svsm, BootError> {
        let parameters = self.parameters;
        let config = Config {
            l1_vmpl: self.l1_vmpl,
            guest_vmpls: &Vmpl::ALL[self.l1_vmpl.index() + 1..],
            c_bit: self.c_bit,
            svsm: SVSM_BASE..Gpa(SVSM_BASE.0 + parameters.memory_size),
            ram: &self.ram,
            firmware: &self.firmware,
            apic_ids: &self.apic_ids,
            cpuid,
        };
        let mut boot = Boot::new(hardware, &config)?;
        let write = |page: Gpa, bytes| hardware.write(page, bytes).map_err(|_| BootError::Page(page.frame()));
        let secrets = handover::secrets(launched::secrets(), parameters, self.l1_vmpl);
        write(parameters.l1_secrets, secrets.as_bytes())?;
        let l1_cpuid = handover::cpuid(cpuid);
        write(parameters.l1_cpuid, l1_cpuid.as_bytes())?;
        self.firmware.iter().try_for_each(|range| boot.grant_launched(range.clone()))?;
        boot.finish(vmsa, &Vmsa::at_reset(), parameters.l1_calling_area.frame())
    }
}
