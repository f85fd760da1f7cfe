//! One plane's APIC as KVM has it: a [`LocalApic`], with the base MSR, the xAPIC mode and the software enable bit.

use crate::clock;
use core::time::Duration;
use hypervisor::apic::{
    BOOT_CPU, COMMAND, CURRENT_COUNT, ID, INITIAL_COUNT, LOGICAL_ID, LVT_ERROR, LVT_TIMER, LocalApic, MASKED,
    MSRS, Message, SELF_INTERRUPT, SPURIOUS, Signals,
};
use snp_abi::Gpa;

/// Bits of the base MSR.
pub const EXTENDED: u64 = 1 << 10;
const ENABLED: u64 = 1 << 11;
const RESERVED: u64 = !0 << emulator::abi::PHYSICAL_BITS | 0x2ff;

/// Registers that only the xAPIC has, numbered like the MSRs of the others.
pub const DESTINATION_FORMAT: u32 = 0x80e;
const COMMAND_HIGH: u32 = 0x831;

pub const SPURIOUS_AT_RESET: u32 = 0xff;
const SOFTWARE_ENABLED: u64 = 1 << 8;
/// A command's shorthand.
pub const TO_SELF: u64 = 1 << 18;

/// Whether the architecture allows this write to the base MSR.
pub fn may_change_base(old: u64, new: u64) -> bool {
    const X2APIC: u64 = ENABLED | EXTENDED;
    new & RESERVED == 0
        && !matches!((old & X2APIC, new & X2APIC), (_, EXTENDED) | (X2APIC, ENABLED) | (0, X2APIC))
}

/// The logical id that software gives an xAPIC.
#[derive(Clone, Copy)]
pub struct LogicalId {
    id: u8,
    is_flat: bool,
}

impl LogicalId {
    pub const AT_RESET: Self = Self { id: 0, is_flat: true };

    pub fn is_among(self, destination: u8) -> bool {
        let common = self.id & destination;
        if self.is_flat { common != 0 } else { self.id >> 4 == destination >> 4 && common & 0xf != 0 }
    }
}

/// What an access to a register comes to.
pub enum Effect {
    Value(u64),
    Send(Message),
    /// The timer has another deadline.
    Timer,
}

pub struct PlaneApic {
    pub local: LocalApic,
    id: u8,
    base: u64,
    command: u64,
    logical_id: LogicalId,
    /// The MSR of KVM's paravirtual EOI: the address of a flag, with bit 0 set while it is in use.
    pub quick_eoi: u64,
}

impl PlaneApic {
    pub fn new(id: u8, is_boot_cpu: bool) -> Self {
        let base = crate::hw::cpu::APIC_BASE | ENABLED | if is_boot_cpu { BOOT_CPU } else { 0 };
        Self {
            local: LocalApic::new(id),
            id,
            base,
            command: 0,
            logical_id: LogicalId::AT_RESET,
            quick_eoi: 0,
        }
    }

    /// An INIT, which leaves the mode and the doorbell page as they are.
    pub fn reset(&mut self) {
        let doorbell = self.local.doorbell;
        *self = Self { base: self.base, ..Self::new(self.id, false) };
        self.local.doorbell = doorbell;
    }

    pub fn base(&self) -> u64 {
        self.base
    }

    /// `None` is a #GP.
    pub fn set_base(&mut self, value: u64) -> Option<()> {
        may_change_base(self.base, value).then(|| self.base = value)
    }

    fn is_x2apic(&self) -> bool {
        self.base & EXTENDED != 0
    }

    fn is_software_enabled(&self) -> bool {
        self.local.read(SPURIOUS, Duration::ZERO).is_some_and(|value| value & SOFTWARE_ENABLED != 0)
    }

    /// `None` for an x2APIC, whose logical id follows from its id.
    pub fn logical_id(&self) -> Option<LogicalId> {
        (!self.is_x2apic()).then_some(self.logical_id)
    }

    pub fn quick_eoi_flag(&self) -> Option<Gpa> {
        (self.quick_eoi & 1 == 1).then(|| Gpa(self.quick_eoi - 1))
    }

