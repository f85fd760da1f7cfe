//! Guests on CPUs of their own: what L1 does for and against them, and the calls that only they need.

use super::{Explorer, Slot};
use crate::{Event, Guest, GuestCpu, L1, Operation, Party, Refusal, Registers, Vm, address, frame};
use snp_abi::message::{KeyRequest, MessageType, ReportRequest, ReportResponse};
use snp_abi::nested::{NestedCall, STUB_APIC_ID};
use snp_abi::secrets::{SecretsPage, Vmpck};
use snp_abi::svsm::CoreCall;
use snp_abi::vmsa::Vmsa;
use snp_abi::{PageSize, Vmpl};
use std::mem::offset_of;
use zerocopy::{FromZeros, IntoBytes, transmute};

/// The CPUs on which L1 makes no calls, and which it can therefore give away.
pub(super) const SPARE_CPUS: [u32; 2] = [2, 3];

/// The VMSA of L1's stub.
pub(super) const STUB: u64 = Vm::FREE + 2;

impl Explorer<'_, '_> {
    /// The CPUs that are bound to the slot's guest.
    pub(super) fn cpus_of(&self, slot: &Slot) -> Vec<u32> {
        let hardware = self.vm.hardware();
        let guest = hardware.referee.contexts.get(&frame(slot.guest.context)).copied().map(Party::Guest);
        SPARE_CPUS.into_iter().filter(|&cpu| guest.is_some() && hardware.bound_guest(cpu) == guest).collect()
    }

    pub(super) fn dedicate(&self, l1: L1<'_>, slot: &Slot) -> Result<(), Refusal> {
        let cpus = self.choices.pick(&[&[2, 3][..], &[3, 2], &[2, 3], &[2], &[3]]);
        slot.guest.dedicate(l1, cpus)?;
        self.eject(l1, cpus[0].into(), STUB, 1)
    }

    /// One step for a guest that has `cpus`.
    pub(super) fn use_dedicated(&self, l1: L1<'_>, slot: &Slot, cpus: &[u32]) -> Result<(), Refusal> {
        let cpu = self.choices.pick(cpus);
        match self.choices.below(16) {
            15 => {
                slot.guest.unbind(l1)?;
                self.eject(l1, cpu.into(), STUB, self.choices.pick(&[2, 3]))
            }
            14 => {
                let vmsa = self.slot().guest.page(self.choices.pick(&[Guest::VMSA, Guest::UNLAUNCHED]));
                self.vm.hardware().planes.put(cpu, self.choices.pick(&[Vmpl::Vmpl2, Vmpl::Vmpl3]), vmsa);
                Ok(())
            }
            _ => {
                self.enter_spare_cpu(l1, slot, cpu);
                Ok(())
            }
        }
    }

    fn eject(&self, l1: L1<'_>, apic_id: u64, stub: u64, plane: u64) -> Result<(), Refusal> {
        l1.eject(apic_id, stub, plane).inspect(|()| self.count(|tally| &mut tally.ejections))
    }

