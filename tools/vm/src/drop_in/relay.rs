//! Carries QMP between a monitor's clients and the real QEMU.

use super::monitor::Front;
use super::qmp::{Facts, Requests};
use crate::qemu::POLL_PERIOD;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, Shutdown, SocketFlags, accept_with, recvmsg, sendmsg, shutdown,
};
use std::fs::File;
use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Weak};
use std::thread;

/// Room for as many descriptors as QEMU takes with one message.
const RIGHTS: usize = rustix::cmsg_space!(ScmRights(16));

/// The id of a request of our own. Its reply shows that all earlier ones have been passed on.
const BARRIER: &str = "nsvsm-barrier";

/// Dropped once QEMU has ended, it gives the clients a second to take QEMU's last words.
pub struct Relays(Arc<Facts>);

impl Relays {
    pub fn new(facts: Facts) -> Self {
        Self(Arc::new(facts))
    }

    /// Serves one client at a time, as QEMU does, through its socket at `inner`.
    pub fn start(&self, front: Front, inner: PathBuf) {
        let facts = Arc::downgrade(&self.0);
        thread::spawn(move || match front {
            Front::Stdio => {
                let input = io::stdin().as_fd().try_clone_to_owned()?;
                converse(input, io::stdout().as_fd().try_clone_to_owned()?, &inner, &facts)
            }
            Front::Connection(client) => converse(client.try_clone()?, client, &inner, &facts),
            Front::Listener(listener) => loop {
                let client = retry_on_intr(|| accept_with(&listener, SocketFlags::CLOEXEC))?;
                let _ = converse(client.try_clone()?, client.try_clone()?, &inner, &facts);
                let _ = shutdown(client, Shutdown::Both);
            },
        });
    }
}

impl Drop for Relays {
    fn drop(&mut self) {
        (0..50).take_while(|_| Arc::strong_count(&self.0) > 1).for_each(|_| thread::sleep(POLL_PERIOD));
    }
}

fn converse(input: OwnedFd, output: OwnedFd, inner: &Path, facts: &Weak<Facts>) -> io::Result<()> {
    let Some(facts) = facts.upgrade() else { return Ok(()) };
    let qemu = UnixStream::connect(inner)?;
    let to_qemu = qemu.try_clone()?;
    let (passed_on, barrier) = mpsc::channel();
    thread::spawn(move || {
        let _ = pass_requests(&input, &to_qemu, &barrier);
        // The end of standard input does not close a monitor.
        if rustix::net::getsockname(&input).is_ok() { shutdown(to_qemu, Shutdown::Write) } else { Ok(()) }
    });
    let mut output = File::from(output);
    let mut qemu = BufReader::new(qemu);
    let mut message = String::new();
    // What a client asked for before it left is still done.
    let mut has_left = false;
    while qemu.read_line(&mut message)? > 0 {
        // Under -qmp-pretty a message has many lines.
        if message.starts_with("{\r") && !message.ends_with("\n}\r\n") {
            continue;
        }
        if message.contains(BARRIER) {
            let _ = passed_on.send(());
        } else if !has_left {
            has_left =
                output.write_all(facts.amend(&message).as_ref().unwrap_or(&message).as_bytes()).is_err();
        }
        message.clear();
    }
    Ok(())
}

/// With the descriptors that come with them, for `getfd` and `add-fd`.
fn pass_requests(client: &OwnedFd, mut qemu: &UnixStream, barrier: &Receiver<()>) -> io::Result<()> {
    let mut received = Vec::new();
    let mut descriptors = Vec::new();
    let mut chunk = [0; 4096];
    let mut space = [MaybeUninit::uninit(); RIGHTS];
    loop {
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let length = retry_on_intr(|| {
            match recvmsg(client, &mut [IoSliceMut::new(&mut chunk)], &mut control, RecvFlags::CMSG_CLOEXEC) {
                Err(Errno::NOTSOCK) => rustix::io::read(client, &mut chunk),
                other => other.map(|message| message.bytes),
            }
        })?;
        if length == 0 {
            return Ok(());
        }
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }
        drop(control);
        received.extend(&chunk[..length]);
        let Requests { first, last } = Requests::take(&mut received);
        let mut sent = 0;
        if !descriptors.is_empty() && !first.is_empty() {
            let owned = std::mem::take(&mut descriptors);
            let rights: Vec<_> = owned.iter().map(AsFd::as_fd).collect();
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&rights));
            sent = sendmsg(qemu, &[IoSlice::new(&first)], &mut control, SendFlags::NOSIGNAL)?;
        }
        qemu.write_all(&first[sent..])?;
        if !last.is_empty() {
            qemu.write_all(
                serde_json::json!({ "execute": "query-name", "id": BARRIER }).to_string().as_bytes(),
            )?;
            let _ = barrier.recv();
            qemu.write_all(&last)?;
        }
    }
}
