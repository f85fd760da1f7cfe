//! What the supervisor's loop hears of, and the threads that tell it.

use crate::outcome::{Failure, printable};
use crate::{Address, broker};
use anyhow::{Result, anyhow};
use container_abi::protocol::{self, Event};
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::thread::{self, JoinHandle};

/// A VMM that its guest has taken over could write without end.
const MAX_LAST_WORDS: u64 = 64 << 10;
const CHUNK: usize = 256 << 10;
/// More wait their turn.
const BROKER_CONNECTIONS: usize = 8;

pub enum News {
    Connected(u32, UnixStream),
    Said(Event),
    /// Of this output, so many bytes have been passed on. `None` if its reader left.
    Drained(usize, Option<u64>),
    /// Every caller of a published port has its answer.
    Answered,
    /// The guest's connection could not be taken further.
    NoBroker(anyhow::Error),
    Signal(u8),
    EndInput,
    Abort(Failure),
}

/// Steers a run from any thread.
#[derive(Clone)]
pub struct Handle(pub(crate) Sender<News>);

impl Handle {
    pub(crate) fn tell(&self, news: News) {
        // It fails only if the run is over.
        let _ = self.0.send(news);
    }

    pub(crate) fn fail(&self, error: anyhow::Error) {
        self.tell(News::Abort(error.into()));
    }

    /// Sends the workload a signal. Before it has started, this ends the run.
    pub fn signal(&self, number: u8) {
        self.tell(News::Signal(number));
    }

    fn end_input(&self) {
        self.tell(News::EndInput);
    }

    /// Ends the guest at once.
    pub fn kill(&self) {
        self.tell(News::Abort(Failure { status: 137, message: "the guest was killed".into() }));
    }

    /// Waits for a process that must last as long as the run. Its last words are the cause of the failure.
    pub(crate) fn watch(&self, mut child: Child, name: &'static str) -> JoinHandle<()> {
        let handle = self.clone();
        thread::spawn(move || {
            let mut words = Vec::new();
            if let Some(mut pipe) = child.stderr.take() {
                let _ = pipe.by_ref().take(MAX_LAST_WORDS).read_to_end(&mut words);
                let _ = io::copy(&mut pipe, &mut io::sink());
            }
            let words = String::from_utf8_lossy(&words);
            let status = child.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
            handle.fail(match words.split_once("error: ").map_or(&*words, |(_, cause)| cause).trim() {
                "" => anyhow!("{name} ended before the workload did ({status})"),
                cause => anyhow!("{name} stopped: {}", printable(cause)),
            });
        })
    }

    pub(crate) fn listen(&self, control: UnixStream) {
        let handle = self.clone();
        thread::spawn(move || {
            let mut events = BufReader::new(control);
            // Init has four things to say, so a guest that says more is not heard.
            for _ in 0..4 {
                match protocol::receive(&mut events) {
                    Ok(event) => handle.tell(News::Said(event)),
                    Err(error) if error.kind() == ErrorKind::InvalidData => {
                        return handle
                            .fail(anyhow!("cannot understand the guest: {}", printable(&error.to_string())));
                    }
                    // The VMM says why the guest has gone.
                    Err(_) => return,
                }
            }
        });
    }

    /// Takes each connection that `accept` gives to the broker. A stranger's guest gets only so many at once.
    pub(crate) fn dial(
        &self,
        address: Address,
        accept: impl Fn() -> Result<UnixStream> + Send + Sync + 'static,
    ) {
        let shared = Arc::new((self.clone(), address, accept));
        for _ in 0..BROKER_CONNECTIONS {
            let shared = shared.clone();
            thread::spawn(move || {
                let (handle, address, accept) = &*shared;
                while let Ok(guest) = accept() {
                    broker::carry(&guest, address).unwrap_or_else(|error| handle.tell(News::NoBroker(error)));
                }
            });
        }
    }

    pub(crate) fn feed(&self, input: Box<dyn Read + Send>, guest: UnixStream) {
        // The guest gets one interrupt for all that waits here. With less room it is only slower.
        let _ = rustix::net::sockopt::set_socket_send_buffer_size_force(&guest, 4 * CHUNK);
        let handle = self.clone();
        thread::spawn(move || match copy(input, &guest) {
            Err(Cut::Reading(error)) => handle.fail(anyhow!(error).context("cannot read standard input")),
            _ => handle.end_input(),
        });
    }

    pub(crate) fn drain(&self, index: usize, guest: UnixStream, sink: Box<dyn Write + Send>) {
        let handle = self.clone();
        thread::spawn(move || match copy(&guest, sink) {
            Ok(count) => handle.tell(News::Drained(index, Some(count))),
            Err(Cut::Writing(error)) if error.kind() != ErrorKind::BrokenPipe => {
                handle.fail(anyhow!(error).context("cannot write the workload's output"));
            }
            Err(Cut::Writing(_)) => handle.tell(News::Drained(index, None)),
            Err(Cut::Reading(error)) => {
                handle.fail(anyhow!(error).context("cannot read the workload's output"))
            }
        });
    }
}

enum Cut {
    Reading(io::Error),
    Writing(io::Error),
}

/// Unlike `io::copy`, it tells which side failed.
fn copy(mut from: impl Read, mut to: impl Write) -> Result<u64, Cut> {
    let mut buffer = vec![0; CHUNK];
    let mut count = 0;
    loop {
        match from.read(&mut buffer) {
            Ok(0) => return Ok(count),
            Ok(length) => {
                to.write_all(&buffer[..length]).map_err(Cut::Writing)?;
                count += length as u64;
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(Cut::Reading(error)),
        }
    }
}
