//! One run, from L1's first word to the receipt.

use crate::failure::Failure;
use crate::watch::{self, Watch};
use crate::workload::{self, Workload};
use crate::{api, attest, link, network, ports, root, scratch, secrets, streams, system};
use anyhow::{Result, anyhow};
use container_abi::protocol::{self, Event, OUT_OF_MEMORY, Order};
use container_abi::{Description, Receipt, Statement, Stream};
use rustix::fs::Mode;
use rustix::mm::MlockAllFlags;
use socket2::Socket;
use std::io::{self, BufReader, PipeReader, PipeWriter};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

const SIGNALLED: &str = "L1 sent the workload a signal";
const CUT: &str = "L1 closed a stream before its end";
const NO_MEMORY: &str = "the guest ran out of memory, and Linux killed a process";

/// What lasts until the guest powers off.
fn forever<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

/// Returns when L1 has closed the connection.
pub fn run() -> Result<()> {
    rustix::process::umask(Mode::empty());
    // What reports a bad scratch disk must not be on it.
    rustix::mm::mlockall(MlockAllFlags::CURRENT | MlockAllFlags::FUTURE | MlockAllFlags::ONFAULT)?;
    system::prepare()?;
    // Linux logs only the first few of a burst of disk errors, so L1 must not get one in before this.
    let watch = forever(Watch::start()?);
    system::load_drivers()?;
    let control = forever(link::connect(protocol::CONTROL)?);
    protocol::send(control, &Event::Hello(protocol::VERSION))?;
    let mut orders = BufReader::new(control);
    let Order::Start { initdata, challenge } = protocol::receive(&mut orders)? else { return Ok(()) };

    let (events, news) = mpsc::channel();
    let alarm = events.clone();
    thread::spawn(move || alarm.send(watch.wait().event()));
    let (started, keeper) = mpsc::channel();
    thread::spawn(move || {
        let run = Run { watch, challenge, events: &events };
        // A bad block has many effects, and is their cause.
        let failed = |failure| watch.check().err().unwrap_or(failure).event();
        events.send(run.perform(initdata, started).unwrap_or_else(failed))
    });
    let listener = thread::spawn(move || {
        let Ok((description, keeper)): Result<(&Description, UnixStream), _> = keeper.recv() else {
            return io::copy(&mut orders, &mut io::sink()).map(drop);
        };
        while let Order::Signal(number) = protocol::receive(&mut orders)? {
            if description.takes_signal(number) {
                watch.spoil(SIGNALLED);
                // It fails only if the workload has ended.
                let _ = protocol::send(&keeper, &Order::Signal(number));
            }
        }
        Ok(())
    });
    thread::spawn(move || {
        for event in news {
            let is_last = matches!(event, Event::Finished { .. } | Event::Failed { .. });
            if is_last {
                workload::kill_all();
            }
            if protocol::send(control, &event).is_err() || is_last {
                break;
            }
        }
    });
    // It ends with an error when L1 closes the connection, which is the usual way.
    let _ = listener.join();
    Ok(())
}

struct Run<'a> {
    watch: &'static Watch,
    challenge: [u8; 64],
    events: &'a Sender<Event>,
}

impl Run<'_> {
    fn perform(
        &self,
        text: String,
        started: Sender<(&'static Description, UnixStream)>,
    ) -> Result<Event, Failure> {
        let initdata = forever(attest::check(text)?);
        let description = initdata.description();
        description.scratch.map(scratch::attach).transpose()?;
        root::assemble(description.root, description.scratch)?;
        network::set_up(description)?;
        system::seal()?;
        description.secrets.iter().try_for_each(|wanted| secrets::fetch(initdata, wanted))?;
        description.ports.iter().try_for_each(|&port| ports::publish(initdata, self.watch, port))?;
        attest::serve(initdata)?;
        api::serve(initdata)?;

        let (input, input_end) = streams::pipe()?;
        let (output_end, output) = streams::pipe()?;
        let (errors_end, errors) = streams::pipe()?;
        let source = description.stdin.then(|| link::connect(protocol::STDIN)).transpose()?;
        let sinks = [link::connect(protocol::STDOUT)?, link::connect(protocol::STDERR)?].map(forever);
        system::limit_workload()?;
        let workload = Workload::start(initdata, &input, [output, errors])?;
        started.send((description, workload.orders()?)).map_err(|_| anyhow!("L1 has gone"))?;
        self.tell(Event::Started)?;
        let is_fed = forever(AtomicBool::new(false));
        let feeder = self.feed(source, input_end, is_fed);
        let output = self.drain(output_end, sinks[0], description.shows_output());
        let errors = self.drain(errors_end, sinks[1], description.shows_output());

        let status = workload.wait();
        let ended_first = !is_fed.load(SeqCst);
        let output = finish(output)?;
        let errors = finish(errors)?;
        if watch::ran_out_of_memory()? {
            if status.as_ref().ok().is_none_or(|&status| status == OUT_OF_MEMORY) {
                let mib = system::memory() >> 20;
                let message = format!(
                    "the workload ran out of memory: the guest's kernel left it under {mib} MiB. Give it more with --memory"
                );
                return Err(Failure::new(OUT_OF_MEMORY, message));
            }
            self.watch.spoil(NO_MEMORY);
        }
        let status = status?;
        self.tell(Event::Exited)?;
        ports::wait_for_answers();
        let unread = io::copy(&mut &input, &mut io::sink())?;
        let input = finish(feeder)?;
        let receipt = Receipt {
            challenge: self.challenge,
            input,
            output,
            errors,
            status,
            memory: system::memory(),
            cpus: rustix::thread::sched_getaffinity(None)?.count() as u16,
            unread,
            ended_first: ended_first && description.stdin,
        };
        let receipt = match self.watch.check()? {
            Some(reason) => Err(reason.into()),
            None => attest::evidence(initdata, Statement::Receipt(receipt))
                .map(|evidence| evidence.to_json())
                .map_err(|error| format!("{error:#}")),
        };
        Ok(Event::Finished { status, sent: [output.size, errors.size], receipt })
    }

    fn tell(&self, event: Event) -> Result<()> {
        self.events.send(event).map_err(|_| anyhow!("L1 has gone"))
    }

    fn feed(
        &self,
        source: Option<Socket>,
        pipe: PipeWriter,
        is_fed: &'static AtomicBool,
    ) -> JoinHandle<Stream> {
        let watch = self.watch;
        thread::spawn(move || {
            let (stream, result) = match source {
                Some(source) => streams::copy(source, &pipe),
                None => streams::copy(io::empty(), &pipe),
            };
            result.unwrap_or_else(|_| watch.spoil(CUT));
            // Before the pipe closes, and the workload can see its end.
            is_fed.store(true, SeqCst);
            stream
        })
    }

    /// The socket stays open, so that Linux does not reset it while L1 has more to pass on.
    fn drain(&self, pipe: PipeReader, sink: &'static Socket, is_shown: bool) -> JoinHandle<Stream> {
        let watch = self.watch;
        thread::spawn(move || {
            let (stream, result) = if is_shown { streams::copy(pipe, sink) } else { streams::discard(pipe) };
            result.unwrap_or_else(|_| watch.spoil(CUT));
            // It fails only if L1 has closed its end.
            let _ = sink.shutdown(Shutdown::Write);
            stream
        })
    }
}

fn finish(copier: JoinHandle<Stream>) -> Result<Stream> {
    copier.join().map_err(|_| anyhow!("the copy of a stream failed"))
}
