//! How the events of a plane's APIC get into the guest, and how a paravirtual EOI comes back.

use super::Vcpu;
use crate::hw::svm::{UNCONDITIONAL, VIRTUAL_INTERRUPT, exit};
use crate::hw::topology;
use hypervisor::event::{HV, NMI, VALID};
use hypervisor::ghcb::{Server, SharedMemory, ring_doorbell};
use snp_abi::ghcb::Doorbell;
use snp_abi::{Frame, Gpa};
use zerocopy::IntoBytes;

impl Vcpu {
    pub(super) fn inject_interrupts(&mut self) {
        let is_restricted = self.is_restricted();
        let apic = &self.planes[self.current.index()].apic;
        let ignores_flags = apic.local.has_nmi() || apic.can_ring();
        if self.vmcb.control.event & VALID != 0 {
            if ignores_flags {
                // The NMI brings the CPU back as soon as that event is delivered.
                topology::kick(self.index);
            }
        } else if !is_restricted {
            self.inject_directly();
        } else if ignores_flags {
            match self.ring() {
                Ok(true) => self.vmcb.control.event = HV,
                Ok(false) => {}
                Err(page) => self.fail(format_args!("the #HV doorbell page at {page} is not shared memory")),
            }
        }
        let is_waiting = !is_restricted && self.plane().apic.local.deliverable().is_some();
        self.ask_for_window(is_waiting);
    }

    fn inject_directly(&mut self) {
        let is_open = self.is_interruptible() && self.vmcb.control.interrupt_state & 1 == 0;
        let apic = &mut self.planes[self.current.index()].apic.local;
        if apic.take_nmi() {
            self.vmcb.control.event = NMI;
        } else if is_open && let Some(vector) = apic.offer() {
            apic.settle(vector, true);
            self.vmcb.control.event = VALID | u64::from(vector);
        }
    }

    /// Returns whether the plane is due a #HV. The error is a page that is no longer shared.
    fn ring(&mut self) -> Result<bool, Frame> {
        let apic = &mut self.plane().apic.local;
        let has_nmi = apic.take_nmi();
        // The flag in the page is all that holds back the next NMI.
        apic.end_nmi();
        let mut is_due = false;
        if let Some(page) = apic.doorbell.filter(|_| has_nmi) {
            let old: Doorbell = self.read_shared(page.start()).ok_or(page)?;
            self.write_shared(page.start(), (old | Doorbell::NMI | Doorbell::NO_FURTHER_SIGNAL).as_bytes());
            is_due = !old.contains(Doorbell::NO_FURTHER_SIGNAL);
        }
        if self.plane().apic.can_ring() {
            is_due |= ring_doorbell(self)?;
        }
        Ok(is_due)
    }

    /// A virtual interrupt is intercepted, so it ends the run as soon as the guest could take one.
    fn ask_for_window(&mut self, on: bool) {
        const WINDOW: u64 = VIRTUAL_INTERRUPT | UNCONDITIONAL;
        let control = &mut self.vmcb.control;
        control.interrupt_control = control.interrupt_control & !WINDOW | if on { WINDOW } else { 0 };
        control.intercept(exit::CR8_WRITE, on);
    }

    /// While nothing waits for an EOI, the guest may clear a flag instead of making one. Returns that flag.
    pub(super) fn offer_quick_eoi(&self) -> Option<Gpa> {
        let apic = &self.planes[self.current.index()].apic;
        let flag = apic.quick_eoi_flag().filter(|_| apic.local.serves_lone_interrupt())?;
        self.write_shared(flag, &[1]).map(|()| flag)
    }

    /// The offer lasts for one run.
    pub(super) fn collect_quick_eoi(&mut self, flag: Gpa) {
        if self.read_shared::<u8>(flag).is_some_and(|byte| byte & 1 == 0) {
            self.plane().apic.local.end_interrupt();
        } else {
            self.write_shared(flag, &[0]);
        }
    }
}
