//! HLT and the AP reset hold, and how the CPU passes the time.

use super::Vcpu;
use super::scheduler::Wait;
use crate::hw::cpu;
use crate::hw::svm::{INTERRUPT_MASKING, exit};
use crate::peers;
use emulator::abi::activity;
use emulator::abi::ending::Cause;
use hypervisor::ghcb::{Server, SharedMemory};
use snp_abi::Gpa;
use snp_abi::ghcb::{Field, MsrCode};
use snp_abi::vmsa::EXIT_VMGEXIT;
use x86_64::registers::rflags::RFlags;
use zerocopy::IntoBytes;

impl Vcpu {
    /// Whether the loaded plane takes ordinary interrupts now.
    pub(super) fn is_interruptible(&self) -> bool {
        self.vmcb.state.rflags & RFlags::INTERRUPT_FLAG.bits() != 0 && !self.is_restricted()
    }

    pub(super) fn halt(&mut self) {
        let interruptible = self.is_interruptible();
        if interruptible && self.is_device_plane() {
            // Interrupts go straight to this plane, so it waits for them in the guest.
            self.vmcb.control.intercept(exit::HLT, false);
            self.idle_at = Some(self.vmcb.state.rip);
            self.status.activity = activity::IDLE;
            self.publish_exit(exit::HLT);
        } else {
            self.skip_instruction(1);
            self.unload(exit::HLT.0);
            self.plane().wait = Wait::Event { interruptible };
        }
    }

    /// L0's own NMI ends a HLT in the guest, which the guest must not notice.
    pub(super) fn keep_halted(&mut self, hlt: u64) {
        let past = self.vmcb.state.rip.wrapping_sub(hlt);
        if past <= 1 && self.vmcb.control.event == 0 && self.is_interruptible() {
            self.skip_instruction(1 - past);
            self.plane().wait = Wait::Event { interruptible: true };
        }
    }

    pub(super) fn hold(&mut self) {
        let interruptible = self.is_interruptible();
        self.unload(EXIT_VMGEXIT);
        self.plane().wait = Wait::Event { interruptible };
        self.plane().is_held = true;
    }

    /// Changes the result of the AP reset hold that the plane is about to return from.
    pub(super) fn report_sipi(&mut self) {
        let msr = self.plane().ghcb_msr;
        if MsrCode::of(msr) == MsrCode::GHCB_ADDRESS {
            self.write_shared(Gpa(msr + Field::ExitInfo2 as u64), 1u64.as_bytes());
        } else {
            self.plane().ghcb_msr = MsrCode::AP_RESET_HOLD_RESPONSE.with(1);
        }
    }

    /// Returns when the current plane's wait may have ended.
    pub(super) fn wait(&mut self) {
        if self.loaded.is_some() { self.doze() } else { self.sleep() }
    }

    /// Runs the device plane's HLT again. An interrupt now ends the run undelivered, so plane 0 can go first.
    fn doze(&mut self) {
        let next = self.vmcb.state.rip;
        self.vmcb.state.rip = next.wrapping_sub(1);
        self.watch_for_interrupt(true);
        self.status.activity = activity::IDLE;
        self.run_vmcb(true);
        self.watch_for_interrupt(false);
        self.vmcb.state.rip = next;
        self.vmcb.control.exit_event = 0;
        self.status.exits.add(self.vmcb.control.exit_code);
        if self.vmcb.control.exit_code == exit::NMI.0 {
            cpu::acknowledge_nmi();
        } else {
            self.plane().wait = Wait::Nothing;
        }
    }

    fn watch_for_interrupt(&mut self, on: bool) {
        let control = &mut self.vmcb.control;
        control.interrupt_control = if on { INTERRUPT_MASKING } else { 0 };
        control.intercept(exit::INTERRUPT, on);
        control.intercept(exit::HLT, !on);
    }

    fn sleep(&mut self) {
        if self.status.activity != activity::NOT_STARTED {
            self.status.activity = activity::HALTED;
        }
        if self.deadline().is_none() && peers::stop(self.index) {
            self.end(Cause::Halted, format_args!("every vCPU has halted, and nothing can wake one"));
        }
        cpu::sleep();
        self.poll_timer();
    }
}
