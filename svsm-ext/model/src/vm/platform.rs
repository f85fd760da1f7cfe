//! The [`Platform`] that the SVSM runs on, with a hook before each of its operations.

use super::chip;
use crate::{GuestCpu, Party, Vm, address};
use rand_core::RngCore;
use rmp::SystemPage;
use snp_abi::cpuid::{CpuidFunction, CpuidPage};
use snp_abi::firmware::{Command, Status};
use snp_abi::ghcb::PageOperation;
use snp_abi::message::KeyRequest;
use snp_abi::nested_snp::Call;
use snp_abi::report::{AttestationReport, GuestPolicy};
use snp_abi::rmp::Adjustment;
use snp_abi::svsm::SvsmStatus;
use snp_abi::vmsa::{EFER_SVME, SevFeatures, Vmsa};
use snp_abi::{Frame, Gpa, PAGE_SIZE, PageSize, Permissions, Vmpl, cert_table};
use std::cell::Cell;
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
    /// These four happen outside the SVSM's lock, so a hook may make calls on another CPU.
    ClearSvme,
    SetSvme,
    CreateAp,
    AskAmdSp,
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
    vm: &'a Vm,
    apic_id: u32,
    /// The party that L1's call is about.
    subject: Party,
    hook: &'a dyn Fn(Event<'_>),
    /// Whose call the SVSM looks for: the owner of the vCPU that it stopped to do so.
    client: Cell<Option<Party>>,
    operations: Cell<u32>,
    turns: Cell<u32>,
}

impl<'a> Cpu<'a> {
    pub fn new(vm: &'a Vm, apic_id: u32, subject: Party, hook: &'a dyn Fn(Event<'_>)) -> Self {
        Self { vm, apic_id, subject, hook, client: None.into(), operations: 0.into(), turns: 0.into() }
    }

    /// Whose a new VMSA is.
    fn acting_for(&self) -> Party {
        self.client.get().filter(|&client| client != Party::L1).unwrap_or(self.subject)
    }

    /// Within L1's call the SVSM may stop anyone's vCPU.
    fn note_stop(&self, vmsa: Frame) {
        let hardware = self.vm.hardware();
        if let Some((_, owner)) = hardware.vmsa_at(vmsa)
            && self.client.get().is_none_or(|client| client != Party::L1 && client != owner)
        {
            hardware.check_client(self.apic_id, owner);
            self.client.set(Some(owner));
        }
    }

    fn create_ap(&self, apic_id: u32, vmsa: Frame, plane: Vmpl) -> Result<(), Unavailable> {
        assert!(
            apic_id < self.vm.options.cpus && plane != Vmpl::Vmpl0,
            "AP Creation for {apic_id} at {plane}"
        );
        self.before(Operation::CreateAp, vmsa);
        let planes = &mut self.vm.hardware().planes;
        (!planes.refuses).then(|| planes.put(apic_id, plane, vmsa.number())).ok_or(Unavailable)
    }

    fn before(&self, operation: Operation, frame: Frame) {
        let operations = self.operations.replace(self.operations.get() + 1);
        assert_ne!(operations, SPINNING, "the SVSM spins on CPU {}", self.apic_id);
        (self.hook)(Event::Before(operation, frame.number()));
    }

    fn ask_amd_sp(&self) -> Result<(), Unavailable> {
        self.before(Operation::AskAmdSp, crate::frame(0));
        self.vm.amd_sp_answers.load(Relaxed).then_some(()).ok_or(Unavailable)
    }
}

impl Platform for Cpu<'_> {
    fn apic_id(&self) -> u32 {
        self.apic_id
    }

    fn read(&self, address: Gpa, bytes: &mut [u8]) -> Result<(), Fault> {
        self.before(Operation::Read, address.frame());
        let mut hardware = self.vm.hardware();
        let page = hardware.access(address.frame(), Permissions::READ)?;
        bytes.copy_from_slice(&hardware.memory[page.0][address.page_offset()..][..bytes.len()]);
        Ok(())
    }

    fn write(&self, address: Gpa, bytes: &[u8]) -> Result<(), Fault> {
        self.before(Operation::Write, address.frame());
        let mut hardware = self.vm.hardware();
        let page = hardware.access(address.frame(), Permissions::WRITE)?;
        hardware.poke(page, address.page_offset(), bytes);
        if address.page_offset() + bytes.len() == PAGE_SIZE {
            hardware.check_pages(page.0..page.0 + 1);
        }
        Ok(())
    }

