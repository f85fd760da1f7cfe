//! One run of an app: its VMM, its streams, and what its init says.

use crate::handle::News;
use crate::outcome::printable;
use crate::ports::Ports;
use crate::vmm::{self, Settings, Vmm};
use crate::{App, Failure, Finished, Handle, Progress, network};
use anyhow::{Context, Result, anyhow, bail};
use container_abi::protocol::{self, Event, Order};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};

const INTERRUPT: u8 = Signal::INT.as_raw() as u8;

/// The workload's standard streams.
pub struct Streams {
    /// It is read only if the app takes input.
    pub input: Box<dyn Read + Send>,
    /// Standard output and standard error. A broken pipe is passed on to the workload.
    pub outputs: [Box<dyn Write + Send>; 2],
}

/// Dropping it ends the guest, and returns once L1 has its memory back.
pub struct Supervisor<'a> {
    app: &'a App,
    challenge: [u8; 64],
    handle: Handle,
    news: Receiver<News>,
    ports: Ports,
    vmm: OwnedFd,
    watcher: Option<JoinHandle<()>>,
    _scratch: Option<fs::File>,
}

impl<'a> Supervisor<'a> {
    /// Starts the guest. `nsvsm` is this program, and `folder` is the run's own, for its sockets.
    ///
    /// The guest ends with the calling thread.
    pub fn start(nsvsm: &Path, app: &'a App, settings: &Settings, folder: &Path) -> Result<Self> {
        let is_closed =
            |above: &&Path| above.metadata().is_ok_and(|facts| facts.permissions().mode() & 1 == 0);
        if let Some(above) = folder.ancestors().find(is_closed) {
            bail!(
                "the VMM gives up root, and then could not reach its sockets: run `chmod o+x {}`",
                above.display()
            );
        }
        let vsock = folder.join("vsock");
        let ports = Ports::listen(&settings.publish, &vsock)?;
        let listen = |name: String| -> io::Result<_> {
            let listener = UnixListener::bind(folder.join(&name))?;
            chown(folder.join(&name), Some(nested_host::sandbox::unprivileged_user().0), None)?;
            fs::set_permissions(folder.join(name), Permissions::from_mode(0o600))?;
            Ok(listener)
        };
        // A stranger's app brings its own guest, which may ask for input that its description does not show.
        let input = app.initdata.description().stdin.then_some(protocol::STDIN);
        let streams = [protocol::CONTROL, protocol::STDOUT, protocol::STDERR].into_iter().chain(input);
        let listeners = streams.map(|port| Ok((port, listen(format!("vsock_{port}"))?)));
        let listeners = listeners.collect::<io::Result<Vec<_>>>().context("cannot make the run's sockets")?;
        let dialler =
            settings.broker.as_ref().map(|_| listen(format!("vsock_{}", protocol::BROKER))).transpose()?;
        let card = app.initdata.description().network.then(|| listen("net".into())).transpose()?;

        let net = card.as_ref().map(|_| folder.join("net"));
        let Vmm { process, scratch } = vmm::start(nsvsm, app, settings, folder, &vsock, net.as_deref())?;
        let pid = Pid::from_child(&process);
        let vmm = pidfd_open(pid, PidfdFlags::empty())?;
        let (sender, news) = mpsc::channel();
        let handle = Handle(sender);
        let watcher = Some(handle.watch(process, "the guest"));
        for (port, listener) in listeners {
            let handle = handle.clone();
            thread::spawn(move || match accept_from(pid, &listener) {
                Ok(stream) => handle.tell(News::Connected(port, stream)),
                Err(error) => handle.fail(error),
            });
        }
        if let Some((address, listener)) = settings.broker.clone().zip(dialler) {
            handle.dial(address, move || accept_from(pid, &listener));
        }
        if let Some(listener) = card {
            let handle = handle.clone();
            thread::spawn(move || match accept_from(pid, &listener).and_then(network::start) {
                Ok(passt) => drop(handle.watch(passt, "the network")),
                Err(error) => handle.fail(error),
            });
        }
        let challenge = settings.challenge;
        Ok(Self { app, challenge, handle, news, ports, vmm, watcher, _scratch: scratch })
    }

