//! L1's side of every call.

use super::platform::Cpu;
use crate::call::page_list;
use crate::{Event, Hardware, Operation, Party, Refusal, Registers, Success, Vm, address, frame};
use rmp::SystemPage;
use snp_abi::firmware::{Command, Status};
use snp_abi::keyed::{Endorsement, GuestKind};
use snp_abi::nested::NestedCall;
use snp_abi::svsm::{CoreCall, PvalidateEntry, SvsmStatus};
use snp_abi::vmsa::{EXIT_VMGEXIT, Vmsa};
use snp_abi::{Gpa, PageSize, Vmpl};
use std::cell::RefCell;
use std::mem::offset_of;
use std::ops::Range;
use svsm_ext::Next;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Each CPU's own pages.
pub(crate) const VMSA: u64 = 1;
pub(crate) const CALLING_AREA: u64 = 2;
const BUFFER: u64 = 3;
const SCRATCH: u64 = 4;

pub(crate) fn own_page(apic_id: u32, page: u64) -> u64 {
    u64::from(apic_id) * 8 + page
}

impl Hardware {
    /// What a vCPU's VMGEXIT leaves in its VMSA.
    pub(crate) fn exit_with(&mut self, vmsa: SystemPage, registers: Registers) {
        self.rmp.leave_vmsa(vmsa);
        self.referee.exits.insert(vmsa, registers);
        self.poke(vmsa, offset_of!(Vmsa, rax), &registers.rax);
        self.poke(vmsa, offset_of!(Vmsa, rcx), &[registers.rcx, registers.rdx]);
        self.poke(vmsa, offset_of!(Vmsa, r8), &registers.r8);
        self.poke(vmsa, offset_of!(Vmsa, guest_exit_code), &EXIT_VMGEXIT);
    }

    pub(crate) fn registers(&self, vmsa: SystemPage) -> Registers {
        let [rax, rcx, rdx, r8] =
            [offset_of!(Vmsa, rax), offset_of!(Vmsa, rcx), offset_of!(Vmsa, rdx), offset_of!(Vmsa, r8)]
                .map(|offset| self.peek(vmsa, offset));
        Registers { rax, rcx, rdx, r8 }
    }
}

/// One of L1's vCPUs.
#[derive(Clone, Copy)]
pub struct L1<'a> {
    /// The machine that it is in.
    pub vm: &'a Vm,
    /// The CPU on which the SVSM serves its calls.
    pub apic_id: u32,
    /// A page number.
    pub vmsa: u64,
    /// A page number.
    pub calling_area: u64,
    pub(crate) hook: &'a dyn Fn(Event<'_>),
}

