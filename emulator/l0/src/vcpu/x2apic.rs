//! The device plane's x2APIC, on top of QEMU's APIC. That stays in xAPIC mode, where it answers to the id that
//! [`crate::hw::topology`] gives it.

use super::Vcpu;
use super::apic::id_of;
use crate::hw::cpu::{self, APIC_BASE, GuestMsr};
use crate::hw::mmio;
use crate::hw::topology::{self, apic_ids, message_address, set_apic_id};
use crate::plane_apic::{DESTINATION_FORMAT, EXTENDED, SPURIOUS_AT_RESET, TO_SELF, may_change_base};
use hypervisor::apic::{
    BOOT_CPU, COMMAND, DIVIDE, END_OF_INTERRUPT, ID, IN_SERVICE, INITIAL_COUNT, LOGICAL_ID, LVT_ERROR,
    LVT_TIMER, MASKED, Message, REQUESTED, SELF_INTERRUPT, SPURIOUS, TASK_PRIORITY, logical_id,
};

const LVT_LINT0: u32 = 0x835;
/// The mode of an entry that passes on the PIC's interrupts.
const EXTERNAL: u32 = 0x700;

const SOFTWARE_ENABLED: u32 = 1 << 8;
const FLAT: u64 = 0xffff_ffff;
/// The vector and the delivery mode, which a message has in the same place as a command.
const MESSAGE: u32 = 0x7ff;

#[derive(Default)]
pub struct X2Apic {
    is_on: bool,
    last_command: u64,
}

fn address(msr: u32) -> u64 {
    APIC_BASE + u64::from(msr % 0x100) * 16
}

impl Vcpu {
    pub(super) fn read_apic_base(&self) -> Option<u64> {
        let flag = |set: bool, bit: u64| if set { bit } else { 0 };
        let real = GuestMsr::APIC_BASE.read()?;
        Some(real | flag(self.index == 0, BOOT_CPU) | flag(self.x2apic.is_on, EXTENDED))
    }

    /// `None` for a change of mode that the architecture forbids.
    pub(super) fn write_apic_base(&mut self, value: u64) -> Option<()> {
        may_change_base(self.read_apic_base()?, value).then_some(())?;
        GuestMsr::APIC_BASE.write(value & !EXTENDED)?;
        // QEMU has just put its own id back.
        set_apic_id(apic_ids()[self.index]);
        self.x2apic.is_on = value & EXTENDED != 0;
        if self.x2apic.is_on {
            // A device's logical destination has eight bits, which name the first ids of the first cluster.
            let bit = 1u8.checked_shl(apic_ids()[self.index]).unwrap_or(0);
            mmio::write(address(DESTINATION_FORMAT), 4, FLAT);
            mmio::write(address(LOGICAL_ID), 4, u64::from(bit) << 24);
        }
        Some(())
    }

    /// As much of an INIT as registers can do: requested vectors stay.
    pub(super) fn reset_device_apic(&mut self) {
        let write = |msr: u32, value: u32| mmio::write(address(msr), 4, value.into());
        (LVT_TIMER..=LVT_ERROR).for_each(|entry| write(entry, MASKED));
        if self.index == 0 {
            write(LVT_LINT0, EXTERNAL);
        }
        [INITIAL_COUNT, DIVIDE].into_iter().for_each(|msr| write(msr, 0));
        let count = |first: u32| -> u32 {
            (first..first + 8).map(|word| mmio::read(address(word), 4).count_ones()).sum()
        };
        (0..count(IN_SERVICE)).for_each(|_| write(END_OF_INTERRUPT, 0));
        // Only taking a request removes it. Those below 32 stay, since L0 would take them for exceptions.
        write(TASK_PRIORITY, 0x10);
        write(SPURIOUS, SPURIOUS_AT_RESET | SOFTWARE_ENABLED);
        for _ in 0..count(REQUESTED) {
            cpu::swallow_interrupt();
            write(END_OF_INTERRUPT, 0);
            // In place of an NMI that went with it.
            topology::kick(self.index);
        }
        write(TASK_PRIORITY, 0);
        write(SPURIOUS, SPURIOUS_AT_RESET);
        if !self.x2apic.is_on {
            write(DESTINATION_FORMAT, FLAT as u32);
            write(LOGICAL_ID, 0);
        }
        self.x2apic.last_command = 0;
    }

    /// Reads if `written` is `None`. The result is `None` if the access faults.
    pub(super) fn access_x2apic(&mut self, msr: u32, written: Option<u64>) -> Option<u64> {
        let id = id_of(self.index);
        match (msr, written) {
            _ if !self.x2apic.is_on => return None,
            (ID | LOGICAL_ID, Some(_)) | (DESTINATION_FORMAT, _) | (SELF_INTERRUPT, None) | (0x840.., _) => {
                return None;
            }
            (ID, None) => return Some(id.into()),
            (LOGICAL_ID, None) => return Some(logical_id(id).into()),
            (COMMAND, None) => return Some(self.x2apic.last_command),
            (_, None) => return Some(mmio::read(address(msr), 4)),
            (COMMAND, Some(command)) => {
                self.x2apic.last_command = command;
                self.send_from_device_plane(command);
            }
            (SELF_INTERRUPT, Some(vector)) => self.send_from_device_plane(TO_SELF | vector & 0xff),
            (_, Some(value)) => mmio::write(address(msr), 4, value),
        }
        Some(0)
    }

    /// Takes an x2APIC command.
    pub(super) fn send_from_device_plane(&self, command: u64) {
        let message = Message::from_command(command);
        if !message.is_ordinary() {
            return self.send_ipi(message);
        }
        for index in self.targets(message) {
            mmio::write(message_address(index), 4, (message.command & MESSAGE).into());
        }
    }
}