    /// It does nothing once the run is over.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Returns when the workload has ended and all of its output has been passed on.
    pub fn run(mut self, streams: Streams, mut report: impl FnMut(Progress)) -> Result<Finished, Failure> {
        let mut input = Some(streams.input);
        let mut outputs = streams.outputs.map(Some);
        let mut stdin = None;
        let mut progress = None;
        let mut drained = [None; 2];
        let mut signalled = false;
        let mut was_interrupted = false;
        let mut input_is_over = false;
        let mut is_answered = false;
        let mut ending = None;
        let (orders, queue) = mpsc::channel();
        let mut queue = Some(queue);
        // If the guest has gone, the VMM says why.
        let order = |order| drop(orders.send(order));
        loop {
            match self.news.recv().context("the run was lost")? {
                News::Connected(port, stream) => {
                    let own = stream.try_clone().context("cannot use the guest's socket")?;
                    let index = usize::from(port == protocol::STDERR);
                    if let Some(queue) = queue.take_if(|_| port == protocol::CONTROL) {
                        self.handle.listen(own);
                        // A guest that does not read them must not hold up a signal.
                        thread::spawn(move || {
                            queue.iter().try_for_each(|order| protocol::send(&stream, &order))
                        });
                    } else if let Some(input) = input.take_if(|_| port == protocol::STDIN) {
                        self.handle.feed(input, own);
                        stdin = Some(stream);
                    } else if let Some(sink) = outputs[index].take() {
                        self.handle.drain(index, own, sink);
                    }
                }
                News::Said(Event::Hello(protocol::VERSION)) => {
                    let initdata = self.app.initdata.text().into();
                    order(Order::Start { initdata, challenge: self.challenge });
                }
                News::Said(Event::Hello(version)) => {
                    return Err(anyhow!(
                        "the app's guest speaks version {version}, which needs a newer nsvsm"
                    )
                    .into());
                }
                News::Said(Event::Started) => {
                    self.ports.serve();
                    report(*progress.insert(Progress::Started));
                }
                News::Said(Event::Exited) => {
                    // Only a receipt needs the rest of it.
                    input_is_over |= signalled;
                    report(*progress.insert(Progress::Exited));
                }
                News::Said(Event::Finished { status, sent, receipt }) => {
                    let handle = self.handle();
                    self.ports.when_answered(move || handle.tell(News::Answered));
                    ending = Some((sent, Ok((status, receipt.map_err(|reason| printable(&reason))))));
                }
                News::Said(Event::Failed { status, message }) => {
                    let failure = Failure::told(status, &message);
                    // Only then has init seen both outputs to their end.
                    if status != protocol::OUT_OF_MEMORY {
                        return Err(failure);
                    }
                    is_answered = true;
                    ending = Some(([0; 2], Err(failure)));
                }
                News::Drained(index, count) => drained[index] = Some(count),
                News::NoBroker(error) if progress.is_none() => return Err(error.into()),
                // A running workload hears of it from init, and may try again.
                News::NoBroker(_) => {}
                News::Answered => is_answered = true,
                // A second Ctrl-C ends a guest that does not heed the first.
                News::Signal(number)
                    if progress == Some(Progress::Started) && !(number == INTERRUPT && was_interrupted) =>
                {
                    signalled = true;
                    was_interrupted |= number == INTERRUPT;
                    order(Order::Signal(number));
                }
                News::Signal(number) => return Err(Failure::interrupted(number)),
                News::EndInput => input_is_over = true,
                News::Abort(failure) => return Err(failure),
            }
            if let Some(stream) = stdin.take_if(|_| input_is_over) {
                // It fails only if the guest has gone.
                let _ = stream.shutdown(Shutdown::Write);
            }
            if let Some((sent, ending)) =
                ending.take_if(|_| is_answered && drained.iter().all(Option::is_some))
            {
                let (status, receipt) = ending?;
                let counts = drained.map(Option::flatten);
                if counts.iter().zip(sent).any(|(count, sent)| count.is_some_and(|count| count != sent)) {
                    return Err(anyhow!("some of the workload's output did not arrive").into());
                }
                return Ok(Finished { status, receipt, interrupted: signalled || counts.contains(&None) });
            }
        }
    }
}

impl Drop for Supervisor<'_> {
    fn drop(&mut self) {
        // The guest has nothing to save. Each call fails only if there is nothing left to end.
        let _ = pidfd_send_signal(&self.vmm, Signal::KILL);
        let _ = self.watcher.take().map(JoinHandle::join);
    }
}

/// Every VMM runs as one user, so a socket's mode would let another guest's in. The VMM connects its card itself,
/// before its sandbox begins, and leaves vsock to its dialler.
fn accept_from(vmm: Pid, listener: &UnixListener) -> Result<UnixStream> {
    let is_its_dialler = |peer: Pid| {
        fs::read_to_string(format!("/proc/{peer}/status"))
            .is_ok_and(|it| it.contains(&format!("\nPPid:\t{vmm}\n")))
    };
    loop {
        let (stream, _) = listener.accept().context("cannot accept the guest's connection")?;
        if rustix::net::sockopt::socket_peercred(&stream)
            .is_ok_and(|peer| peer.pid == vmm || is_its_dialler(peer.pid))
        {
            return Ok(stream);
        }
    }
}
