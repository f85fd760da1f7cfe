//! Which CPUs there are. A CPU's index is its place in the order of APIC ids.
//!
//! The two differ as soon as a level of the topology is no power of two: two sockets of three cores have the
//! ids 0, 1, 2, 4, 5 and 6.

use super::{cpu, start::boot_info};
use core::arch::x86_64::__cpuid_count;
use snp_emulator_abi::MAX_CPUS;
use spin::Once;

const FW_CFG_SELECTOR: u16 = 0x510;
const FW_CFG_DATA: u16 = 0x511;
const FW_CFG_NB_CPUS: u32 = 5;

/// An interrupt message has eight bits for its target, and 255 means all.
const MAX_APIC_ID: u32 = 254;

/// In the order in which the CPUs arrived.
static ARRIVALS: [Once<u32>; MAX_CPUS] = [const { Once::new() }; _];
static SORTED: Once<[u32; MAX_CPUS]> = Once::new();

/// Waits for all CPUs, and returns this one's index. The first to arrive starts the others.
pub fn join(arrival: usize) -> usize {
    let own = *ARRIVALS[arrival].call_once(own_apic_id);
    if own > MAX_APIC_ID {
        end!("the emulator takes APIC ids up to {MAX_APIC_ID}, and a vCPU has {own}");
    }
    if arrival == 0 {
        let expected = boot_info().cpus;
        let found = present();
        if found != expected {
            end!("QEMU has {found} vCPUs, but the launch is for {expected}; give the same number to both");
        }
        cpu::start_others();
        let mut ids = [u32::MAX; MAX_CPUS];
        for (id, arrival) in ids.iter_mut().zip(&ARRIVALS[..found as usize]) {
            *id = *arrival.wait();
        }
        ids.sort_unstable();
        SORTED.call_once(|| ids);
    }
    SORTED.wait();
    own_index()
}

/// The APIC ids, by index. Until the others have started, there is only the first CPU.
pub fn apic_ids() -> &'static [u32] {
    SORTED.get().map_or(&[0], |ids| &ids[..boot_info().cpus as usize])
}

/// The index of the CPU with this APIC id, if there is one.
pub fn index_of(apic_id: u32) -> Option<usize> {
    apic_ids().iter().position(|id| *id == apic_id)
}

/// The index of the CPU that this is called on.
pub fn own_index() -> usize {
    index_of(own_apic_id()).expect("every CPU has joined")
}

fn own_apic_id() -> u32 {
    __cpuid_count(0xb, 0).edx
}

/// How many CPUs QEMU has made. The user's own arguments may have changed that.
fn present() -> u32 {
    cpu::write_port(FW_CFG_SELECTOR, 2, FW_CFG_NB_CPUS);
    let low = cpu::read_port(FW_CFG_DATA, 1);
    cpu::read_port(FW_CFG_DATA, 1) << 8 | low
}
