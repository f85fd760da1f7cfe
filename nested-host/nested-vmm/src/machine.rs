//! The board: what its threads have in common, and its buses.

use crate::backend::Backend;
use crate::clock::Clock;
use crate::console::{Output, Serial};
use crate::cpu::{Activity, Cpu, CpuState};
use crate::doorbell::{self, Doorbell};
use crate::ending::{Ending, Error, Stop};
use crate::io_apic::IoApic;
use crate::kind::Kind;
use crate::mailbox::Mailbox;
use crate::memory::Memory;
use crate::reminder::Reminder;
use crate::virtio::{self, Console, Context, Transport};
use crate::{cpuid, lock};
use hypervisor::apic::Message;
use nested_guest_abi::board::{
    DEVICE_BASE, IO_APIC, RESET_PORT, SERIAL_IRQ, SERIAL_PORTS, SLEEP_PORT, SLEEP_TYPE_OFF, VIRTIO_FIRST_IRQ,
    VIRTIO_SLOT_SIZE, VIRTIO_SLOTS,
};
use rustix::event::{EventfdFlags, epoll, eventfd};
use snp_abi::Gpa;
use snp_abi::cpuid::CpuidPage;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_STATUS;
use vm_memory::GuestAddress;

const SLEEP_ENABLE: u8 = 1 << 5;
const POWER_OFF: u8 = SLEEP_TYPE_OFF << 2 | SLEEP_ENABLE;
const VIRTIO_END: u64 = DEVICE_BASE + VIRTIO_SLOTS as u64 * VIRTIO_SLOT_SIZE;
const IO_APIC_END: u64 = IO_APIC + 0x1000;

/// A device on the I/O ports, beside those that every guest has. Each port is a byte wide.
///
/// Like one on an ISA bus, it sees every access. It ignores a write to a port that is not its own, and reads as
/// all ones there.
pub trait PortDevice: Send {
    /// `now` is the time since the guest started.
    fn read(&mut self, port: u16, now: Duration) -> u8;

    /// An error ends the guest.
    fn write(&mut self, port: u16, value: u8, memory: &Memory) -> Result<(), Ending>;
}

/// What a machine is made of.
pub struct Parts<'a> {
    pub backend: &'a dyn Backend,
    pub kind: &'a dyn Kind,
    /// The guest has dedicated vCPUs, and `memory` is its arena.
    pub is_dedicated: bool,
    pub memory: Memory,
    pub cpus: u8,
    /// The index of each vCPU that the launch gave a VMSA, and L1's address of that.
    pub vmsas: Vec<(u8, Gpa)>,
    pub cpuid: Box<CpuidPage>,
    pub clock: Clock,
    /// The certificate table of an extended guest request.
    pub certificates: Vec<u8>,
    /// The console follows them.
    pub devices: Vec<Box<dyn virtio::Device>>,
    pub port_devices: Vec<Box<dyn PortDevice>>,
    pub mailbox: Mailbox,
    pub output: &'a mut (dyn Write + Send),
}

/// Of the locks here, a device's comes first, then `memory`, then `io_apic`, then the CPUs in order.
pub struct Machine<'a> {
    pub backend: &'a dyn Backend,
    pub kind: &'a dyn Kind,
    pub memory: RwLock<Memory>,
    /// Those whose exits the VMM serves.
    pub cpus: Vec<Cpu>,
    /// A guest on dedicated vCPUs has none of those, and rings this.
    pub doorbell: Option<Doorbell>,
    /// Nor has it a serial port, so its input goes to the console.
    pub keyboard: Option<UnixStream>,
    pub clock: Clock,
    pub certificates: Vec<u8>,
    cpuid: Box<CpuidPage>,
    io_apic: Mutex<IoApic>,
    serial: Mutex<Serial>,
    mailbox: Mutex<Mailbox>,
    output: Mutex<Output<'a>>,
    port_devices: Vec<Mutex<Box<dyn PortDevice>>>,
    virtio: Vec<Mutex<Transport>>,
    reminders: [Reminder; VIRTIO_SLOTS as usize],
    /// Watches the devices' files. An event's data is its device's slot.
    pub events: OwnedFd,
    /// Readable once the guest has ended.
    pub ended: OwnedFd,
    end: OnceLock<Stop>,
}

