//! What each exit becomes. Where SEV-ES hardware would raise #VC, L0 takes the exit and raises it.

use super::Vcpu;
use super::event::{GENERAL_PROTECTION, Trap, UNDEFINED_OPCODE};
use crate::hw::cpu;
use crate::hw::svm::{Vmcb, exit};
use emulator::abi::activity;
use emulator::abi::ending::Cause;
use snp_abi::ghcb::{ExitCode, MSR_GHCB};
use snp_abi::vmsa::{EFER_SVME, MSR_SEV_STATUS};
use snp_abi::{PAGE_SIZE, nested_run};
use x86_64::registers::model_specific::EferFlags;
use x86_64::registers::rflags::RFlags;

const MSR_EFER: u32 = 0xc000_0080;

/// The instructions that raise #VC under KVM.
const REFLECTED: [ExitCode; 7] = [
    ExitCode::RDPMC,
    ExitCode::CPUID,
    ExitCode::INVD,
    ExitCode::IOIO,
    ExitCode::WBINVD,
    ExitCode::MONITOR,
    ExitCode::MWAIT,
];

pub fn intercepting_vmcb() -> &'static mut Vmcb {
    // The MSRs that a VMSA holds: SYSENTER, PAT, SYSCALL, the segment bases and TSC_AUX.
    let free = [0x174..=0x176, 0x277..=0x277, 0xc000_0081..=0xc000_0084, 0xc000_0100..=0xc000_0103];
    let vmcb = Vmcb::new(free.into_iter().flatten());
    let own = [
        exit::UNDEFINED_OPCODE,
        exit::NMI,
        exit::INVLPGA,
        exit::SHUTDOWN,
        exit::VMRUN,
        exit::VIRTUAL_INTERRUPT,
    ];
    let partly_reflected = [ExitCode::MSR, ExitCode::VMMCALL];
    for code in own.into_iter().chain(exit::OTHER_SVM).chain(partly_reflected).chain(REFLECTED) {
        vmcb.control.intercept(code, true);
    }
    vmcb
}

impl Vcpu {
    pub(super) fn record_position(&mut self) {
        self.status.activity = activity::RUNNING;
        self.status.vmpl = self.vmpl as u32;
        self.status.rip = self.vmcb.state.rip;
    }

    /// Makes up the exit of the next instruction, if that is a VMGEXIT, a read of the GHCB MSR or a TLBSYNC. A real
    /// exit costs far more, since QEMU empties its caches on the way in and out.
    pub(super) fn foresee_exit(&mut self) -> bool {
        let state = &self.vmcb.state;
        let has_event = self.vmcb.control.event != 0;
        let steps = state.rflags & RFlags::TRAP_FLAG.bits() != 0;
        // Looking into the next page could raise a fault that the guest would never have had.
        let is_within_page = state.rip as usize % PAGE_SIZE <= PAGE_SIZE - 4;
        let names_ghcb = state.rcx as u32 == MSR_GHCB;
        if !(names_ghcb || self.flush_pending)
            || state.cpl != 0
            || !self.is_64_bit()
            || has_event
            || steps
            || !is_within_page
        {
            return false;
        }
        let code = match self.fetch() {
            Ok([0xf2 | 0xf3, 0x0f, 0x01, 0xd9]) => ExitCode::VMMCALL,
            Ok([0x0f, 0x32, ..]) if names_ghcb => ExitCode::MSR,
            Ok([0x0f, 0x01, 0xff, _]) => exit::UNDEFINED_OPCODE,
            _ => return false,
        };
        self.vmcb.control.exit_code = code.0;
        self.vmcb.control.exit_info1 = 0;
        true
    }

