//! `keyed` guests, whose pages leave the VM. Their launch and their end take the same calls as any guest's.

use super::{Explorer, Slot};
use crate::{KeyedGuest, L1, Refusal, address};
use snp_abi::firmware::{Command, GuestRequest, LaunchStart};

impl Slot {
    fn keyed(&self) -> KeyedGuest {
        KeyedGuest {
            context: self.guest.context,
            window: self.guest.base..self.guest.base + crate::Guest::PAGES,
        }
    }
}

impl Explorer<'_, '_> {
    pub(super) fn create(&self, l1: L1<'_>, slot: &Slot) -> Result<(), Refusal> {
        slot.is_keyed.set(self.vm.options.nested_snp && self.choices.one_in(3));
        if slot.is_keyed.get() { slot.keyed().create(l1) } else { slot.guest.create(l1) }
    }

    /// Now and then L1 asks for a migration agent or an incoming image.
    pub(super) fn start(&self, l1: L1<'_>, slot: &Slot) -> Result<(), Refusal> {
        if !self.choices.one_in(8) {
            return slot.guest.start(l1);
        }
        let migration_agent = address(self.slot().guest.context);
        let flags = self.choices.below(4) as u32;
        let usual = LaunchStart { policy: slot.guest.policy, ..slot.keyed().start_command() };
        l1.command(Command::LAUNCH_START, &LaunchStart { flags, migration_agent, ..usual })
    }

    pub(super) fn use_keyed(&self, l1: L1<'_>, slot: &Slot) -> Result<(), Refusal> {
        let guest = slot.keyed();
        let page = self.choices.pick(&[guest.window.start, guest.window.start + 1, 512, 513]);
        match self.choices.below(16) {
            0..=7 => guest.work_on(self.vm, page, self.size_for(page)),
            8 => drop(self.vm.hardware().outside.running.insert(page)),
            9..=11 => self.vm.hardware().outside.running.clear(),
            12 | 13 => {
                let [context, request, response] = [guest.context, l1.scratch(1), self.page()].map(address);
                l1.command(Command::GUEST_REQUEST, &GuestRequest { context, request, response })?;
            }
            14 => drop(l1.endorse(guest.context)?),
            _ => self.decommission(l1, slot)?,
        }
        Ok(())
    }
}