impl<'a> Machine<'a> {
    pub fn new(mut parts: Parts<'a>) -> io::Result<Self> {
        let doorbell =
            parts.is_dedicated.then(|| Doorbell::new(&parts.memory, &parts.certificates)).transpose()?;
        let (console, keyboard) = doorbell.as_ref().map(|_| Console::with_keyboard()).transpose()?.unzip();
        parts.devices.push(Box::new(console.unwrap_or_default()));
        let served_cpus = if doorbell.is_some() { 0 } else { parts.cpus };
        let events = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let ended = eventfd(0, EventfdFlags::CLOEXEC)?;
        epoll::add(&events, &ended, epoll::EventData::new_u64(u64::MAX), epoll::EventFlags::IN)?;
        for (slot, device) in parts.devices.iter().enumerate() {
            device.file().map(|file| virtio::watch(events.as_fd(), file, slot)).transpose()?;
        }
        let vmsa_of = |id| parts.vmsas.iter().find(|(index, _)| *index == id).map(|(_, vmsa)| *vmsa);
        Ok(Self {
            backend: parts.backend,
            kind: parts.kind,
            memory: RwLock::new(parts.memory),
            cpus: (0..served_cpus).map(|id| Cpu::new(id, vmsa_of(id))).collect(),
            doorbell,
            keyboard,
            clock: parts.clock,
            certificates: parts.certificates,
            cpuid: parts.cpuid,
            io_apic: Mutex::new(IoApic::new()),
            serial: Mutex::new(Serial::new()),
            mailbox: Mutex::new(parts.mailbox),
            output: Mutex::new(Output::new(parts.output)),
            port_devices: parts.port_devices.into_iter().map(Mutex::new).collect(),
            virtio: parts.devices.into_iter().map(|device| Mutex::new(Transport::new(device))).collect(),
            reminders: Default::default(),
            events,
            ended,
            end: OnceLock::new(),
        })
    }

