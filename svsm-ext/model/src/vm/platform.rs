//! The [`Platform`] that the SVSM runs on, with a hook before each of its operations.

use super::chip;
use crate::hardware::Serving;
use crate::rules::{Rule, uphold};
use crate::{Answer, GuestCpu, Party, Success, Vm};
use rand_core::RngCore;
use rmp::{Rmp, SystemPage};
use snp_abi::cpuid::{CpuidFunction, CpuidPage};
use snp_abi::ghcb::PageOperation;
use snp_abi::message::KeyRequest;
use snp_abi::report::{AttestationReport, GuestPolicy};
use snp_abi::rmp::Adjustment;
use snp_abi::svsm::SvsmStatus;
use snp_abi::vmsa::{EFER_SVME, SevFeatures, Vmsa};
use snp_abi::{Frame, Gpa, PAGE_SIZE, PageSize, Permissions, Vmpl, cert_table};
use std::cell::Cell;
use std::hash::Hash;
use std::mem::offset_of;
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;
use svsm_ext::{Fault, NestedSnp, Platform, Programs, Request, RmpError, Service, Unavailable};
use zerocopy::IntoBytes;

/// The policy in the model's hardware reports.
pub const OUTER_POLICY: GuestPolicy = GuestPolicy(0x30000).union(GuestPolicy::SINGLE_SOCKET);

/// What follows the two entries of the host's certificate table.
pub const CERTIFICATES: [u8; 5000] = [0xce; _];

/// `guest_exit_code` after a physical interrupt.
const EXIT_INTERRUPT: u64 = 0x60;

/// Far more platform operations than any one entry into VMPL0 needs.
const SPINNING: u32 = 100_000;

/// Something that the SVSM asks of its platform.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the methods of `Platform`")]
pub enum Operation {
    Read,
    Write,
    Zero,
    Pvalidate,
    Rmpadjust,
    Flush,
    /// A page state change, or a request of nested SNP.
    AskHost,
    /// These five happen outside the SVSM's lock, so a hook may make calls on another CPU.
    ClearSvme,
    SetSvme,
    CreateAp,
    AskAmdSp,
    RunGuest,
}

impl Operation {
    /// Whether [`crate::Hardware::next_answer`] decides what comes of it.
    pub fn is_request(self) -> bool {
        matches!(self, Self::AskHost | Self::CreateAp | Self::AskAmdSp | Self::RunGuest)
    }

    /// Whether other CPUs can make calls meanwhile.
    pub fn is_unlocked(self) -> bool {
        matches!(self, Self::ClearSvme | Self::SetSvme | Self::CreateAp | Self::AskAmdSp | Self::RunGuest)
    }
}

/// What a hook is told during a call.
pub enum Event<'a> {
    /// The SVSM is about to do this, to the page with this number or else to page 0.
    Before(Operation, u64),
    /// The host has entered a nested guest, outside the SVSM's lock.
    Run(GuestCpu<'a>),
}

/// The SVSM's own CPUID page.
pub fn cpuid_page() -> CpuidPage {
    let function = |leaf, eax, ebx, ecx| CpuidFunction { leaf, eax, ebx, ecx, ..CpuidFunction::default() };
    let functions = [
        function(0, 0x10, 0x6874_7541, 0),
        function(1, 0xa0_0f11, 0, 0xff),
        function(0x8000_001f, 0x1b, 47, 0),
    ];
    let mut page = CpuidPage { count: functions.len() as u32, ..CpuidPage::default() };
    page.functions[..functions.len()].copy_from_slice(&functions);
    page
}

impl Vm {
    /// VMRUN. The VMSA stays busy until it makes a call or the SVSM waits for it.
    pub(crate) fn enter(&self, frame: Frame) -> Option<GuestCpu<'_>> {
        let mut hardware = self.hardware();
        let vmsa = hardware.backing(frame).filter(|&page| hardware.is_runnable(page))?;
        hardware.poke(vmsa, offset_of!(Vmsa, guest_exit_code), &EXIT_INTERRUPT);
        hardware.referee.exits.remove(&vmsa);
        let _ = hardware.rmp.enter_vmsa(vmsa, frame);
        Some(GuestCpu { vm: self, vmsa, vmpl: hardware.vmpl_of(vmsa), party: hardware.referee.vmsas[&vmsa] })
    }
}