impl<'a> L1<'a> {
    /// The same vCPU, with `hook` told of all that happens during its calls.
    pub fn with(self, hook: &'a dyn Fn(Event<'_>)) -> Self {
        Self { hook, ..self }
    }

    /// The page in which this CPU builds its requests.
    pub fn buffer(self) -> u64 {
        own_page(self.apic_id, BUFFER)
    }

    /// One of four more pages of this CPU's.
    pub fn scratch(self, index: u64) -> u64 {
        own_page(self.apic_id, SCRATCH + index)
    }

    /// Within one page. `None` if it faults.
    pub fn read<T: FromBytes>(self, address: Gpa) -> Option<T> {
        self.vm.hardware().read(Vmpl::Vmpl1, address)
    }

    /// Within one page. Returns whether it happened.
    pub fn write<T: IntoBytes + Immutable + ?Sized>(self, address: Gpa, value: &T) -> bool {
        self.vm.hardware().write(Vmpl::Vmpl1, address, value.as_bytes())
    }

    /// The host enters VMPL0 on this CPU.
    pub fn enter_svsm(self) -> Next {
        self.enter_for(&|| Party::L1)
    }

    fn enter_for(self, acting_for: &dyn Fn() -> Party) -> Next {
        let cpu = Cpu::new(self.vm, self.apic_id, acting_for, self.hook);
        let next = self.vm.svsm.get().unwrap().serve(&cpu);
        let hardware = self.vm.hardware();
        if next == Next::RunL1 {
            hardware.plane_to_run(self.apic_id, Vmpl::Vmpl1);
        }
        hardware.check();
        next
    }

    /// Makes a call once, whatever its status.
    pub fn call_once(self, registers: Registers) -> Result<Registers, Refusal> {
        let mut hardware = self.vm.hardware();
        let vmsa = hardware.backing(frame(self.vmsa)).filter(|&page| hardware.is_runnable(page));
        let vmsa = vmsa.filter(|_| hardware.write(Vmpl::Vmpl1, address(self.calling_area), &[1]));
        let vmsa = vmsa.ok_or(Refusal::Unanswered)?;
        // It runs, so L1 has told the host of it.
        hardware.planes.put(self.apic_id, Vmpl::Vmpl1, self.vmsa);
        hardware.exit_with(vmsa, registers);
        let opened = RefCell::new(hardware.open_call(registers));
        drop(hardware);

        // The call takes effect only after the SVSM has stopped this vCPU. Until then another CPU can make a guest, or run one.
        let hook = |event: Event<'_>| {
            let begins = matches!(event, Event::Before(Operation::ClearSvme, page) if page == self.vmsa);
            (self.hook)(event);
            if begins {
                self.vm.hardware().reopen_call(&mut opened.borrow_mut());
            }
        };
        let next = self.with(&hook).enter_for(&|| opened.borrow().acting_for());
        let opened = opened.into_inner();
        let mut hardware = self.vm.hardware();
        if next == Next::Idle || hardware.read(Vmpl::Vmpl1, address(self.calling_area)) != Some(0u8) {
            return Err(Refusal::Unanswered);
        }
        assert!(hardware.is_runnable(vmsa) || hardware.rmp.entry(vmsa).is_none_or(|entry| !entry.vmsa));
        let after = hardware.registers(vmsa);
        if let Some(command) = opened.command().filter(|_| (after.rax, after.rcx) == (0, 0)) {
            let is_keyed = hardware.referee.guest(opened.acting_for()).is_some_and(|guest| guest.keyed);
            self.vm.note(Success::Command { command, is_keyed });
        }
        hardware.close_call(opened, after);
        Ok(after)
    }

    /// Repeats a call while it is incomplete.
    pub fn call(self, mut registers: Registers) -> Result<Registers, Refusal> {
        loop {
            let after = self.call_once(registers)?;
            if after.status() != SvsmStatus::INCOMPLETE {
                return after.result();
            }
            registers = Registers { rax: registers.rax, ..after };
        }
    }

    /// Makes a core call whose argument is the address of `request`.
    pub fn call_with(self, call: CoreCall, request: &[u8]) -> Result<(), Refusal> {
        self.write(address(self.buffer()), request);
        self.call(Registers::core(call, [address(self.buffer()).0, 0, 0])).map(drop)
    }

    /// The core call, with a list of one page.
    pub fn pvalidate(self, page: u64, size: PageSize, validate: bool) -> Result<(), Refusal> {
        self.call_with(CoreCall::PVALIDATE, &page_list(&[PvalidateEntry::new(frame(page), size, validate)]))
    }

    /// Validates a range, 2 MiB at a time where it can.
    pub fn validate(self, pages: Range<u64>) -> Result<(), Refusal> {
        let huge = |page: u64| page >= 512 && pages.start <= page & !511 && (page | 511) < pages.end;
        let entry = |page| PvalidateEntry::new(frame(page), PageSize::from_bit(huge(page).into()), true);
        let entries: Vec<_> =
            pages.clone().filter(|&page| !huge(page) || page % 512 == 0).map(entry).collect();
        entries.chunks(511).try_for_each(|entries| self.call_with(CoreCall::PVALIDATE, &page_list(entries)))
    }

    /// Lends the SVSM a page, which counts as its secret from then on.
    pub fn deposit(self, page: u64, size: PageSize) -> Result<(), Refusal> {
        self.call_with(CoreCall::DEPOSIT_MEM, &page_list(&[PvalidateEntry::new(frame(page), size, false)]))?;
        self.vm.hardware().mark_as_the_svsms(frame(page));
        Ok(())
    }

    /// The pages that the SVSM gave back.
    pub fn withdraw(self) -> Result<Vec<u64>, Refusal> {
        self.call_with(CoreCall::WITHDRAW_MEM, &[])?;
        let list: [u64; 512] = self.read(address(self.buffer())).ok_or(Refusal::Unanswered)?;
        Ok(list[1..][..list[0] as usize].iter().map(|entry| entry >> 12).collect())
    }

    /// Writes `vmsa` to `page`, and has the SVSM make a vCPU of it.
    pub fn create_vcpu(self, page: u64, calling_area: u64, apic_id: u32, vmsa: &Vmsa) -> Result<(), Refusal> {
        self.write(address(page), vmsa);
        let arguments = [address(page).0, address(calling_area).0, apic_id.into()];
        self.call(Registers::core(CoreCall::CREATE_VCPU, arguments)).map(drop)
    }

    /// `page` is its VMSA.
    pub fn delete_vcpu(self, page: u64) -> Result<(), Refusal> {
        self.call(Registers::core(CoreCall::DELETE_VCPU, [address(page).0, 0, 0])).map(drop)
    }

    /// Runs a firmware command, with `buffer` in [`Self::buffer`] and 0 in R8.
    pub fn command<T: IntoBytes + Immutable + ?Sized>(
        self,
        command: Command,
        buffer: &T,
    ) -> Result<(), Refusal> {
        self.write(address(self.buffer()), buffer);
        self.run_command(command, 0)
    }

    /// GCTX_CREATE, with the kind.
    pub fn create(self, context: u64, kind: GuestKind) -> Result<(), Refusal> {
        self.write(address(self.buffer()), &address(context));
        self.run_command(Command::GCTX_CREATE, kind.0)
    }

    fn run_command(self, command: Command, r8: u64) -> Result<(), Refusal> {
        let arguments = [command.0.into(), address(self.buffer()).0, r8];
        match Status(self.call(Registers::nested(NestedCall::COMMAND, arguments))?.rcx as u32) {
            Status::SUCCESS => Ok(()),
            status => Err(Refusal::Firmware(status)),
        }
    }

    /// GIVE_MEMORY, for the guest whose context page has that number.
    pub fn give(self, context: u64, pages: Range<u64>) -> Result<(), Refusal> {
        self.page_call(NestedCall::GIVE_MEMORY, context, pages)
    }

    /// TAKE_MEMORY.
    pub fn take(self, pages: Range<u64>) -> Result<(), Refusal> {
        self.page_call(NestedCall::TAKE_MEMORY, 0, pages)
    }

    pub(crate) fn page_call(self, call: NestedCall, context: u64, pages: Range<u64>) -> Result<(), Refusal> {
        let arguments = [address(context).0, address(pages.start).0, pages.end - pages.start];
        self.call(Registers::nested(call, arguments)).map(drop)
    }

    /// ENDORSE, through scratch page 0.
    pub fn endorse(self, context: u64) -> Result<Endorsement, Refusal> {
        let out = address(self.scratch(0));
        self.call(Registers::nested(NestedCall::ENDORSE, [address(context).0, out.0, 0]))?;
        self.read(out).ok_or(Refusal::Unanswered)
    }
}
