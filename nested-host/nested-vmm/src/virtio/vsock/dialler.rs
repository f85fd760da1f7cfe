//! A process that connects to `PATH_PORT` for the VMM, which may connect to nothing. All that it reads is the port.

use nested_host::sandbox::{self, Calls, Sandbox};
use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, recvmsg, sendmsg,
};
use rustix::process::{Pid, WaitOptions, waitpid};
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use syscalls::Sysno;

pub struct Dialler {
    line: UnixStream,
    process: Option<Pid>,
}

impl Dialler {
    /// It ends with the VMM, however that ends.
    pub fn start(path: &Path) -> io::Result<Self> {
        let (line, far_end) = UnixStream::pair()?;
        let work = |far_end| match shut_in() {
            Ok(()) => serve(&far_end, path).is_err().into(),
            Err(error) => {
                eprintln!("error: cannot shut the vsock device's dialler in: {error}");
                1
            }
        };
        let (process, _) = sandbox::fork(vec![far_end.as_raw_fd()], far_end, work)?;
        Ok(Self { line, process: Some(process) })
    }

    /// Tests have several threads, and so cannot fork.
    #[cfg(test)]
    pub fn on_thread(path: &Path) -> Self {
        let (line, far_end) = UnixStream::pair().unwrap();
        let path = path.to_owned();
        std::thread::spawn(move || serve(&far_end, &path));
        Self { line, process: None }
    }

    /// `None` if nothing takes the call at once.
    pub fn dial(&mut self, port: u32) -> Option<UnixStream> {
        self.line.write_all(&port.to_ne_bytes()).ok()?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC;
        retry_on_intr(|| recvmsg(&self.line, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)).ok()?;
        let RecvAncillaryMessage::ScmRights(mut files) = control.drain().next()? else { return None };
        files.next().map(UnixStream::from)
    }
}

impl Drop for Dialler {
    fn drop(&mut self) {
        if let (Ok(()), Some(process)) = (self.line.shutdown(Shutdown::Both), self.process) {
            let _ = retry_on_intr(|| waitpid(Some(process), WaitOptions::empty()));
        }
    }
}

fn shut_in() -> io::Result<()> {
    sandbox::give_up_privileges(sandbox::unprivileged_user())?;
    let calls = Calls::of_runtime().with([Sysno::connect, Sysno::recvfrom, Sysno::sendmsg]);
    let calls = calls.with_values(Sysno::socket, 0, [AddressFamily::UNIX.as_raw().into()]);
    Sandbox { culprit: "error: the vsock device's dialler", calls, places: Vec::new() }.enter()
}

/// Answers each port with a byte, and with the connection if there is one.
fn serve(mut line: &UnixStream, path: &Path) -> io::Result<()> {
    let mut port = [0; 4];
    while line.read_exact(&mut port).is_ok() {
        let mut name = path.as_os_str().to_owned();
        name.push(format!("_{}", u32::from_ne_bytes(port)));
        let stream = connect(name.as_ref()).ok();
        let files = Vec::from_iter(stream.as_ref().map(AsFd::as_fd));
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let answer = [IoSlice::new(&[0])];
        // Linux limits how many files one user may have on their way. That must cost only this connection.
        retry_on_intr(|| sendmsg(line, &answer, &mut control, SendFlags::NOSIGNAL)).or_else(|_| {
            retry_on_intr(|| sendmsg(line, &answer, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL))
        })?;
    }
    Ok(())
}

/// Never waits, not even for a listener whose backlog is full.
pub fn connect(path: &Path) -> io::Result<UnixStream> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket.into())
}