/// A protocol of the linking SVSM's. It copies a word from RCX to RDX, and returns the call's number in R8.
pub const COPY_PROTOCOL: u32 = 3;

struct CopyWord;

impl Service for CopyWord {
    fn versions(&self) -> RangeInclusive<u32> {
        2..=4
    }

    fn call(&self, request: &mut Request<'_>) -> Result<(), SvsmStatus> {
        let [from, to, _] = request.registers.map(Gpa);
        let mut word = [0; 8];
        request.registers[2] = request.number.into();
        request.read(from, &mut word).and_then(|()| request.write(to, &word))
    }
}

/// One CPU at VMPL0, for one entry.
pub(crate) struct Cpu<'a> {
    pub(super) vm: &'a Vm,
    apic_id: u32,
    /// The party that L1's call is about.
    subject: &'a dyn Fn() -> Party,
    hook: &'a dyn Fn(Event<'_>),
    /// Whose call the SVSM looks for: the owner of the vCPU that it stopped to do so.
    client: Cell<Option<Party>>,
    /// L1's call, and within it or alone a guest's.
    serving: Cell<[Option<Serving>; 2]>,
    operations: Cell<u32>,
    turns: Cell<u32>,
}

impl<'a> Cpu<'a> {
    pub fn new(
        vm: &'a Vm,
        apic_id: u32,
        subject: &'a dyn Fn() -> Party,
        hook: &'a dyn Fn(Event<'_>),
    ) -> Self {
        Self {
            vm,
            apic_id,
            subject,
            hook,
            client: None.into(),
            serving: Cell::default(),
            operations: 0.into(),
            turns: 0.into(),
        }
    }

    /// Whose a new VMSA is.
    fn acting_for(&self) -> Party {
        self.client.get().filter(|&client| client != Party::L1).unwrap_or_else(self.subject)
    }

    fn serving(&self) -> Option<Serving> {
        let [l1, guest] = self.serving.get();
        guest.or(l1)
    }

    fn set_serving(&self, caller: Party, call: Option<Serving>) {
        let mut calls = self.serving.get();
        calls[usize::from(caller != Party::L1)] = call;
        self.serving.set(calls);
    }

    /// Passes a result on to the SVSM, through the transcript.
    pub(super) fn tell<T: Hash, E>(&self, result: Result<T, E>) -> Result<T, E> {
        self.vm.hardware().transcribe(result.as_ref().ok());
        result
    }

    /// The same for an instruction, whose failures differ.
    fn tell_status<T: Hash>(&self, result: Result<T, RmpError>) -> Result<T, RmpError> {
        if let Err(RmpError::Status(status)) = result {
            self.vm.hardware().transcribe(status);
        }
        self.tell(result)
    }

    /// The page that a load or a store reaches.
    fn reach(&self, frame: Frame, access: Permissions) -> Result<SystemPage, Fault> {
        let page = self.vm.hardware().access(frame, access);
        self.tell(page.map(drop)).and(page)
    }

    fn before_change(&self, operation: Operation, frame: Frame) {
        self.before(operation, frame);
        self.vm.hardware().check_change(self.serving(), frame);
    }

    pub(super) fn ask(&self, operation: Operation, frame: Frame) -> Answer {
        self.before(operation, frame);
        self.vm.hardware().take_answer()
    }

    /// Within L1's call the SVSM may stop anyone's vCPU.
    fn note_stop(&self, vmsa: Frame) {
        let hardware = self.vm.hardware();
        if let Some(owner) = hardware.caller_at(vmsa)
            && self.client.get().is_none_or(|client| client != Party::L1 && client != owner)
        {
            hardware.check_client(self.apic_id, owner);
            self.client.set(Some(owner));
        }
    }

    fn create_ap(&self, apic_id: u32, vmsa: Frame, plane: Vmpl) -> Result<(), Unavailable> {
        let exists = apic_id < self.vm.options.cpus && plane != Vmpl::Vmpl0;
        uphold!(Rule::CallersOwn, exists, "AP Creation for {apic_id} at {plane}");
        let answer = self.ask(Operation::CreateAp, vmsa);
        let answer = if self.vm.hardware().planes.refuses { Answer::Refuse } else { answer };
        if answer.acts() {
            self.vm.hardware().planes.put(apic_id, plane, vmsa.number());
        }
        self.tell(answer.says())
    }

    fn before(&self, operation: Operation, frame: Frame) {
        let operations = self.operations.replace(self.operations.get() + 1);
        uphold!(Rule::NothingStops, operations != SPINNING, "the SVSM spins on CPU {}", self.apic_id);
        (self.hook)(Event::Before(operation, frame.number()));
    }

    pub(super) fn reaches_amd_sp(&self) -> Result<(), Unavailable> {
        self.vm.amd_sp_answers.load(Relaxed).then_some(()).ok_or(Unavailable)
    }

    /// The messages are authenticated, so all that the host can do is to lose one.
    fn ask_amd_sp(&self) -> Result<(), Unavailable> {
        let is_relayed = self.ask(Operation::AskAmdSp, crate::frame(0)) == Answer::Obey;
        self.tell(if is_relayed { self.reaches_amd_sp() } else { Err(Unavailable) })
    }
}