    pub(super) fn handle_exit(&mut self) {
        let code = ExitCode(self.vmcb.control.exit_code);
        self.record_position();
        self.status.last_exit = code.0;
        self.status.exits.add(code.0);
        self.vmcb.control.intercept(exit::HLT, true);
        self.resume_event();
        let idle_at = self.idle_at.take();
        let result = match code {
            exit::NMI => {
                cpu::acknowledge_nmi();
                self.poll_timer();
                idle_at.into_iter().for_each(|hlt| self.keep_halted(hlt));
                Ok(())
            }
            exit::HLT if self.nested.is_some() => {
                self.skip_instruction(1);
                Err(Trap::Exit { code, info: [0; 2] })
            }
            exit::HLT => {
                self.halt();
                Ok(())
            }
            exit::INTERRUPT => Err(Trap::Exit { code, info: [0; 2] }),
            // An interrupt window has opened. Or another of QEMU's threads has undone the end of a virtual
            // interrupt, which an exit ends again.
            exit::VIRTUAL_INTERRUPT => Ok(()),
            exit::CR8_WRITE => self.skip_cr8_write(),
            exit::UNDEFINED_OPCODE => self.snp_instruction(),
            exit::SHUTDOWN => Err(self.fatal(
                code,
                [0; 2],
                Cause::TripleFault,
                format_args!("the guest had a triple fault"),
            )),
            ExitCode::MSR => self.msr(),
            ExitCode::VMMCALL => self.vmgexit(),
            ExitCode::NESTED_PAGE_FAULT => self.nested_page_fault(),
            ExitCode::DR7_READ | ExitCode::DR7_WRITE => Err(Trap::Vc(code.0)),
            exit::VMRUN | exit::INVLPGA => Err(UNDEFINED_OPCODE),
            _ if exit::OTHER_SVM.contains(&code) => Err(UNDEFINED_OPCODE),
            _ if REFLECTED.contains(&code) => Err(Trap::Vc(code.0)),
            _ => {
                let reason = format_args!("the CPU refused the VMSA's state, with exit code {code}");
                Err(self.fatal(nested_run::exit::INVALID, [0; 2], Cause::BrokenRule, reason))
            }
        };
        if let Err(trap) = result {
            self.raise(trap);
        }
        self.meddle_after(code);
    }

    /// Serves the MSRs that hardware handles without the host.
    fn msr(&mut self) -> Result<(), Trap> {
        let state = &mut self.vmcb.state;
        let written =
            (self.vmcb.control.exit_info1 == 1).then_some(state.rdx << 32 | state.rax & 0xffff_ffff);
        let ghcb_msr = match self.nested {
            Some(_) => &mut self.block.ghcb_msr,
            None => &mut self.planes[self.current.index()].ghcb_msr,
        };
        let value = match (state.rcx as u32, written) {
            (MSR_GHCB, None) => Some(*ghcb_msr),
            (MSR_SEV_STATUS, None) => Some(state.sev_features.0 << 2 | 3),
            (MSR_EFER, None) => Some(state.efer),
            (MSR_GHCB, Some(value)) => {
                *ghcb_msr = value;
                self.amid_request = true;
                None
            }
            (MSR_SEV_STATUS, Some(_)) => return Err(GENERAL_PROTECTION),
            (MSR_EFER, Some(value)) => {
                state.efer = written_efer(state.efer, value).ok_or(GENERAL_PROTECTION)?;
                None
            }
            _ => return Err(Trap::Vc(ExitCode::MSR.0)),
        };
        if let Some(value) = value {
            state.rax = value & 0xffff_ffff;
            state.rdx = value >> 32;
        }
        self.skip_instruction(2);
        Ok(())
    }

    fn vmgexit(&mut self) -> Result<(), Trap> {
        if !matches!(self.fetch()?, [0xf2 | 0xf3]) {
            return Err(Trap::Vc(ExitCode::VMMCALL.0));
        }
        self.skip_instruction(4);
        self.amid_request = true;
        if self.nested.is_some() {
            return Err(Trap::Exit { code: nested_run::exit::VMGEXIT, info: [0; 2] });
        }
        self.serve_ghcb();
        Ok(())
    }
}

/// EFER after a write. An SEV-ES guest cannot clear SVME.
fn written_efer(old: u64, value: u64) -> Option<u64> {
    let writable =
        EferFlags::SYSTEM_CALL_EXTENSIONS | EferFlags::LONG_MODE_ENABLE | EferFlags::NO_EXECUTE_ENABLE;
    let kept = EFER_SVME | EferFlags::LONG_MODE_ACTIVE.bits();
    (value & !(writable.bits() | kept) == 0).then_some(old & kept | value & writable.bits())
}
