//! A VM that is booted to run one app. Its L1 runs the supervisor, and relays the app's streams, signals and ports.

mod guest;
mod layout;

use crate::{Emulator, Host, MAX_VCPUS, Machine, Parts, Session, StockL1, this_program};
use anyhow::{Context, Result, anyhow};
use artifacts::Scratch;
use container_abi::protocol;
use container_run::relay::{Report, Request, send_frame};
use container_run::{App, Failure, Finished, Progress, Settings, Streams};
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::Signal;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, OnceLock};
use std::thread;

const FRAME_SIZE: usize = 256 << 10;

/// One run of an app, from outside any VM.
pub struct ContainerVm<'a> {
    /// Set to launch the SVSM, on either host profile.
    pub emulator: Emulator,
    /// What runs.
    pub app: &'a App,
    /// Its ports are published on this machine.
    pub settings: &'a Settings,
    /// Receives the logs of the SVSM and of L1's kernel.
    pub log: Box<dyn Write + 'a>,
}

/// What the threads of a run share.
#[derive(Default)]
struct Shared {
    has_started: AtomicBool,
    cancel: AtomicBool,
    /// Why the VM was cancelled.
    cause: OnceLock<Failure>,
    has_signalled: AtomicBool,
}

impl Shared {
    fn abort(&self, failure: Failure) {
        self.cause.get_or_init(|| failure);
        self.cancel.store(true, SeqCst);
    }

    /// Before the workload has started, a signal ends the VM. So does a second Ctrl-C.
    fn forward(&self, signals: Receiver<u8>, requests: &File) {
        let mut was_interrupted = false;
        for number in signals {
            let is_interrupt = i32::from(number) == Signal::INT.as_raw();
            let is_forwarded = self.has_started.load(SeqCst) && !(is_interrupt && was_interrupted);
            if !is_forwarded || protocol::send(requests, &Request::Signal(number)).is_err() {
                self.abort(Failure::interrupted(number));
            }
            self.has_signalled.store(true, SeqCst);
            was_interrupted |= is_interrupt;
        }
    }
}

fn feed(mut input: impl Read, pipe: &File) -> io::Result<()> {
    let mut buffer = vec![0; FRAME_SIZE];
    loop {
        match input.read(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Ok(0) => return send_frame(pipe, &[]),
            length => send_frame(pipe, &buffer[..length?])?,
        }
    }
}

/// With both ends open here, it has no end, and nobody waits to open it.
fn pipe(path: &Path) -> Result<File> {
    mkfifoat(CWD, path, Mode::RUSR | Mode::WUSR)?;
    Ok(File::options().read(true).write(true).open(path)?)
}

impl ContainerVm<'_> {
    /// Boots the VM and returns when it is gone.
    pub fn run(
        self,
        parts: &Parts,
        streams: Streams,
        signals: Receiver<u8>,
        mut report: impl FnMut(Progress) + Send + 'static,
    ) -> Result<Finished, Failure> {
        let Self { app, settings, .. } = self;
        let description = app.initdata.description();
        let vcpus = u32::from(settings.cpus) + 1;
        if vcpus > MAX_VCPUS && !self.emulator.options.nested {
            let most = MAX_VCPUS - 1;
            return Err(anyhow!(
                "the emulator can dedicate at most {most} vCPUs; with --host nested they take turns"
            )
            .into());
        }
        let scratch = Scratch::new("run")?;
        let mut l1 = StockL1::prepare(parts, &this_program()?)?;
        if description.network || !settings.publish.is_empty() || settings.broker.is_some() {
            l1.add_network(parts)?;
        }
        let mut machine = Machine::new(Host::Emulated(Box::new(self.emulator)));
        machine.vcpus = vcpus.min(MAX_VCPUS) as u16;
        machine.memory = StockL1::memory_for(settings.memory);
        let job = layout::arrange(&mut machine, app, settings, scratch.path())?;

        let input = scratch.path().join("stdin");
        let channel = scratch.path().join("channel");
        let requests = Arc::new(pipe(&channel.with_extension("in"))?);
        let mut reports = BufReader::new(pipe(&channel.with_extension("out"))?);
        // What is in a pipe is lost once nobody has it open.
        let input_pipe = Arc::new(pipe(&input)?);
        let shared = Arc::new(Shared::default());
        // OVMF opens the ports too, and would swallow what came before L1 is there.
        let mut feeder = description.stdin.then(|| {
            let shared = shared.clone();
            let pipe = input_pipe.clone();
            move || {
                if let Err(error) = feed(streams.input, &pipe) {
                    shared.abort(anyhow!(error).context("cannot read standard input").into());
                }
            }
        });
        thread::spawn({
            let shared = shared.clone();
            let requests = requests.clone();
            move || shared.forward(signals, &requests)
        });
        let (ended, ending) = mpsc::channel();
        thread::spawn({
            let shared = shared.clone();
            move || -> io::Result<()> {
                loop {
                    match Report::receive(&mut reports)? {
                        Report::Progress(progress) => {
                            shared.has_started.store(true, SeqCst);
                            feeder.take().map(thread::spawn);
                            report(progress);
                        }
                        Report::Ended(result) => {
                            ended.send(result).map_err(|_| ErrorKind::BrokenPipe)?;
                            return protocol::send(&*requests, &Request::Leave);
                        }
                    }
                }
            }
        });

        let mut session = Session::new(&machine);
        session.pool = StockL1::pool_arguments(machine.memory, true);
        session.log = self.log;
        session.input = description.stdin.then_some(&input);
        session.channel = Some(&channel);
        session.ignores_signals = true;
        session.cancel = Some(&shared.cancel);
        let [mut output, mut errors] = streams.outputs;
        let status = session.run(&l1, &job, &mut output, &mut errors);
        if let Some(cause) = shared.cause.get() {
            return Err(cause.clone());
        }
        let status = status?;
        let ending = ending.try_recv().ok();
        let finished =
            ending.with_context(|| format!("the supervisor in L1 failed with status {status}"))??;
        Ok(Finished { interrupted: shared.has_signalled.load(SeqCst), ..finished })
    }
}
