//! Which of a vCPU's planes runs, by the rules of KVM with planes. docs/internals/emulator.md lists them.

use super::Vcpu;
use super::apic::id_of;
use crate::cpuid::cpuid;
use crate::hw::svm::exit::INTERRUPT;
use crate::peers::{self, Replacement};
use crate::place::Place;
use crate::plane_apic::PlaneApic;
use core::mem::{replace, take};
use hypervisor::apic::BOOT_CPU;
use hypervisor::ghcb::sev_info;
use snp_abi::vmsa::EXIT_VMGEXIT;
use snp_abi::{Frame, Vmpl};

/// What keeps a plane from going on. It keeps its turn meanwhile.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Nothing,
    /// HLT or an AP reset hold. An ordinary interrupt ends only one that is `interruptible`.
    Event {
        interruptible: bool,
    },
    /// It was never started.
    Init,
    Sipi,
}

/// What the host keeps for each VMPL of a vCPU.
pub struct Plane {
    pub vmsa: Option<Place>,
    /// Whether it competes for the vCPU.
    is_runnable: bool,
    pub wait: Wait,
    /// Whether it left the guest by an AP reset hold.
    pub is_held: bool,
    /// These three wait until the plane is the current one.
    replacement: Option<Replacement>,
    init: bool,
    startup: bool,
    had_sipi: bool,
    pub ghcb_msr: u64,
    pub ghcb: Option<Frame>,
    pub apic: PlaneApic,
}

impl Plane {
    pub fn at_launch(index: usize, vmsa: Option<Place>) -> [Self; 4] {
        Vmpl::ALL.map(|vmpl| Self {
            vmsa: vmsa.filter(|_| vmpl == Vmpl::Vmpl0),
            is_runnable: vmpl == Vmpl::Vmpl0,
            wait: if index == 0 { Wait::Nothing } else { Wait::Init },
            is_held: false,
            replacement: None,
            init: false,
            startup: false,
            had_sipi: false,
            ghcb_msr: sev_info(cpuid),
            ghcb: None,
            apic: PlaneApic::new(id_of(index), index == 0),
        })
    }

    fn wake(&mut self) {
        if matches!(self.wait, Wait::Event { .. }) {
            self.wait = Wait::Nothing;
        }
    }

    /// Whether its own APIC has an event that ends its wait.
    fn is_called(&self) -> bool {
        let is_interruptible = self.wait == Wait::Event { interruptible: true };
        self.apic.local.has_nmi() || self.apic.can_ring() || (is_interruptible && self.apic.has_event())
    }
}

impl Vcpu {
    pub(super) fn read_mail(&mut self) {
        let Some(mail) = peers::take_mail(self.index) else { return };
        for (plane, letter) in self.planes.iter_mut().zip(&mail) {
            plane.replacement = letter.replacement.or(plane.replacement);
            plane.init |= letter.signals.init;
            plane.startup = letter.signals.startup || (plane.startup && !letter.signals.init);
            plane.apic.accept(letter.signals);
        }
        if mail.iter().any(|letter| letter.wakes) {
            self.plane().wake();
        }
    }

    /// Run VMPL. A lower plane that was preempted earlier goes before the one that is asked for.
    pub(super) fn yield_to(&mut self, vmpl: Vmpl) {
        // An AP Creation that came first must not undo this.
        self.read_mail();
        let target = &mut self.planes[vmpl.index()];
        target.is_runnable = true;
        target.wait = Wait::Nothing;
        if let Some(replacement) = &mut target.replacement {
            replacement.is_ready = true;
        }
        self.plane().is_runnable = false;
        self.unload(EXIT_VMGEXIT);
    }

    /// Chooses the current plane, and returns whether it can go on.
    pub(super) fn schedule(&mut self) -> bool {
        loop {
            self.turn_to_lowest();
            self.restart_if_asked();
            let plane = self.plane();
            if plane.is_called() {
                plane.wake();
            }
            // KVM looks for plane 0's events on its way into the guest, so not while a plane waits.
            if plane.wait != Wait::Nothing {
                return false;
            }
            if self.current == Vmpl::Vmpl0 || !self.planes[0].apic.has_event() {
                return true;
            }
            self.preempt();
        }
    }

    /// Has plane 0 go first. The current plane stays runnable.
    pub(super) fn preempt(&mut self) {
        self.planes[0].is_runnable = true;
    }

    fn turn_to_lowest(&mut self) {
        let mut runnable = Vmpl::ALL.into_iter().filter(|vmpl| self.planes[vmpl.index()].is_runnable);
        let lowest = runnable.next().unwrap_or(Vmpl::Vmpl0);
        self.planes[lowest.index()].is_runnable = true;
        if lowest != self.current {
            self.unload(INTERRUPT.0);
            self.current = lowest;
            self.poll_timer();
        }
    }

    /// Acts on an AP Creation, an INIT and a SIPI for the current plane.
    fn restart_if_asked(&mut self) {
        if let Some(Replacement { vmsa, is_ready }) = self.plane().replacement.take() {
            self.reset(match vmsa {
                None => Wait::Event { interruptible: false },
                Some(_) if is_ready => Wait::Nothing,
                Some(_) => Wait::Init,
            });
            self.plane().vmsa = vmsa;
            self.plane().is_held = false;
        }
        if take(&mut self.plane().init) {
            let is_boot_cpu = self.plane().apic.base() & BOOT_CPU != 0;
            self.reset(if is_boot_cpu { Wait::Nothing } else { Wait::Sipi });
        }
        let plane = self.plane();
        if take(&mut plane.startup) {
            plane.wake();
            if plane.wait == Wait::Sipi {
                plane.wait = Wait::Nothing;
                // KVM takes the first SIPI for the one that starts the vCPU, even if AP Creation did that.
                if replace(&mut plane.had_sipi, true) && plane.is_held {
                    self.report_sipi();
                }
            }
        }
    }

    /// The host cannot reset a VMSA's registers.
    fn reset(&mut self, wait: Wait) {
        self.unload(INTERRUPT.0);
        self.reset_apic();
        self.stall = None;
        self.plane().wait = wait;
    }
}
