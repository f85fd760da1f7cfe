//! What L1 may do to a guest that allows debugging, and tries on any other.

use super::Explorer;
use crate::{Guest, L1, Refusal, Registers, address};
use snp_abi::firmware::{Command, DebugCommand};
use snp_abi::nested::NestedCall;

impl Explorer<'_, '_> {
    pub(super) fn confine(&self, l1: L1<'_>, guest: &Guest) -> Result<(), Refusal> {
        let page =
            self.choices.pick(&[guest.page(Guest::DATA), guest.page(self.choices.below(Guest::PAGES)), 512]);
        let [context, page, own] = [guest.context, page, l1.scratch(1)].map(address);
        match self.choices.below(8) {
            0..=3 => {
                let arguments =
                    [context.0, page.0 | self.choices.below(8), self.choices.pick(&[1, 1, 2, 512])];
                l1.call(Registers::nested(NestedCall::SET_ACCESS, arguments)).map(drop)
            }
            4 | 5 => guest.vcpu_call(
                l1,
                NestedCall::TRAP_VCPU,
                self.choices.pick(&[Guest::VMSA, Guest::UNLAUNCHED]),
            ),
            6 => l1.command(Command::DBG_DECRYPT, &DebugCommand { context, source: page, destination: own }),
            _ => l1.command(Command::DBG_ENCRYPT, &DebugCommand { context, source: own, destination: page }),
        }
    }
}
