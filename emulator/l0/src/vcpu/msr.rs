//! The MSRs that a guest asks the host for. As in KVM, an unknown one gives #GP.

use super::Vcpu;
use crate::hw::cpu::GuestMsr;
use crate::hw::launcher::boot_info;
use core::ops::RangeInclusive;
use core::time::Duration;
use hypervisor::apic;
use hypervisor::clock::{MSR_SYSTEM_TIME, MSR_WALL_CLOCK, wall_clock};
use hypervisor::ghcb::SharedMemory;
use snp_abi::Gpa;
use zerocopy::IntoBytes;

const MSR_TSC: u32 = 0x10;
const MSR_PARAVIRTUAL_EOI: u32 = 0x4b56_4d04;

const READ_ONLY: Option<u64> = None;
const ANY: Option<u64> = Some(u64::MAX);

/// MSRs that KVM knows and that have no effect here: their value, and the bits that a write may have.
const INERT: [(RangeInclusive<u32>, u64, Option<u64>); 17] = [
    (0x17..=0x17, 0, READ_ONLY),                            // PLATFORM_ID
    (0x3b..=0x3b, 0, ANY),                                  // TSC_ADJUST
    (0x8b..=0x8b, 0, ANY),                                  // The microcode's revision
    (0x1a0..=0x1a0, 0, ANY),                                // MISC_ENABLE
    (0x1d9..=0x1d9, 0, Some(0x3f)),                         // DEBUGCTL
    (0x1db..=0x1de, 0, READ_ONLY),                          // The last branch
    (MSR_WALL_CLOCK..=MSR_SYSTEM_TIME, 0, ANY),             // When read or turned off
    (0xc001_0000..=0xc001_0007, 0, ANY),                    // The first four performance counters
    (0xc001_0010..=0xc001_0010, 0, READ_ONLY),              // SYSCFG
    (0xc001_0015..=0xc001_0015, 1 << 24, Some(0x104_0148)), // HWCR: the TSC is constant
    (0xc001_001f..=0xc001_001f, 0, ANY),                    // NB_CFG
    (0xc001_0055..=0xc001_0055, 0, READ_ONLY),              // INT_PENDING_MSG
    (0xc001_0058..=0xc001_0058, 0, Some(0)),                // MMIO_CONF_BASE
    (0xc001_0112..=0xc001_0113, 0, READ_ONLY),              // TSEG
    (0xc001_0114..=0xc001_0114, 0, Some(0x1f)),             // VM_CR
    (0xc001_0117..=0xc001_0117, 0, Some(!0xfff)),           // VM_HSAVE_PA
    (0xc001_1029..=0xc001_1029, 0, Some(2)),                // DE_CFG
];

fn access_inert(msr: u32, written: Option<u64>) -> Option<u64> {
    let (_, value, writable) = INERT.iter().find(|(msrs, ..)| msrs.contains(&msr))?;
    written.is_none_or(|written| writable.is_some_and(|bits| written & !bits == 0)).then_some(*value)
}

impl Vcpu {
    /// Reads if `written` is `None`. The result is `None` if the access faults.
    pub(super) fn serve_msr_access(&mut self, msr: u32, written: Option<u64>) -> Option<u64> {
        let device_plane = self.is_device_plane();
        // KVM too ignores a page that it cannot write.
        let put = |place: u64, bytes: &[u8]| {
            self.write_shared(Gpa(place), bytes);
            Some(0)
        };
        match (msr, written) {
            _ if apic::MSRS.contains(&msr) && device_plane => self.access_x2apic(msr, written),
            _ if apic::MSRS.contains(&msr) => self.access_apic_msr(msr, written),
            (apic::MSR_BASE, None) if device_plane => self.read_apic_base(),
            (apic::MSR_BASE, None) => Some(self.plane().apic.base()),
            (apic::MSR_BASE, Some(value)) if device_plane => self.write_apic_base(value).map(|()| 0),
            (apic::MSR_BASE, Some(value)) => {
                self.plane().apic.set_base(value)?;
                self.publish_logical_id();
                Some(0)
            }
            (MSR_PARAVIRTUAL_EOI, None) => Some(self.plane().apic.quick_eoi),
            (MSR_PARAVIRTUAL_EOI, Some(value)) => {
                let is_memory = self.guest.memory.read().backing(Gpa(value).frame()).is_some();
                (value & 2 == 0 && (value & 1 == 0 || is_memory)).then_some(())?;
                self.plane().apic.quick_eoi = value;
                Some(0)
            }
            (MSR_TSC, Some(_)) => Some(0),
            (MSR_WALL_CLOCK, Some(place)) => {
                put(place, wall_clock(Duration::from_secs(boot_info().unix_seconds)).as_bytes())
            }
            (MSR_SYSTEM_TIME, Some(place)) if place & 1 == 1 => put(place - 1, self.guest.clock.as_bytes()),
            _ => match (GuestMsr::new(msr), written) {
                (Some(real), Some(value)) => real.write(value).map(|()| 0),
                (Some(real), None) => real.read(),
                (None, _) => access_inert(msr, written),
            },
        }
    }
}
