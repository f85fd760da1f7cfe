//! One vCPU, and the loop that runs it. Each has a CPU of QEMU's to itself.

mod access;
mod apic;
mod devices;
mod dishonest;
mod event;
mod exit;
mod faults;
mod ghcb;
mod halt;
mod hidden;
mod injection;
mod instruction;
mod msr;
mod nested;
mod nested_snp;
mod scheduler;
mod stall;
mod vmsa;
mod x2apic;
mod zeroing;

use crate::hw::{log, svm::Vmcb};
use crate::launch::Guest;
use crate::peers;
use crate::place::Place;
use core::fmt;
use emulator::abi::CpuStatus;
use emulator::abi::ending::{Cause, Position};
use scheduler::Plane;
use snp_abi::Vmpl;
use snp_abi::nested_run::{self, RunBlock};

pub struct Vcpu {
    index: usize,
    guest: &'static Guest,
    status: &'static mut CpuStatus,
    vmcb: &'static mut Vmcb,
    planes: [Plane; 4],
    x2apic: x2apic::X2Apic,
    /// The plane whose turn it is.
    current: Vmpl,
    /// The address of the HLT that the device plane has been let into.
    idle_at: Option<u64>,
    stall: Option<stall::Stall>,
    /// The VMSA in `vmcb`, which is busy.
    loaded: Option<Place>,
    /// The privilege of that VMSA. Hardware goes by this, whatever plane the host files it under.
    vmpl: Vmpl,
    /// Its nested tables, without paging and with it.
    roots: [u64; 2],
    nested: Option<nested::Nested>,
    /// L1's request, while it runs a nested guest.
    block: RunBlock,
    /// An INVLPGB has not had its TLBSYNC yet.
    flush_pending: bool,
    /// The last instruction wrote the GHCB MSR, was an INVLPGB, or may have been a VMGEXIT.
    amid_request: bool,
    runs: u64,
    dice: faults::Dice,
}

impl Vcpu {
    pub fn new(index: usize, guest: &'static Guest, status: &'static mut CpuStatus) -> Self {
        Self {
            index,
            guest,
            status,
            vmcb: exit::intercepting_vmcb(),
            planes: Plane::at_launch(index, guest.launch_vmsas[index]),
            x2apic: x2apic::X2Apic::default(),
            current: Vmpl::Vmpl0,
            idle_at: None,
            stall: None,
            loaded: None,
            vmpl: Vmpl::Vmpl0,
            roots: [0; 2],
            nested: None,
            block: RunBlock::default(),
            flush_pending: false,
            amid_request: false,
            runs: 0,
            dice: faults::Dice::new(index),
        }
    }

    pub fn run(mut self) -> ! {
        loop {
            while self.nested.is_some() && !peers::has_mail(self.index) && !self.planes[0].apic.has_event() {
                self.run_guest();
            }
            self.leave_nested(nested_run::exit::INTERRUPT, [0; 2]);
            self.read_mail();
            if self.schedule() { self.enter() } else { self.wait() }
        }
    }

    fn plane(&mut self) -> &mut Plane {
        &mut self.planes[self.current.index()]
    }

    fn enter(&mut self) {
        if self.loaded.is_some() || self.load_plane() {
            self.inject_interrupts();
            self.run_guest();
        }
    }

    fn run_guest(&mut self) {
        if !(core::mem::take(&mut self.amid_request) && self.foresee_exit()) {
            let eoi_flag = self.offer_quick_eoi();
            self.run_vmcb(self.nested.is_some());
            eoi_flag.into_iter().for_each(|flag| self.collect_quick_eoi(flag));
        }
        self.handle_exit();
    }

    fn run_vmcb(&mut self, interruptible: bool) {
        self.vmcb.control.nested_root = self.roots[usize::from(self.paging())];
        self.runs += 1;
        peers::in_guest(self.index, self.runs, self.vmpl, || self.vmcb.run(interruptible));
    }

    /// Ends the VM, saying where this vCPU was.
    fn end(&self, cause: Cause, reason: fmt::Arguments<'_>) -> ! {
        let at = Position { vcpu: self.index as u32, vmpl: self.vmpl as u32, rip: self.vmcb.state.rip };
        log::end(
            cause,
            Some(at),
            format_args!("{reason} (vCPU {} at {}, RIP {:#x})", at.vcpu, self.vmpl, at.rip),
        )
    }

    /// The same, for a guest that has broken one of the host's rules.
    fn fail(&self, reason: fmt::Arguments<'_>) -> ! {
        self.end(Cause::BrokenRule, reason)
    }
}
