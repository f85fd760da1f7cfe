//! What running guests do.

use super::{Explorer, Slot};
use crate::{Channel, Guest, GuestCpu, L1, Party, Refusal, Registers, address, frame};
use snp_abi::message::MessageType;
use snp_abi::nested::NestedCall;
use snp_abi::report::GuestPolicy;
use snp_abi::svsm::CoreCall;
use snp_abi::vmsa::Vmsa;
use snp_abi::{Permissions, Vmpl};
use zerocopy::IntoBytes;

impl Explorer<'_, '_> {
    pub(super) fn use_guest(&self, l1: L1<'_>, slot: &Slot) -> Result<(), Refusal> {
        let guest = &slot.guest;
        if slot.is_keyed.get() {
            return self.use_keyed(l1, slot);
        }
        if guest.policy.contains(GuestPolicy::DEBUG) && self.choices.one_in(3) {
            return self.confine(l1, guest);
        }
        let cpus = self.cpus_of(slot);
        if !cpus.is_empty() && !self.choices.one_in(8) {
            return self.use_dedicated(l1, slot, &cpus);
        }
        if self.choices.one_in(12) {
            return self.dedicate(l1, slot);
        }
        if self.choices.one_in(16) {
            return self.converse(l1, slot);
        }
        let vmsa = if self.choices.one_in(8) { Guest::UNLAUNCHED } else { Guest::VMSA };
        if let Some(cpu) = guest.enter(self.vm, vmsa) {
            self.count(|tally| &mut tally.direct_entries);
            self.guest_program(cpu);
            let call = self.choices.pick(&[
                NestedCall::SERVE_VCPU,
                NestedCall::SERVE_VCPU,
                NestedCall::RELEASE_VCPU,
                NestedCall::END_RUN,
            ]);
            return guest.vcpu_call(l1, call, vmsa);
        }
        l1.write(address(l1.scratch(0)), &[0, u32::from(self.choices.byte()) * 17]);
        if self.choices.one_in(6) {
            return guest.vcpu_call(
                l1,
                self.choices.pick(&[NestedCall::ACQUIRE_VCPU, NestedCall::BEGIN_RUN]),
                vmsa,
            );
        }
        guest.run_vcpu(l1, vmsa, |cpu| {
            if l1.apic_id == 0 && self.choices.one_in(4) {
                self.count(|tally| &mut tally.calls_beside_a_running_guest);
                self.other_cpu();
            }
            self.guest_program(cpu);
        })
    }

    pub(super) fn guest_program(&self, cpu: GuestCpu<'_>) {
        self.count(|tally| &mut tally.guest_runs);
        let is_mine = |page: u64| self.vm.hardware().referee.owners.get(page as usize) == Some(&cpu.party);
        let Some(slot) = self.slots.iter().find(|slot| is_mine(slot.guest.page(Guest::CALLING_AREA))) else {
            return;
        };
        let guest = &slot.guest;
        (guest.base..guest.base + Guest::PAGES).chain([512, 1023]).for_each(|page| cpu.work_on(page));
        self.check_plain_report(cpu, guest);

        let area = guest.page(Guest::CALLING_AREA);
        let page = match self.choices.below(4) {
            3 => self.page(),
            2 => self.choices.pick(&[512, guest.page(Guest::DATA)]),
            _ => guest.page(Guest::UNLAUNCHED + self.choices.below(2)),
        };
        let call = match self.choices.below(19) {
            0..=4 => return cpu.pvalidate(area, page, self.size_for(page), !self.choices.one_in(3)),
            5 => {
                cpu.share(page, Vmpl::Vmpl3, Permissions::all());
                return;
            }
            6..=8 => {
                let vmpl = if self.choices.one_in(4) { self.choices.below(4) as u8 } else { cpu.vmpl as u8 };
                if is_mine(page) {
                    cpu.write(address(page), &Vmsa { vmpl, ..Vmsa::at_reset() }.as_bytes()[..0x800]);
                }
                Registers::core(
                    CoreCall::CREATE_VCPU,
                    [address(page).0, address(area).0, self.any_apic_id(1)],
                )
            }
            9 => Registers::core(CoreCall::DELETE_VCPU, [address(page).0, 0, 0]),
            10 | 11 => {
                Registers::nested(NestedCall::HOST_CALL, [1, address(page).0, self.choices.below(256) * 17])
            }
            12 => {
                // A stray PVALIDATE may zero any page.
                cpu.forget(0..u64::MAX);
                self.stray_registers()
            }
            13 | 14 => self.plain_message(cpu, guest, page),
            15 => self.call_of_l1(),
            16 => self
                .choices
                .pick(&[self.query(), Registers::core(CoreCall::REMAP_CA, [address(area).0, 0, 0])]),
            _ => return,
        };
        cpu.call(area, call);
    }

    /// Sends a message, and holds any report against what memory really held at the launch.
    fn converse(&self, l1: L1<'_>, slot: &Slot) -> Result<(), Refusal> {
        let mut channel = slot.channel.take().map_or_else(|| Channel::open(&slot.guest, l1), Ok)?;
        let current =
            || self.vm.hardware().referee.contexts.get(&frame(slot.guest.context)).copied().map(Party::Guest);
        let party = current();
        let measurement = slot.guest.true_measurement(self.vm);
        let result = match self.choices.below(4) {
            0 => channel.clone().report(l1, [7; 64]).map(|report| {
                assert!(
                    current() != party || report.measurement == measurement,
                    "the report is of another image"
                );
                assert!(report.vmpl > 1 && l1.vouches_for(&report) != Ok(false));
                self.count(|tally| &mut tally.reports);
                channel.sequence += 2;
            }),
            _ => self.stray_message(l1, &mut channel),
        };
        slot.channel.set(Some(channel));
        result
    }

    /// Mostly zeros, as real requests are.
    fn stray_message(&self, l1: L1<'_>, channel: &mut Channel) -> Result<(), Refusal> {
        let mut payload = vec![0; self.choices.pick(&[0x60, 0x20, 0x70, 0, 3088, 4000])];
        for _ in 0..self.choices.below(6) {
            if let Some(byte) = payload.get_mut(self.choices.below(0x20) as usize * 4) {
                *byte = self.choices.byte() >> self.choices.below(8);
            }
        }
        let mut message = channel.seal(MessageType(self.choices.pick(&[1, 3, 5, 7, 17, 0])), &payload);
        if self.choices.one_in(4) {
            message.as_mut_bytes()[self.choices.below(0x80) as usize] ^= self.choices.byte();
        }
        channel.relay(l1, &message).map(drop)
    }
}
