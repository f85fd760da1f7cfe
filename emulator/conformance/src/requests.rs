//! The requests that the cases on planes and APICs are made of.

use crate::layout::{FREE, shared};
use crate::program::{Program, header};
use crate::step::Step;
use snp_abi::Vmpl;
use snp_abi::ghcb::{ApRequest, ExitCode, Field, MsrCode, REPLY_EXCEPTION, msr_run_vmpl};
use snp_abi::vmsa::SevFeatures;
use zerocopy::IntoBytes;

pub const APIC_BASE: u64 = 0x1b;
pub const APIC_PAGE: u64 = 0xfee0_0000;
/// Bits of the base MSR.
pub const BOOT_CPU: u64 = 0x100;
pub const XAPIC: u64 = 0x800;
pub const X2APIC: u64 = 0xc00;

/// The x2APIC's registers. The last two hold the vectors from 0x20 to 0x3f.
pub const TASK_PRIORITY: u64 = 0x808;
pub const END_OF_INTERRUPT: u64 = 0x80b;
pub const SPURIOUS: u64 = 0x80f;
pub const LVT_TIMER: u64 = 0x832;
pub const IN_SERVICE: u64 = 0x811;
pub const REQUESTED: u64 = 0x821;

/// Parts of an interrupt command.
pub const NMI: u64 = 0x400;
pub const INIT: u64 = 0x4500;
pub const SIPI: u64 = 0x600;
pub const TO_SELF: u64 = 1 << 18;

/// The exit code of HLT.
pub const HALTED: u64 = 0x78;
pub const RESET_HOLD: u64 = MsrCode::AP_RESET_HOLD_REQUEST.with(0);

/// With this bit in its doorbell page, VMPL0 gets events and no #HV.
pub const NO_FURTHER_SIGNAL: u64 = 0x8000;
pub const DOORBELL: u64 = FREE + 0x10_0000;

/// VMPL0 has Restricted Injection, as an SVSM does.
pub fn features_of(vmpl: Vmpl) -> SevFeatures {
    let mut features = SevFeatures::SNP_ACTIVE;
    features.set(SevFeatures::RESTRICTED_INJECTION, vmpl == Vmpl::Vmpl0);
    features
}

impl Program {
    /// Run VMPL, in the GHCB MSR.
    #[track_caller]
    pub fn run(&mut self, plane: Vmpl) -> &mut Step {
        self.msr_request(msr_run_vmpl(plane))
    }

    #[track_caller]
    pub(crate) fn ap_creation(
        &mut self,
        action: ApRequest,
        apic_id: u32,
        plane: Vmpl,
        vmsa: u64,
    ) -> &mut Step {
        let features = [(Field::Rax, features_of(plane).0)];
        self.request(ExitCode::AP_CREATION, [action.exit_info(apic_id, plane), vmsa], &features)
    }

    /// An AP Create that must be accepted.
    #[track_caller]
    pub fn create(&mut self, apic_id: u32, plane: Vmpl, vmsa: u64) {
        self.ap_creation(ApRequest::CREATE, apic_id, plane, vmsa);
        self.reply(Field::ExitInfo1).gives(0u64);
    }

    /// The step gives the lower half.
    #[track_caller]
    pub(crate) fn read_msr(&mut self, msr: u64) -> &mut Step {
        self.request(ExitCode::MSR, [0; 2], &[(Field::Rcx, msr)]);
        self.reply(Field::Rax)
    }

    #[track_caller]
    pub(crate) fn write_msr(&mut self, msr: u64, value: u64) -> &mut Step {
        let fields = [(Field::Rcx, msr), (Field::Rax, value & 0xffff_ffff), (Field::Rdx, value >> 32)];
        self.request(ExitCode::MSR, [1, 0], &fields)
    }

    #[track_caller]
    pub(crate) fn is_told_to_raise_gp(&mut self) {
        self.reply(Field::ExitInfo1).gives(REPLY_EXCEPTION);
        self.reply(Field::ExitInfo2).gives(0x8000_0b0du64);
    }

    /// Gives a device's register of four bytes.
    #[track_caller]
    pub fn read_register(&mut self, address: u64) -> &mut Step {
        self.raw_request(&header(ExitCode::MMIO_READ, [address, 4]), &[0; 8]);
        self.scratch()
    }

    /// Writes one.
    #[track_caller]
    pub fn write_register(&mut self, address: u64, value: u32) {
        self.raw_request(&header(ExitCode::MMIO_WRITE, [address, 4]), value.as_bytes());
    }

    #[track_caller]
    pub(crate) fn read_xapic(&mut self, offset: u64) -> &mut Step {
        self.read_register(APIC_PAGE + offset)
    }

    #[track_caller]
    pub(crate) fn write_xapic(&mut self, offset: u64, value: u32) {
        self.write_register(APIC_PAGE + offset, value);
    }

    /// Enough to send interrupts, and not to get any.
    #[track_caller]
    pub(crate) fn enter_x2apic_mode(&mut self) {
        self.write_msr(APIC_BASE, APIC_PAGE | X2APIC);
    }

    #[track_caller]
    pub(crate) fn enable_apic(&mut self) {
        self.enter_x2apic_mode();
        self.write_msr(SPURIOUS, 0x1ff);
    }

    #[track_caller]
    pub(crate) fn send(&mut self, apic_id: u64, command: u64) -> &mut Step {
        self.write_msr(0x830, apic_id << 32 | command)
    }

    /// `entry` is the vector, with any mode.
    #[track_caller]
    pub(crate) fn start_timer(&mut self, entry: u64, milliseconds: u64) {
        self.write_msr(0x83e, 0xb);
        self.write_msr(LVT_TIMER, entry);
        self.write_msr(0x838, milliseconds * 1_000_000);
    }

    /// Lets VMPL0 get interrupts, which it then finds at [`DOORBELL`].
    #[track_caller]
    pub(crate) fn listen(&mut self) {
        self.enable_apic();
        self.request(ExitCode::HV_DOORBELL, [1, DOORBELL], &[]);
        self.store(shared(DOORBELL), NO_FURTHER_SIGNAL);
    }

    #[track_caller]
    pub(crate) fn has_heard(&mut self, vector: u64) {
        self.load(shared(DOORBELL)).gives(NO_FURTHER_SIGNAL | vector);
    }
}