    fn zero(&self, frame: Frame, size: PageSize) -> Result<(), Fault> {
        self.before(Operation::Zero, frame);
        let mut hardware = self.vm.hardware();
        frame.span(size.pages()).try_for_each(|frame| hardware.zero(frame))
    }

    fn pvalidate(&self, frame: Frame, size: PageSize, validate: bool) -> Result<bool, RmpError> {
        self.before(Operation::Pvalidate, frame);
        let mut hardware = self.vm.hardware();
        hardware.instruction(frame, size, self.acting_for(), |rmp, page| {
            rmp.pvalidate(page, frame, size, validate)
        })
    }

    fn rmpadjust(&self, frame: Frame, size: PageSize, adjustment: Adjustment) -> Result<(), RmpError> {
        self.before(Operation::Rmpadjust, frame);
        self.vm.hardware().instruction(frame, size, self.acting_for(), |rmp, page| {
            rmp.rmpadjust(page, frame, size, Vmpl::Vmpl0, adjustment)
        })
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
        let mut hardware = self.vm.hardware();
        let page = hardware.access(vmsa, Permissions::READ)?;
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
        assert!(found.is_none_or(|found| found == vmpl), "{vmsa} is attached at another's VMPL");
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
        assert_eq!(
            (self.acting_for(), owner),
            (Party::L1, Party::L1),
            "only L1 ejects, and with its own VMSA"
        );
        assert_ne!((apic_id, plane), (self.apic_id, Vmpl::Vmpl1), "L1 ejects the vCPU that is calling");
        self.create_ap(apic_id, vmsa, plane)
    }

    fn run_guest(&self, vmpl: Vmpl) -> Result<(), Unavailable> {
        let vmsa = self.vm.hardware().planes.run(self.apic_id, vmpl);
        self.client.set(self.client.get().filter(|&client| client == Party::L1));
        if self.turns.replace(self.turns.get() + 1) >= Vm::TURNS {
            return Err(Unavailable);
        }
        match self.vm.enter(crate::frame(vmsa)).ok_or(Unavailable)? {
            // A stub goes straight back to VMPL0.
            stub if stub.party == Party::L1 => self.vm.hardware().rmp.leave_vmsa(stub.vmsa),
            cpu => (self.hook)(Event::Run(cpu)),
        }
        Ok(())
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
        let mut hardware = self.vm.hardware();
        let first = frame.number() as usize;
        let backing: Vec<SystemPage> = hardware.mapping[first..][..size.pages() as usize].into();
        for (frame, &page) in frame.span(size.pages()).zip(&backing) {
            let valid = hardware.rmp.entry(page).is_some_and(|entry| entry.validated);
            let cached =
                hardware.stale.contains_key(&page) || hardware.stale_translations.contains_key(&frame);
            assert!(!valid && !cached, "{frame} crosses the VM's border while it can be reached");
            assert!(!hardware.outside.assigned.contains_key(&frame.number()), "{frame} is a keyed guest's");
            hardware
                .assign(page, (to == PageOperation::PRIVATE && size == PageSize::Size4K).then_some(frame));
        }
        if to == PageOperation::PRIVATE && size == PageSize::Size2M {
            hardware.rmp.update(backing[0], size, Some(frame)).map_err(|_| Unavailable)?;
        }
        Ok(())
    }
}

impl NestedSnp for Cpu<'_> {
    fn update_rmp(&self, calls: &mut [Call]) -> Result<usize, Unavailable> {
        let outside = &mut self.vm.hardware().outside;
        let succeeds = |call: &mut Call| outside.call(call).map_err(|status| call.status = status.0).is_ok();
        Ok(calls.iter_mut().map(succeeds).take_while(|succeeded| *succeeded).count())
    }

    fn exchange_pages(&self) -> [Gpa; 2] {
        [2, 3].map(|page| address(self.vm.svsm_page() + page))
    }

    fn command(&self, command: Command, buffer: &[u8], out: [&mut [u8]; 2]) -> Result<Status, Unavailable> {
        self.vm.amd_sp_answers.load(Relaxed).then_some(()).ok_or(Unavailable)?;
        Ok(self.vm.hardware().outside.command(command, buffer, out).err().unwrap_or(Status::SUCCESS))
    }
}