    /// How the guest ended, once all of its threads have.
    pub fn conclude(self) -> Result<Ending, Error> {
        let flushed = self.collect_batches(Duration::MAX).and_then(|()| self.flush_console());
        match self.end.into_inner().unwrap_or(Ending::Halted.into()) {
            Stop::Guest(ending) => flushed.and_then(|()| lock(&self.mailbox).conclude(ending)),
            Stop::Failed(error) => Err(error),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.end.get().is_some()
    }

    /// The first end is the guest's. Should a kick fail, L1's next interrupt does its work.
    pub fn finish(&self, stop: Stop) {
        let _ = self.end.set(stop);
        let _ = rustix::io::write(&self.ended, &1u64.to_ne_bytes());
        for index in 0..self.cpus.len() as u8 {
            let _ = self.tell(index, |_| {});
        }
    }

    pub fn shared(&self) -> RwLockReadGuard<'_, Memory> {
        self.memory.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn cpuid(&self, index: u8, leaf: u32, subleaf: u32) -> [u32; 4] {
        cpuid::answer(&self.cpuid, index, leaf, subleaf)
    }

    /// Changes a vCPU's state, and makes its thread look.
    pub fn tell(&self, index: u8, change: impl FnOnce(&mut CpuState)) -> Result<(), Error> {
        let cpu = &self.cpus[usize::from(index)];
        let mut state = lock(&cpu.state);
        change(&mut state);
        let activity = std::mem::replace(&mut state.activity, Activity::InVmm);
        drop(state);
        match activity {
            Activity::Running => self.backend.kick(index)?,
            Activity::Waiting | Activity::Dormant => cpu.changed.notify_one(),
            Activity::InVmm => {}
        }
        Ok(())
    }

    /// The caller holds no CPU's lock. Holding them all at once makes the answer one of a single moment.
    pub fn is_dormant(&self) -> bool {
        let states: Vec<_> = self.cpus.iter().map(|cpu| lock(&cpu.state)).collect();
        states.iter().all(|state| state.activity == Activity::Dormant)
    }

    pub fn send(&self, sender: Option<u8>, message: Message) -> Result<(), Error> {
        let mut targets = (0..self.cpus.len() as u8).filter(|&id| message.reaches(sender, id));
        targets.try_for_each(|id| self.tell(id, |state| state.apic.receive(message)))
    }

    fn pulse(&self, irq: u8) -> Result<(), Error> {
        let message = lock(&self.io_apic).pulse(irq);
        message.map_or(Ok(()), |message| self.send(None, message))
    }

    pub fn ring_guest(&self, slot: usize) -> Result<(), Error> {
        let vector = doorbell::announce(&self.shared(), slot);
        vector.map_or(Ok(()), |vector| Ok(self.backend.ring(vector)?))
    }

    pub fn flush_console(&self) -> Result<(), Error> {
        lock(&self.output).flush().map_err(Error::io("write the guest's output"))
    }

    fn print(&self, bytes: &[u8]) -> Result<(), Error> {
        lock(&self.output).print(bytes).map_err(Error::io("write the guest's output"))
    }

    pub fn with_serial<T>(&self, action: impl FnOnce(&mut Serial) -> T) -> Result<T, Error> {
        let mut serial = lock(&self.serial);
        let result = action(&mut serial);
        if serial.take_interrupt() {
            self.pulse(SERIAL_IRQ)?;
        }
        Ok(result)
    }

    /// Every port is a byte wide. Where there is no device, the bus reads as ones.
    pub fn read_port(&self, port: u16) -> Result<u8, Error> {
        match port {
            _ if SERIAL_PORTS.contains(&port) => self.with_serial(|serial| serial.read(port as u8 % 8)),
            SLEEP_PORT => Ok(0),
            _ if Mailbox::has(port) => Ok(lock(&self.mailbox).read(port)),
            _ => {
                Ok(self.port_devices.iter().fold(0xff, |bus, it| bus & lock(it).read(port, self.clock.now())))
            }
        }
    }

    pub fn write_port(&self, port: u16, value: u8) -> Result<(), Stop> {
        match (port, value) {
            _ if SERIAL_PORTS.contains(&port) => {
                let sent = self.with_serial(|serial| serial.write(port as u8 % 8, value))?;
                Ok(self.print(sent.as_slice())?)
            }
            _ if Mailbox::has(port) => lock(&self.mailbox).write(port, value),
            (SLEEP_PORT, POWER_OFF) => Err(Ending::PoweredOff.into()),
            (RESET_PORT, _) => Err(Ending::Reset.into()),
            _ => {
                Ok(self.port_devices.iter().try_for_each(|it| lock(it).write(port, value, &self.shared()))?)
            }
        }
    }

    pub fn read_mmio(&self, GuestAddress(address): GuestAddress) -> u64 {
        match address {
            DEVICE_BASE..VIRTIO_END => match self.virtio.get(slot_of(address)) {
                Some(transport) => lock(transport).read(register_of(address)),
                None => virtio::read_empty_slot(register_of(address)),
            },
            IO_APIC..IO_APIC_END => lock(&self.io_apic).read(address - IO_APIC).into(),
            _ => u64::MAX,
        }
    }

    pub fn write_mmio(&self, GuestAddress(address): GuestAddress, value: u32) -> Result<(), Error> {
        match address {
            DEVICE_BASE..VIRTIO_END => {
                if register_of(address) == VIRTIO_MMIO_STATUS {
                    self.collect_batches(Duration::MAX)?;
                }
                let transport = self.virtio.get(slot_of(address));
                let notified = transport.is_some_and(|it| lock(it).write(register_of(address), value));
                if notified { self.serve_device(slot_of(address)) } else { Ok(()) }
            }
            IO_APIC..IO_APIC_END => {
                let message = lock(&self.io_apic).write(address - IO_APIC, value);
                message.map_or(Ok(()), |message| self.send(None, message))
            }
            _ => Ok(()),
        }
    }

    /// Serves the devices that may have requests which the guest has not announced, and that are due by `time`.
    pub fn collect_batches(&self, time: Duration) -> Result<(), Error> {
        let mut due = (0..self.virtio.len()).filter(|&slot| self.reminders[slot].take(time));
        due.try_for_each(|slot| self.serve_device(slot))
    }

    pub fn awaits_batch(&self) -> bool {
        self.reminders.iter().any(Reminder::is_set)
    }

    pub fn serve_device(&self, slot: usize) -> Result<(), Error> {
        let Some(mut transport) = self.virtio.get(slot).map(lock) else { return Ok(()) };
        let memory = self.shared();
        let mut context = Context { memory: &memory, events: self.events.as_fd(), slot, text: Vec::new() };
        let interrupt = transport.serve(&mut context, || {
            self.reminders[slot].set(self.clock.now());
            self.doorbell.iter().for_each(Doorbell::ring);
        });
        let text = context.text;
        drop(memory);
        self.print(&text)?;
        match self.doorbell {
            _ if !interrupt => Ok(()),
            Some(_) => self.ring_guest(slot),
            None => self.pulse(VIRTIO_FIRST_IRQ + slot as u8),
        }
    }
}

fn slot_of(address: u64) -> usize {
    ((address - DEVICE_BASE) / VIRTIO_SLOT_SIZE) as usize
}

fn register_of(address: u64) -> u32 {
    (address % VIRTIO_SLOT_SIZE) as u32
}
