//! Which CPUs there are. A vCPU's index is its place in the order of APIC ids.
//!
//! The two differ as soon as a count in the topology is no power of two: two sockets of three cores have the
//! ids 0, 1, 2, 4, 5 and 6.
//!
//! Whenever any of QEMU's CPUs loads an x87 status word, it also rewrites a word of the first CPU's flags, with no
//! lock (`cpu_clear_ignne`). That word holds GIF and whether nested paging is on, so the first CPU would lose a VMRUN
//! or an exit. With several vCPUs it therefore only starts the others and halts. The launcher adds a socket with one
//! CPU, the *stand-in*, which takes its APIC id and carries vCPU 0. `vcpu/hidden.rs` hides that socket from the guest.

use super::{cpu, launcher::boot_info, mmio};
use core::arch::x86_64::__cpuid_count;
use emulator::abi::MAX_CPUS;
use spin::Once;

pub const FW_CFG_SELECTOR: u16 = 0x510;
pub const FW_CFG_DATA: u16 = 0x511;
pub const FW_CFG_NB_CPUS: u16 = 5;

const APIC_ID: u64 = cpu::APIC_BASE + 0x20;
const LEAF_TOPOLOGY: u32 = 0xb;

/// An interrupt message has eight bits for its target, and 255 means all.
const MAX_APIC_ID: u32 = 254;

struct Layout {
    /// The guest's APIC ids, by index.
    ids: [u32; MAX_CPUS],
    /// The id that QEMU gave the stand-in.
    stand_in: Option<u32>,
}

/// QEMU's ids, in the order in which the CPUs arrived.
static ARRIVALS: [Once<u32>; MAX_CPUS + 1] = [const { Once::new() }; _];
static LAYOUT: Once<Layout> = Once::new();

/// Waits for all CPUs, and returns the index of the vCPU that this one carries. The first to arrive starts the others.
pub fn join(arrival: usize) -> Option<usize> {
    let own = *ARRIVALS[arrival].call_once(qemus_apic_id);
    if own > MAX_APIC_ID {
        end!("the emulator takes APIC ids up to {MAX_APIC_ID}, and this topology needs {own}");
    }
    if arrival == 0 {
        let layout = start_others();
        let replaced = layout.stand_in.inspect(|id| set_apic_id(*id)).is_some();
        LAYOUT.call_once(|| layout);
        return (!replaced).then_some(0);
    }
    if LAYOUT.wait().stand_in == Some(own) {
        set_apic_id(0);
    }
    Some(own_index())
}

fn start_others() -> Layout {
    let vcpus = boot_info().cpus as usize;
    let added = usize::from(vcpus > 1);
    // The user's own arguments may have changed how many CPUs QEMU makes.
    select(FW_CFG_NB_CPUS);
    let found = usize::from(u16::from_le_bytes(next())) - added;
    if found != vcpus {
        end!("QEMU has {found} vCPUs, but the launch is for {vcpus}; give the same number to both");
    }
    // INIT and a SIPI for 0xf0000, to all other CPUs.
    mmio::write(cpu::APIC_ICR, 4, 0xc_4500);
    mmio::write(cpu::APIC_ICR, 4, 0xc_46f0);
    let mut all = [u32::MAX; MAX_CPUS + 1];
    for (id, arrival) in all.iter_mut().zip(&ARRIVALS[..vcpus + added]) {
        *id = *arrival.wait();
    }
    all.sort_unstable();
    Layout { ids: core::array::from_fn(|index| all[index]), stand_in: (added == 1).then_some(all[vcpus]) }
}

/// This has an effect only in xAPIC mode, so QEMU's APICs never leave that.
pub fn set_apic_id(id: u32) {
    mmio::write(APIC_ID, 4, u64::from(id) << 24);
}

/// The APIC ids, by index. Until the others have started, there is only the first CPU.
pub fn apic_ids() -> &'static [u32] {
    LAYOUT.get().map_or(&[0], |layout| &layout.ids[..boot_info().cpus as usize])
}

/// The address of a message-signalled interrupt for the CPU `index`.
pub fn message_address(index: usize) -> u64 {
    cpu::APIC_BASE | u64::from(apic_ids()[index]) << 12
}

/// Sends an NMI. A message leaves the guest's registers of this CPU's APIC alone.
pub fn kick(index: usize) {
    mmio::write(message_address(index), 4, cpu::DELIVER_NMI);
}

/// The index of the vCPU with this APIC id, if there is one.
pub fn index_of(apic_id: u32) -> Option<usize> {
    apic_ids().iter().position(|id| *id == apic_id)
}

/// The index of the vCPU that this is called on.
pub fn own_index() -> usize {
    index_of(own_apic_id()).expect("every CPU has joined")
}

/// As the guest knows it.
pub fn own_apic_id() -> u32 {
    Some(qemus_apic_id()).filter(|id| Some(*id) != stand_in()).unwrap_or(0)
}

fn stand_in() -> Option<u32> {
    LAYOUT.get()?.stand_in
}

/// Where the stand-in's socket starts in QEMU's list of possible CPUs, if there is one. It is the last.
pub fn first_hidden_slot() -> Option<u32> {
    let socket = __cpuid_count(LEAF_TOPOLOGY, 1);
    stand_in().map(|id| (id >> socket.eax) * socket.ebx)
}

fn qemus_apic_id() -> u32 {
    __cpuid_count(LEAF_TOPOLOGY, 0).edx
}

/// Selects an item of fw_cfg.
pub fn select(item: u16) {
    cpu::write_port(FW_CFG_SELECTOR, 2, item.into());
}

/// The next bytes of that item.
pub fn next<const N: usize>() -> [u8; N] {
    core::array::from_fn(|_| cpu::read_port(FW_CFG_DATA, 1) as u8)
}
