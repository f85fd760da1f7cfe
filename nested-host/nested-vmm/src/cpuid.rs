//! The CPU that the guest sees: L1's, less what the VMM does not model, with the guest's own topology.

use hypervisor::cpuid::{XSAVE, bits};
use nested_guest_abi::board::{HYPERVISOR_LEAF as HYPERVISOR, HYPERVISOR_LEAVES};
use snp_abi::cpuid::{CpuidFunction, CpuidPage, LEAF_ENCRYPTION};
use std::arch::x86_64::{__cpuid_count, CpuidResult};

const FEATURES: u32 = 1;
const TOPOLOGY: u32 = 0xb;
const EXTENDED: u32 = 0x8000_0000;
const LAST_EXTENDED: u32 = 0x8000_0021;

/// EAX, EBX, ECX and EDX. In L1 the instruction reads the table that the AMD-SP checked.
fn registers(leaf: u32, subleaf: u32, cpus: u8, id_bits: u32) -> [u32; 4] {
    let CpuidResult { eax, ebx, ecx, edx } = __cpuid_count(leaf, subleaf);
    let cpus = u32::from(cpus);
    match (leaf, subleaf) {
        (0, _) => [eax.min(XSAVE), ebx, ecx, edx],
        // No MONITOR, TSC deadline or OSXSAVE. No MTRRs.
        (FEATURES, _) => [eax, cpus << 16 | ebx & 0xffff, ecx & !bits(&[3, 24, 27]), edx & !bits(&[12])],
        // Only the timer that never stops.
        (6, _) => [eax & bits(&[2]), 0, 0, 0],
        // No TSC_ADJUST, resource monitoring or allocation. No shadow stacks or LA57.
        (7, _) => [0, ebx & !bits(&[1, 12, 15]), ecx & !bits(&[7, 16]), edx & !bits(&[29])],
        (TOPOLOGY, 0) => [0, 1, 1 << 8, 0],
        (TOPOLOGY, 1) => [id_bits, cpus, 2 << 8 | 1, 0],
        (TOPOLOGY, _) => [0, 0, subleaf, 0],
        (HYPERVISOR | 0x4000_0001, _) => HYPERVISOR_LEAVES[(leaf - HYPERVISOR) as usize],
        (EXTENDED, _) => [eax.min(LAST_EXTENDED), ebx, ecx, edx],
        // No SVM, extended APIC, IBS, topology leaves, performance counters or MWAITX.
        (0x8000_0001, _) => [eax, ebx, ecx & !bits(&[2, 3, 10, 22, 23, 24, 28, 29]), edx],
        // Only the invariant TSC.
        (0x8000_0007, _) => [0, 0, 0, edx & bits(&[8])],
        (0x8000_0008, _) => [eax, ebx, id_bits << 12 | (cpus - 1), edx],
        _ => [eax, ebx, ecx, edx],
    }
}

/// The guest takes a leaf that is absent as zeros.
pub fn page(cpus: u8) -> Box<CpuidPage> {
    page_with(cpus, cpus.next_power_of_two().ilog2())
}

/// For dedicated vCPUs, which keep their APIC ids. Whichever those are, they lie in one package.
pub fn page_for_any_ids(cpus: u8) -> Box<CpuidPage> {
    page_with(cpus, u8::BITS)
}

fn page_with(cpus: u8, id_bits: u32) -> Box<CpuidPage> {
    let plain = [0, FEATURES, 6, 7, HYPERVISOR, HYPERVISOR + 1, LEAF_ENCRYPTION, LAST_EXTENDED];
    let plain = plain.into_iter().chain(EXTENDED..=0x8000_0008).map(|leaf| (leaf, 0));
    let has_xsave = __cpuid_count(0, 0).eax >= XSAVE;
    let components = (0..32).filter(|&index| has_xsave && __cpuid_count(XSAVE, index).eax != 0);
    let leaves = plain.chain((0..3).map(|at| (TOPOLOGY, at))).chain(components.map(|at| (XSAVE, at)));
    Box::new(hypervisor::cpuid::page(leaves, |leaf, subleaf| registers(leaf, subleaf, cpus, id_bits)))
}

/// The answer to a vCPU's request. It trusts the VMM only for its APIC id.
pub fn answer(page: &CpuidPage, apic_id: u8, leaf: u32, subleaf: u32) -> [u32; 4] {
    let subleaf = if matches!(leaf, 7 | TOPOLOGY | XSAVE) { subleaf } else { 0 };
    let CpuidFunction { eax, ebx, ecx, edx, .. } = page.find(leaf, subleaf).copied().unwrap_or_default();
    match leaf {
        FEATURES => [eax, u32::from(apic_id) << 24 | ebx, ecx, edx],
        TOPOLOGY => [eax, ebx, ecx, apic_id.into()],
        _ => [eax, ebx, ecx, edx],
    }
}
