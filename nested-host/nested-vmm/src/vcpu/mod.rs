//! A vCPU's thread: it waits, runs one of its planes, and serves that plane's exit.

mod devices;
mod ghcb;
mod planes;

use crate::cpu::{Activity, CpuState};
use crate::ending::{Ending, Error, Stop};
use crate::lock;
use crate::machine::Machine;
use hypervisor::apic::LocalApic;
use hypervisor::event::{HV, NMI};
use hypervisor::ghcb::{Server, ring_doorbell, sev_info};
use nested_host::RunState;
use planes::{Mode, Planes};
use snp_abi::Gpa;
use snp_abi::nested_run::exit;
use std::sync::{MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;
use vm_memory::GuestAddress;

/// Bits of a nested page fault's error code.
const PRIVATE_ACCESS: u64 = 1 << 34;
const SIZE_MISMATCH: u64 = 1 << 35;

/// How often a vCPU looks whether another has read its mail.
const MAIL_POLL: Duration = Duration::from_micros(200);

pub(crate) struct Vcpu<'a, 'm> {
    machine: &'a Machine<'m>,
    /// Also its APIC id.
    index: u8,
    planes: Planes,
    /// The VMSA that the driver runs.
    acquired: Option<Gpa>,
    /// The vCPU whose VMSA the last request replaced.
    addressee: Option<u8>,
    /// The fault that was last answered. If it comes again at once, the answer did not help.
    fault: Option<(u64, u64)>,
    /// KVM's paravirtual EOI: a byte that the guest clears, in place of an exit, if it finds it set.
    eoi_flag: Option<GuestAddress>,
}

impl<'a, 'm> Vcpu<'a, 'm> {
    pub fn new(machine: &'a Machine<'m>, index: u8) -> Self {
        let planes = Planes::new(index, sev_info(|leaf, subleaf| machine.cpuid(index, leaf, subleaf)));
        Self { machine, index, planes, acquired: None, addressee: None, fault: None, eoi_flag: None }
    }

    fn state(&self) -> MutexGuard<'a, CpuState> {
        lock(&self.machine.cpus[usize::from(self.index)].state)
    }

    /// The current plane's.
    pub(crate) fn run_state(&mut self) -> &mut RunState {
        &mut self.planes.current().run
    }

    fn is_device_plane(&self) -> bool {
        self.machine.kind.device_plane() == Some(self.planes.turn)
    }

    /// Returns when another thread has ended the guest.
    pub fn run(mut self) -> Result<(), Stop> {
        let Machine { kind, backend, clock, .. } = self.machine;
        loop {
            self.await_addressee();
            let mut state = self.state();
            if self.machine.has_ended() {
                return Ok(());
            }
            let device_plane = kind.device_plane();
            if self.planes.read_mail(&mut state, device_plane) {
                state.apic = LocalApic::new(self.index);
                self.eoi_flag = None;
            }
            let now = clock.now();
            let device_timer = state.apic.advance(now);
            let own_timer = self.planes.advance(now);
            let next = self.planes.schedule(device_plane, &state.apic);

            if kind.releases_vmsas() && self.acquired.take_if(|vmsa| !self.planes.has(*vmsa)).is_some() {
                drop(state);
                backend.release(self.index)?;
            } else if let Some(vmsa) = next.filter(|_| next != self.acquired) {
                drop(state);
                backend.acquire(self.index, vmsa)?;
                self.acquired = next;
            } else if next.is_some() {
                if self.is_device_plane() {
                    self.enter_device_plane(state)?
                } else {
                    self.enter_other_plane(state)?
                }
                self.serve_exit()?;
            } else if self.is_device_plane() && self.planes.current().takes_interrupts() {
                let deadline = device_timer.into_iter().chain(own_timer).min();
                self.wait(state, deadline.map_or(Duration::MAX, |deadline| deadline.saturating_sub(now)));
            } else if let Some(deadline) = own_timer {
                self.wait(state, deadline.saturating_sub(now));
            } else {
                self.lie_dormant(state)?;
            }
        }
    }

    /// The guest may free the replaced VMSA next. Mail of this vCPU's own could be from one that waits too.
    fn await_addressee(&mut self) {
        let Some(addressee) = self.addressee.take() else { return };
        let has_mail = |index: u8| lock(&self.machine.cpus[usize::from(index)].state).mail != [None; 4];
        while has_mail(addressee) && !has_mail(self.index) && !self.machine.has_ended() {
            thread::sleep(MAIL_POLL);
        }
    }

    fn wait(&self, mut state: MutexGuard<'a, CpuState>, timeout: Duration) {
        let changed = &self.machine.cpus[usize::from(self.index)].changed;
        state.activity = Activity::Waiting;
        state = changed.wait_timeout(state, timeout).unwrap_or_else(PoisonError::into_inner).0;
        state.activity = Activity::InVmm;
    }

    fn lie_dormant(&self, mut state: MutexGuard<'a, CpuState>) -> Result<(), Ending> {
        state.activity = Activity::Dormant;
        drop(state);
        if self.machine.is_dormant() {
            return Err(Ending::Halted);
        }
        let changed = &self.machine.cpus[usize::from(self.index)].changed;
        drop(changed.wait_while(self.state(), |state| state.activity == Activity::Dormant));
        Ok(())
    }

    /// One run. No timer of L1's is set for the guest's: L1's own tick ends the run soon enough.
    fn run_plane(&mut self, offered: Option<u8>) -> Result<(), Error> {
        let plane = self.planes.current();
        plane.mode = Mode::Runnable;
        plane.run.interrupt = offered.unwrap_or(0).into();
        Ok(self.machine.backend.run(self.index, &mut plane.run)?)
    }

    fn enter_device_plane(&mut self, mut state: MutexGuard<'a, CpuState>) -> Result<(), Error> {
        let event = &mut self.run_state().event;
        if *event == 0 {
            *event = if state.apic.take_nmi() { NMI } else { state.exception.take().unwrap_or(0) };
        }
        let offered = state.apic.offer();
        let eoi_flag = self.eoi_flag.filter(|_| offered.is_some() && state.apic.is_idle());
        state.activity = Activity::Running;
        drop(state);

        let eoi_flag = eoi_flag.filter(|&flag| self.machine.shared().put(flag, &1u8).is_some());
        self.run_plane(offered)?;
        let ended = eoi_flag.is_some_and(|flag| {
            let memory = self.machine.shared();
            let cleared = memory.get(flag) == Some(0u8);
            memory.put(flag, &0u8);
            cleared
        });

        let mut state = self.state();
        state.activity = Activity::InVmm;
        if let Some(vector) = offered {
            state.apic.settle(vector, self.run_state().interrupt == 0);
        }
        if ended {
            state.apic.end_interrupt();
        }
        Ok(())
    }

    fn enter_other_plane(&mut self, mut state: MutexGuard<'a, CpuState>) -> Result<(), Stop> {
        state.activity = Activity::Running;
        drop(state);
        let unshared = |_| Ending::Misbehaved("has made its doorbell page private");
        if self.run_state().event == 0 && ring_doorbell(self).map_err(unshared)? {
            self.run_state().event = HV;
        }
        self.run_plane(None)?;
        self.state().activity = Activity::InVmm;
        Ok(())
    }

    pub(crate) fn serve_exit(&mut self) -> Result<(), Stop> {
        let run = *self.run_state();
        let answered = self.fault.take_if(|_| run.exit() != exit::INTERRUPT);
        match run.exit() {
            exit::INTERRUPT => self.machine.collect_batches(self.machine.clock.now())?,
            exit::VMGEXIT => self.serve_vmgexit()?,
            exit::HLT => {
                self.planes.current().mode = Mode::Halted;
                self.machine.collect_batches(Duration::MAX)?;
                self.machine.flush_console()?;
            }
            exit::FAULT if self.machine.kind.repairs_faults() && answered != Some((run.info1, run.info2)) => {
                self.repair(run.info1, run.info2);
            }
            exit::FAULT => return Err(Ending::Fault(run.info2).into()),
            exit::SHUTDOWN => return Err(Ending::TripleFault.into()),
            exit::INVALID => return Err(Ending::Misbehaved("has a vCPU in a state that cannot run").into()),
            other => return Err(Error::UnknownExit(other.0).into()),
        }
        Ok(())
    }

    /// As KVM does, it splits a 2 MiB page that is used in parts, and gives a page the state in which it is used.
    fn repair(&mut self, error: u64, address: u64) {
        self.fault = Some((error, address));
        let Some(backing) = self.machine.shared().backing(GuestAddress(address)) else { return };
        if error & SIZE_MISMATCH != 0 {
            // Another vCPU may have split it already.
            let _ = self.machine.backend.smash(backing);
        } else {
            self.convert(Gpa(address).frame(), 1, error & PRIVATE_ACCESS != 0);
        }
    }
}
