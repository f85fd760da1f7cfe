//! The TPM and the variable store: starting them from their state, calling them, and storing what they change.

use crate::clock::Clock;
use crate::cpu::Cpu;
use crate::disk;
use crate::hw::ghcb::Ghcb;
use crate::hw::memory::Memory;
use crate::hw::user::{Exception, Program};
use snp_abi::program::{MAX_MESSAGE, MAX_STATE, Operation, Program as Launched, Role};
use snp_abi::termination::Termination;
use spin::mutex::SpinMutex;
use svsm_ext::{Platform, Unavailable};
use svsm_logic::state::{Change, Chip, Store};

const NAMES: [&str; 2] = ["TPM", "variable store"];

struct Running {
    program: Program,
    milliseconds: u64,
    has_failed: bool,
}

struct Kept {
    store: Store,
    signed_version: Option<u32>,
}

pub struct Programs {
    /// By role. Each stays locked until its change is stored, so nobody sees a state that could still be lost.
    running: [SpinMutex<Running>; 2],
    /// `None` if the host has no disk for the state. It may be taken under a program's lock.
    kept: SpinMutex<Option<Kept>>,
    clock: Clock,
}

impl Running {
    /// Runs an operation on what is in the mailbox. Returns the sizes of the reply and of the new state.
    #[inline(never)]
    fn run(
        &mut self,
        cpu: &Cpu,
        clock: &Clock,
        role: Role,
        operation: Operation,
        message: &[u8],
    ) -> Result<[usize; 2], Unavailable> {
        self.milliseconds = self.milliseconds.max(clock.milliseconds());
        let mailbox = self.program.mailbox();
        mailbox.message.get_mut(..message.len()).ok_or(Unavailable)?.copy_from_slice(message);
        mailbox.message_size = message.len() as u32;
        mailbox.operation = operation;
        mailbox.milliseconds = self.milliseconds;
        if let Err(Exception { vector, rip }) = self.program.run(cpu.user_stack) {
            log::warn!("the {} has failed: exception {vector} at {rip:#x}", NAMES[role as usize]);
            return Err(Unavailable);
        }
        let mailbox = self.program.mailbox();
        let sizes = [mailbox.message_size as usize, core::mem::take(&mut mailbox.state_size) as usize];
        (sizes[0] <= MAX_MESSAGE && sizes[1] <= MAX_STATE).then_some(sizes).ok_or(Unavailable)
    }

    fn change(&mut self, role: Role, size: usize) -> Change<'_> {
        Change { role, buffer: &mut self.program.mailbox().state, size }
    }
}

impl Programs {
    /// `None` if the image has none.
    pub fn load(memory: &mut Memory, ghcb: Ghcb, launched: &[Launched; 2]) -> Option<Self> {
        if launched[0].code_pages == 0 {
            return None;
        }
        let running = launched.each_ref().map(|launched| {
            SpinMutex::new(Running {
                program: Program::load(memory, launched),
                milliseconds: 0,
                has_failed: false,
            })
        });
        Some(Self { running, kept: SpinMutex::new(None), clock: Clock::new(ghcb, memory.take_shared(1)) })
    }

    /// The disk is written only once both programs have taken their states.
    #[inline(never)]
    pub fn start(&self, platform: &dyn Platform, cpu: &Cpu, signer: &[u8; 48]) -> Result<(), Termination> {
        let mut tpm = self.running[Role::Tpm as usize].lock();
        let mut variables = self.running[Role::Variables as usize].lock();
        let mut sizes = [0; 2];
        let disk = disk::open(cpu.ghcb);
        let mut origin = "new, and not kept: the host has no disk for them";
        if disk.is_present() {
            let report =
                platform.report(&[0; 64], &mut []).map_err(|Unavailable| Termination::SVSM_NO_STATE_KEY)?;
            let signed_version = Chip::signed_version(&report, signer);
            let buffers = [&mut tpm.program.mailbox().state, &mut variables.program.mailbox().state];
            let store;
            (store, sizes) = Store::open(&disk, &Chip { platform, signed_version }, buffers)?;
            *self.kept.lock() = Some(Kept { store, signed_version });
            origin = if sizes == [0; 2] { "new, in a blank state file" } else { "from the state file" };
        }
        for (role, running) in [(Role::Tpm, &mut *tpm), (Role::Variables, &mut *variables)] {
            let size = &mut sizes[role as usize];
            running.program.mailbox().state_size = *size as u32;
            let argument = running.program.argument;
            *size = match running.run(cpu, &self.clock, role, Operation::START, argument) {
                // An empty one would be taken for a new program's.
                Ok([_, size]) if size != 0 => size,
                _ => return Err(Termination::SVSM_PROGRAM_FAILED),
            };
        }
        let changes = &mut [tpm.change(Role::Tpm, sizes[0]), variables.change(Role::Variables, sizes[1])];
        self.store(platform, cpu, changes).map_err(|Unavailable| Termination::SVSM_STATE_DISK)?;
        log::info!("TPM and UEFI variables {origin}");
        Ok(())
    }

    /// See [`svsm_ext::Programs::call`].
    pub fn call(
        &self,
        platform: &dyn Platform,
        cpu: &Cpu,
        role: Role,
        operation: Operation,
        message: &mut [u8],
        size: usize,
    ) -> Result<usize, Unavailable> {
        let request = message.get(..size).ok_or(Unavailable)?;
        let running = &mut *self.running[role as usize].lock();
        // Whatever returns early leaves it so.
        if core::mem::replace(&mut running.has_failed, true) {
            return Err(Unavailable);
        }
        let [reply_size, state_size] = running.run(cpu, &self.clock, role, operation, request)?;
        if state_size != 0 && self.store(platform, cpu, &mut [running.change(role, state_size)]).is_err() {
            log::warn!("the {} has failed: the host did not store its state", NAMES[role as usize]);
            return Err(Unavailable);
        }
        running.has_failed = false;
        let reply = &running.program.mailbox().message[..reply_size];
        message.get_mut(..reply_size).ok_or(Unavailable)?.copy_from_slice(reply);
        Ok(reply_size)
    }

    #[inline(never)]
    fn store(
        &self,
        platform: &dyn Platform,
        cpu: &Cpu,
        changes: &mut [Change<'_>],
    ) -> Result<(), Unavailable> {
        let Some(Kept { store, signed_version }) = &mut *self.kept.lock() else { return Ok(()) };
        store.commit(&disk::open(cpu.ghcb), &Chip { platform, signed_version: *signed_version }, changes)
    }
}