    /// The host enters VMPL0 there. Whenever that CPU is outside the lock, L1 may do something about the slot's guest.
    fn enter_spare_cpu(&self, l1: L1<'_>, slot: &Slot, apic_id: u32) {
        if self.is_in_spare_cpu.replace(true) {
            return;
        }
        let interfere = || {
            if l1.apic_id == 0 && self.choices.one_in(16) {
                let other = self.vm.cpu(1);
                let _ = match self.choices.below(4) {
                    0 => slot.guest.unbind(other),
                    1 => self.decommission(other, slot),
                    _ => self.stray_dedication(other, slot),
                };
            }
        };
        let hook = |event: Event<'_>| match event {
            Event::Run(cpu) => {
                self.count(|tally| &mut tally.dedicated_runs);
                if self.choices.one_in(2) {
                    self.guest_program(cpu);
                } else {
                    self.add_vcpu(cpu, &slot.guest);
                }
                interfere();
            }
            Event::Before(operation, _) => {
                if matches!(operation, Operation::ClearSvme | Operation::SetSvme | Operation::CreateAp) {
                    interfere();
                }
                (l1.hook)(event);
            }
        };
        let has_second = || {
            let hardware = self.vm.hardware();
            hardware.is_runnable(hardware.mapping[slot.guest.page(Guest::UNLAUNCHED) as usize])
        };
        let had_second = has_second();
        self.vm.cpu(apic_id).with(&hook).enter_svsm();
        self.tally.borrow_mut().dedicated_vcpus_created += u64::from(!had_second && has_second());
        self.is_in_spare_cpu.set(false);
    }

    /// The guest's next move toward a second vCPU.
    fn add_vcpu(&self, cpu: GuestCpu<'_>, guest: &Guest) {
        let area = guest.page(Guest::CALLING_AREA);
        let page = guest.page(Guest::UNLAUNCHED);
        if self.vm.hardware().referee.owners[area as usize] != cpu.party {
            return;
        }
        let vmsa = Vmsa { vmpl: cpu.vmpl as u8, ..Vmsa::at_reset() };
        if !cpu.write(address(page), &vmsa.as_bytes()[..0x800]) {
            return cpu.pvalidate(area, page, PageSize::Size4K, true);
        }
        let arguments = [address(page).0, address(area).0, self.any_apic_id(0)];
        cpu.call(area, Registers::core(CoreCall::CREATE_VCPU, arguments));
    }

    /// Mostly a spare CPU's. Of L1's two, only `own`.
    pub(super) fn any_apic_id(&self, own: u32) -> u64 {
        self.choices.pick(&[2, 3, 2, 3, own.into(), 4, STUB_APIC_ID.into(), 1 << 32 | 2])
    }

    /// L1's calls about CPUs, at any time and with any arguments.
    pub(super) fn stray_dedication(&self, l1: L1<'_>, slot: &Slot) -> Result<(), Refusal> {
        let apic_id = self.any_apic_id(l1.apic_id);
        match self.choices.below(8) {
            0..=2 => {
                let vmsas = [None, Some(Guest::VMSA), Some(Guest::UNLAUNCHED), Some(Guest::DATA)];
                slot.guest.bind(l1, apic_id, self.choices.pick(&vmsas))
            }
            3 => slot.guest.unbind(l1),
            4 | 5 => {
                let stub = self.choices.pick(&[STUB, STUB, self.page(), slot.guest.page(Guest::VMSA)]);
                self.eject(l1, apic_id, stub, self.choices.below(5))
            }
            6 => l1.create_stub(self.page()),
            _ => {
                self.enter_spare_cpu(l1, slot, self.choices.pick(&SPARE_CPUS));
                Ok(())
            }
        }
    }

    /// One of those calls as L1 would make it, for a guest to try.
    pub(super) fn call_of_l1(&self) -> Registers {
        let context = address(self.slot().guest.context).0;
        let cpu = self.choices.pick(&SPARE_CPUS).into();
        self.choices.pick(&[
            Registers::nested(NestedCall::EJECT, [cpu, address(STUB).0, 1]),
            Registers::nested(NestedCall::BIND_CPU, [context, 0, cpu]),
            Registers::nested(NestedCall::UNBIND_CPUS, [context, 0, 0]),
        ])
    }

    /// Writes a request to the guest's data page, and returns a GUEST_MESSAGE that may name `stray` instead.
    pub(super) fn plain_message(&self, cpu: GuestCpu<'_>, guest: &Guest, stray: u64) -> Registers {
        let page = address(guest.page(Guest::DATA));
        let vmpl = cpu.vmpl as u32;
        let kind = if self.choices.one_in(4) {
            cpu.write(page, &ReportRequest { report_data: mark(cpu), vmpl, ..ReportRequest::default() });
            MessageType::REPORT_REQUEST
        } else {
            cpu.write(page, &KeyRequest { vmpl, ..KeyRequest::default() });
            MessageType::KEY_REQUEST
        };
        let offset = offset_of!(SecretsPage, vmpck) + cpu.vmpl.index() * size_of::<Vmpck>();
        let key = address(guest.page(Guest::SECRETS)).0 + offset as u64;
        let mut arguments = [kind.0.into(), page.0, key];
        if let Some(argument) = arguments.get_mut(self.choices.below(8) as usize) {
            *argument = self.choices.pick(&[address(stray).0, self.argument()]);
        }
        Registers::nested(NestedCall::GUEST_MESSAGE, arguments)
    }

    /// If such a message has left a report, holds it against what memory really held at the launch.
    pub(super) fn check_plain_report(&self, cpu: GuestCpu<'_>, guest: &Guest) {
        let page = address(guest.page(Guest::DATA));
        let report = cpu.read::<ReportResponse>(page).map(|response| response.report);
        if let (Some(report), Party::Guest(number)) = (report, cpu.party)
            && report.report_data == mark(cpu)
            // L1 may have changed it there.
            && !self.vm.hardware().referee.guests[number].open.contains(&page.frame().number())
        {
            let measurement = self.vm.hardware().referee.guests[number].digest.0;
            assert_eq!((report.measurement, report.vmpl), (measurement, cpu.vmpl as u32));
            cpu.write(page, &ReportResponse::new_zeroed());
            self.count(|tally| &mut tally.plain_reports);
        }
    }
}

/// Report data that only this guest asks for.
fn mark(cpu: GuestCpu<'_>) -> [u8; 64] {
    transmute!([cpu.party.secret(); 8])
}
