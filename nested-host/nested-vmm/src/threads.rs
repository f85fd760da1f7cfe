//! The threads of a running machine: one for each vCPU or one for the arena, one for the devices, and one for each input.

use crate::console::Serial;
use crate::control::Command;
use crate::ending::{Ending, Error, Stop};
use crate::input::Input;
use crate::machine::Machine;
use crate::vcpu::Vcpu;
use hypervisor::apic::Message;
use hypervisor::event::UNDEFINED_OPCODE;
use rustix::event::epoll;
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Duration;

/// How long typed input waits for room in the serial port before it tries again.
const INPUT_RETRY: Duration = Duration::from_millis(20);

/// Ctrl-O, which Linux's virtio console takes as a serial port takes a break.
const CONSOLE_SYSRQ: u8 = 0x0f;

impl Machine<'_> {
    /// Runs the guest to its end. `input` feeds its serial port, and `control` gives [`Command`]s.
    pub fn run(self, input: Option<OwnedFd>, control: Option<OwnedFd>) -> Result<Ending, Error> {
        let machine = &self;
        thread::scope(|threads| {
            let start = |name: String, body: Box<dyn FnOnce() -> Result<(), Stop> + Send>| {
                let guarded = move || {
                    let panicked =
                        |_| Err(Error::io("run the guest")(io::Error::other("the VMM panicked")).into());
                    catch_unwind(AssertUnwindSafe(body))
                        .unwrap_or_else(panicked)
                        .unwrap_or_else(|stop| machine.finish(stop));
                };
                if let Err(error) = thread::Builder::new().name(name).spawn_scoped(threads, guarded) {
                    machine.finish(Error::io("start a thread")(error).into());
                }
            };
            start("devices".into(), Box::new(|| machine.serve_devices()));
            if let Some(input) = input {
                start("input".into(), Box::new(move || machine.feed_serial(input)));
            }
            if let Some(control) = control {
                start("control".into(), Box::new(move || machine.obey(control)));
            }
            if let Some(doorbell) = &machine.doorbell {
                start("arena".into(), Box::new(|| machine.serve_arena(doorbell)));
            }
            for index in 0..machine.cpus.len() as u8 {
                start(format!("vcpu {index}"), Box::new(move || Vcpu::new(machine, index).run()));
            }
        });
        self.conclude()
    }

    fn serve_devices(&self) -> Result<(), Stop> {
        let mut buffer = [MaybeUninit::uninit(); 16];
        while !self.has_ended() {
            let ready = match epoll::wait(&self.events, &mut buffer, None) {
                Err(rustix::io::Errno::INTR) => continue,
                result => result.map_err(Error::io("wait for the devices"))?.0,
            };
            ready.iter().try_for_each(|event| self.serve_device(event.data.u64() as usize))?;
        }
        Ok(())
    }

    /// Ends quietly with its input, or at the first error.
    fn feed_serial(&self, input: OwnedFd) -> Result<(), Stop> {
        let mut input = Input::new(input, &self.ended).map_err(Error::io("read the guest's input"))?;
        let mut buffer = [0; 256];
        while let Ok(length @ 1..) = input.read(&mut buffer) {
            self.type_in(&buffer[..length])?;
        }
        Ok(())
    }

    fn type_in(&self, mut rest: &[u8]) -> Result<(), Error> {
        while !rest.is_empty() && !self.has_ended() {
            let taken = match self.keyboard.as_ref() {
                Some(mut keyboard) => keyboard.write(rest).unwrap_or(0),
                None => self.with_serial(|serial| serial.receive(rest))?,
            };
            match taken {
                0 => thread::sleep(INPUT_RETRY),
                taken => rest = &rest[taken..],
            }
        }
        Ok(())
    }

    fn obey(&self, control: OwnedFd) -> Result<(), Stop> {
        let input = Input::new(control, &self.ended).map_err(Error::io("read the commands"))?;
        for command in Command::all_in(input) {
            match command {
                Ok(Command::SysRq(key)) if self.keyboard.is_some() => self.type_in(&[CONSOLE_SYSRQ, key])?,
                Ok(Command::Nmi | Command::Exception) if self.cpus.is_empty() => {
                    eprintln!(
                        "warning: only nested run can inject an event, and this guest has dedicated vCPUs"
                    );
                }
                Ok(Command::SysRq(key)) => {
                    while !self.has_ended() && !self.with_serial(Serial::receive_break)? {
                        thread::sleep(INPUT_RETRY);
                    }
                    self.type_in(&[key])?;
                }
                Ok(Command::Nmi) => self.send(None, Message::NMI_TO_FIRST)?,
                Ok(Command::Exception) => self.tell(0, |state| state.exception = Some(UNDEFINED_OPCODE))?,
                // A typing mistake must not cost the guest that is being debugged.
                Err(complaint) => eprintln!("warning: {complaint}"),
            }
        }
        Ok(())
    }
}