    pub fn accept(&mut self, signals: Signals) {
        if self.base & ENABLED != 0 {
            self.local.accept(&if self.is_software_enabled() { signals } else { signals.without_vectors() });
        }
    }

    /// Whether it has an interrupt or NMI to deliver, whatever the plane's IF.
    pub fn has_event(&self) -> bool {
        self.local.deliverable().is_some() || self.local.has_nmi()
    }

    /// Whether it has a vector for the #HV doorbell.
    pub fn can_ring(&self) -> bool {
        self.local.can_ring() && self.local.deliverable().is_some()
    }

    /// Reads if `written` is `None`. The result is `None` if the access faults.
    pub fn access_msr(&mut self, msr: u32, written: Option<u64>) -> Option<Effect> {
        match (msr, written) {
            _ if !self.is_x2apic() => None,
            (COMMAND, None) => Some(Effect::Value(self.command)),
            (COMMAND, Some(command)) => {
                self.command = command;
                Some(Effect::Send(Message::from_command(command)))
            }
            (SELF_INTERRUPT, Some(vector)) => {
                (vector <= 0xff).then(|| Effect::Send(Message::from_command(TO_SELF | vector)))
            }
            (_, Some(value)) => self.write(msr, value.try_into().ok()?),
            (_, None) => self.read(msr).map(Effect::Value),
        }
    }

    /// The same at an offset in the xAPIC's page, where nothing faults.
    pub fn access_page(&mut self, offset: usize, written: Option<u64>) -> Effect {
        let register = MSRS.start() + offset as u32 / 16;
        match written {
            _ if self.base & (ENABLED | EXTENDED) != ENABLED => Effect::Value(u64::MAX),
            Some(value) if offset.is_multiple_of(16) => {
                self.write_xapic(register, value as u32).unwrap_or(Effect::Value(0))
            }
            Some(_) => Effect::Value(0),
            None => Effect::Value(self.read_xapic(register) >> (offset % 16 * 8).min(32)),
        }
    }

    fn read_xapic(&self, register: u32) -> u64 {
        match register {
            ID => u64::from(self.id) << 24,
            LOGICAL_ID => u64::from(self.logical_id.id) << 24,
            DESTINATION_FORMAT if self.logical_id.is_flat => 0xffff_ffff,
            DESTINATION_FORMAT => 0x0fff_ffff,
            COMMAND => self.command & 0xffff_ffff,
            COMMAND_HIGH => self.command >> 32,
            _ => self.read(register).unwrap_or(0),
        }
    }

    fn write_xapic(&mut self, register: u32, value: u32) -> Option<Effect> {
        match register {
            LOGICAL_ID => self.logical_id.id = (value >> 24) as u8,
            DESTINATION_FORMAT => self.logical_id.is_flat = value >> 28 == 0xf,
            COMMAND_HIGH => self.command = u64::from(value & 0xff00_0000) << 32 | self.command & 0xffff_ffff,
            COMMAND => {
                self.command = self.command & !0xffff_ffff | u64::from(value);
                let destination = (self.command >> 56) as u32;
                let destination = if destination == 0xff { u32::MAX } else { destination };
                return Some(Effect::Send(Message { command: value, destination }));
            }
            SELF_INTERRUPT => {}
            _ => return self.write(register, value),
        }
        None
    }

    /// The clock is a device, so only the timer's counts read it.
    fn read(&self, register: u32) -> Option<u64> {
        self.local.read(register, if register == CURRENT_COUNT { clock::now() } else { Duration::ZERO })
    }

    fn write(&mut self, register: u32, value: u32) -> Option<Effect> {
        if register == INITIAL_COUNT {
            return self.local.write(register, value, clock::now()).map(|()| Effect::Timer);
        }
        self.local.write(register, value, Duration::ZERO)?;
        if !self.is_software_enabled() {
            for entry in LVT_TIMER..=LVT_ERROR {
                self.local.write(entry, self.read(entry)? as u32 | MASKED, Duration::ZERO)?;
            }
        }
        Some(Effect::Value(0))
    }
}