impl Platform for Cpu<'_> {
    fn apic_id(&self) -> u32 {
        self.apic_id
    }

    fn read(&self, address: Gpa, bytes: &mut [u8]) -> Result<(), Fault> {
        self.before(Operation::Read, address.frame());
        let page = self.reach(address.frame(), Permissions::READ)?;
        let mut hardware = self.vm.hardware();
        bytes.copy_from_slice(&hardware.memory[page.0][address.page_offset()..][..bytes.len()]);
        hardware.transcribe(&*bytes);
        if let Some(call) = hardware.note_read(self.serving(), page, address, bytes.len()) {
            self.set_serving(call.caller, Some(call));
        }
        Ok(())
    }

    fn write(&self, address: Gpa, bytes: &[u8]) -> Result<(), Fault> {
        self.before(Operation::Write, address.frame());
        let page = self.reach(address.frame(), Permissions::WRITE)?;
        let mut hardware = self.vm.hardware();
        if let Some((call, has_succeeded)) = hardware.note_write(self.serving(), page, address, bytes) {
            self.set_serving(call.caller, None);
            if has_succeeded {
                self.vm.note(Success::Call { rax: call.registers.rax, by_guest: call.caller != Party::L1 });
            }
        }
        hardware.poke(page, address.page_offset(), bytes);
        if address.page_offset() + bytes.len() == PAGE_SIZE {
            hardware.check_pages(page.0..page.0 + 1);
        }
        Ok(())
    }

    fn zero(&self, frame: Frame, size: PageSize) -> Result<(), Fault> {
        self.before_change(Operation::Zero, frame);
        let mut hardware = self.vm.hardware();
        let result = frame.span(size.pages()).try_for_each(|frame| hardware.zero(frame));
        drop(hardware);
        self.tell(result)
    }

    fn pvalidate(&self, frame: Frame, size: PageSize, validate: bool) -> Result<bool, RmpError> {
        self.before_change(Operation::Pvalidate, frame);
        let run = |rmp: &mut Rmp, page| rmp.pvalidate(page, frame, size, validate);
        let result = self.vm.hardware().instruction(frame, size, self.acting_for(), run);
        self.tell_status(result)
    }

    fn rmpadjust(&self, frame: Frame, size: PageSize, adjustment: Adjustment) -> Result<(), RmpError> {
        self.before_change(Operation::Rmpadjust, frame);
        let run = |rmp: &mut Rmp, page| rmp.rmpadjust(page, frame, size, Vmpl::Vmpl0, adjustment);
        let result = self.vm.hardware().instruction(frame, size, self.acting_for(), run);
        self.tell_status(result)
    }

    fn flush(&self) {
        self.before(Operation::Flush, crate::frame(0));
        self.vm.hardware().flush();
    }

    fn set_svme(&self, vmsa: Frame, enabled: bool) -> Result<(), Fault> {
        if !enabled {
            self.note_stop(vmsa);
        }
        self.before(if enabled { Operation::SetSvme } else { Operation::ClearSvme }, vmsa);
        let page = self.reach(vmsa, Permissions::READ)?;
        let mut hardware = self.vm.hardware();
        // The write waits until the host lets the vCPU exit.
        hardware.rmp.leave_vmsa(page);
        let efer: u64 = hardware.peek(page, offset_of!(Vmsa, efer));
        hardware.poke(
            page,
            offset_of!(Vmsa, efer),
            &if enabled { efer | EFER_SVME } else { efer & !EFER_SVME },
        );
        if enabled && hardware.vmpl_of(page) != Vmpl::Vmpl1 {
            hardware.check();
        }
        Ok(())
    }

    fn attach_vmsa(&self, vmsa: Frame, vmpl: Vmpl, _: SevFeatures) -> Result<(), Unavailable> {
        let hardware = self.vm.hardware();
        let found = hardware.vmsa_at(vmsa).map(|(page, _)| hardware.vmpl_of(page));
        drop(hardware);
        uphold!(
            Rule::CallersOwn,
            found.is_none_or(|found| found == vmpl),
            "{vmsa} is attached at another's VMPL"
        );
        self.create_ap(self.apic_id, vmsa, vmpl)
    }

    fn replace_vmsa(
        &self,
        apic_id: u32,
        vmsa: Frame,
        plane: Vmpl,
        _: SevFeatures,
    ) -> Result<(), Unavailable> {
        let owner = self.vm.hardware().vmsa_at(vmsa).map_or(Party::L1, |(_, owner)| owner);
        let is_l1s = (self.acting_for(), owner) == (Party::L1, Party::L1);
        uphold!(Rule::CallersOwn, is_l1s, "only L1 ejects, and with its own VMSA");
        let is_caller = (apic_id, plane) == (self.apic_id, Vmpl::Vmpl1);
        uphold!(Rule::CallersOwn, !is_caller, "L1 ejects the vCPU that is calling");
        self.create_ap(apic_id, vmsa, plane)
    }

    fn run_guest(&self, vmpl: Vmpl) -> Result<(), Unavailable> {
        let answer = self.ask(Operation::RunGuest, crate::frame(0));
        let vmsa = self.vm.hardware().plane_to_run(self.apic_id, vmpl);
        self.client.set(self.client.get().filter(|&client| client == Party::L1));
        self.set_serving(Party::Guest(0), None);
        if self.turns.replace(self.turns.get() + 1) >= self.vm.options.turns {
            return Err(Unavailable);
        }
        match vmsa.filter(|_| answer.acts()).and_then(|vmsa| self.vm.enter(crate::frame(vmsa))) {
            None if answer != Answer::Pretend => return self.tell(Err(Unavailable)),
            None => {}
            // A stub goes straight back to VMPL0.
            Some(stub) if stub.party == Party::L1 => self.vm.hardware().rmp.leave_vmsa(stub.vmsa),
            Some(cpu) => (self.hook)(Event::Run(cpu)),
        }
        self.tell(answer.says())
    }

    fn random(&self, bytes: &mut [u8]) -> Result<(), Unavailable> {
        self.vm.random.lock().unwrap().fill_bytes(bytes);
        Ok(())
    }

    fn report(
        &self,
        report_data: &[u8; 64],
        certificates: &mut [u8],
    ) -> Result<AttestationReport, Unavailable> {
        self.ask_amd_sp()?;
        if !certificates.is_empty() {
            let entry =
                cert_table::Entry { guid: cert_table::VCEK, offset: 48, length: CERTIFICATES.len() as u32 };
            entry.write_to_prefix(certificates).unwrap();
            CERTIFICATES.write_to_prefix(&mut certificates[48..]).unwrap();
        }
        Ok(AttestationReport { report_data: *report_data, ..chip::report(&self.vm.options) })
    }

    fn nested_snp(&self) -> Option<&dyn NestedSnp> {
        self.vm.options.nested_snp.then_some(self)
    }

    fn programs(&self) -> Option<&dyn Programs> {
        self.vm.options.programs.as_ref().map(|replies| replies as _)
    }

    fn service(&self, protocol: u32) -> Option<&dyn Service> {
        (protocol == COPY_PROTOCOL).then_some(&CopyWord)
    }

    fn derived_key(&self, request: &KeyRequest) -> Result<[u8; 32], Unavailable> {
        self.ask_amd_sp()?;
        chip::derived_key(&chip::report(&self.vm.options), request).ok_or(Unavailable)
    }

    fn change_page_state(&self, frame: Frame, size: PageSize, to: PageOperation) -> Result<(), Unavailable> {
        self.before(Operation::AskHost, frame);
        let result = self.vm.hardware().change_page_state(frame, size, to);
        self.tell(result)
    }
}
