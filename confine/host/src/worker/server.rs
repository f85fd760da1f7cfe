//! From a message to its reply: the policy, and the calls that take no path.

use super::blocking::{Blocked, Claim, lingers};
use super::descriptors::{Descriptors, Entry, Open, errno};
use super::invoke::Invocation;
use super::mapped::Mapped;
use super::named::plain_mode;
use super::notes::Notes;
use super::request::{Request, Source, reply};
use super::resolve::{open_name, path_of};
use super::waiting::{Waiting, is_ready};
use crate::policy::{FORBIDDEN, Policy};
use anyhow::{Context, Result};
use confine_abi::MAX_DESCRIPTORS;
use confine_abi::calls::{Argument, Call};
use confine_abi::filter::Verdict;
use confine_abi::shared::{Message, kind};
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{FIOCLEX, FIONCLEX};
use linux_raw_sys::net::{AF_INET, AF_INET6, AF_UNIX, MSG_NOSIGNAL, MSG_WAITALL};
use rustix::event::PollFlags;
use rustix::io::fcntl_dupfd_cloexec;
use rustix::net::SocketType;
use rustix::net::sockopt::socket_type;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use syscalls::{Errno, Sysno};

/// Less than a piece of a larger transfer, so that no datagram goes out in pieces.
const MAX_DATAGRAM: u64 = 63 << 10;

/// Why a call is not made.
pub enum Stop {
    Failed(Errno),
    /// With the path that was judged.
    Refused(Verdict, Option<PathBuf>),
}

impl From<Errno> for Stop {
    fn from(errno: Errno) -> Self {
        Self::Failed(errno)
    }
}

/// What is left to do for a call that the policy allows.
pub enum Action {
    Done(u64),
    Invoke {
        invocation: Invocation,
        changeable: bool,
        blocks: bool,
    },
    Wait(Waiting),
    /// Closing a file that lingers.
    Close {
        _file: Arc<Open>,
        result: u64,
    },
}

impl Action {
    fn after_closing(entry: Option<Entry>, result: u64) -> Self {
        match entry.filter(|entry| lingers(&entry.file)) {
            Some(entry) => Self::Close { _file: entry.file, result },
            None => Self::Done(result),
        }
    }

    pub fn prompt(invocation: Invocation) -> Self {
        Self::Invoke { invocation, changeable: false, blocks: false }
    }
}

/// A call that is ready to be made, on any thread.
pub struct Pending {
    request: Request,
    action: Action,
    descriptors: Descriptors,
    _claim: Option<Arc<Claim>>,
}

impl Pending {
    pub fn finish(mut self) -> (Message, Vec<u8>) {
        let request = &mut self.request;
        let (result, more) = match &self.action {
            Action::Done(value) | Action::Close { result: value, .. } => (Ok(*value), false),
            Action::Wait(waiting) => (waiting.wait(request, true), false),
            Action::Invoke { invocation, changeable, .. } => {
                let result = invocation.make(request, &self.descriptors, *changeable);
                let more = match request.call.number {
                    Sysno::write | Sysno::writev | Sysno::pwrite64 | Sysno::pwritev | Sysno::getrandom => {
                        true
                    }
                    Sysno::sendfile => result.is_err(),
                    Sysno::sendto => result.is_ok() || request.arguments[3] as u32 & MSG_NOSIGNAL == 0,
                    Sysno::recvfrom => request.arguments[3] as u32 & MSG_WAITALL != 0,
                    Sysno::read | Sysno::readv | Sysno::pread64 | Sysno::preadv => {
                        invocation.file().is_some_and(|file| {
                            file.is_prompt() || (file.kind.is_char_device() && is_ready(file, PollFlags::IN))
                        })
                    }
                    _ => false,
                };
                (result, more)
            }
        };
        request.reply(result, more)
    }
}

pub enum Step {
    Reply(Message, Vec<u8>),
    Block(Box<Pending>),
    /// The policy ends the program.
    Kill,
}

pub struct Server {
    pub policy: Policy,
    pub descriptors: Descriptors,
    /// The program's working directory.
    pub folder: Arc<Open>,
    pub program: PathBuf,
    blocked: Blocked,
    mapped: Mapped,
    notes: Notes,
}

impl Server {
    /// The program gets this process's standard streams and working directory.
    pub fn new(
        policy: Policy,
        program: PathBuf,
        files: Vec<Vec<u8>>,
        pid: u32,
        log: Box<dyn Write>,
    ) -> Result<Self> {
        let descriptors = Descriptors::new();
        for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
            let _ = descriptors.add(Open::new(stream.try_clone_to_owned()?, false), false, 0);
        }
        let folder = open_name(rustix::fs::CWD, b".").ok().context("cannot open the working directory")?;
        Ok(Self {
            policy,
            descriptors,
            folder,
            program,
            blocked: Blocked::default(),
            mapped: Mapped::new(files),
            notes: Notes::new(log, pid),
        })
    }

    pub fn warn_of_unwritable_trees(&mut self, uid: u32) {
        for tree in self.policy.writable_trees() {
            if rustix::fs::access(tree, rustix::fs::Access::WRITE_OK) == Err(rustix::io::Errno::ACCESS) {
                self.notes.once(format!(
                    "the policy lets the program write to {tree:?}, but its user {uid} cannot: see --user"
                ));
            }
        }
    }

    pub fn handle(&mut self, message: Message, source: Source<'_>) -> Step {
        let [handle, offset, length, ..] = message.arguments;
        let bare = |result| Step::Reply(reply(result), Vec::new());
        let call = Call::find(message.number, &message.arguments).filter(|call| call.forwarded);
        let step = match (message.kind, call) {
            (kind::CALL, Some(call)) => self.call(call, &message, source),
            (kind::CALL, None) => Err(Errno::ENOSYS.into()),
            (kind::MAP, _) => self.map(&message).map(|handle| bare(Ok(handle))),
            (kind::READ_MAPPED, _) => {
                let bytes = self.mapped.read(handle, offset, length);
                bytes.map(|bytes| Step::Reply(reply(Ok(bytes.len() as u64)), bytes)).map_err(Stop::from)
            }
            (kind::UNMAP, _) => {
                self.mapped.remove(handle);
                Ok(bare(Ok(0)))
            }
            _ => {
                self.notes.print(&message, source);
                Ok(bare(Ok(0)))
            }
        };
        match step {
            Ok(step) => step,
            Err(Stop::Failed(errno)) => bare(Err(errno)),
            Err(Stop::Refused(verdict, path)) => {
                self.notes.refusal(message.number, verdict, path.as_deref());
                if verdict == Verdict::KILL { Step::Kill } else { bare(Err(Errno::new(verdict.0 as i32))) }
            }
        }
    }

    fn map(&mut self, message: &Message) -> Result<u64, Stop> {
        let call = Call::find(message.number, &message.arguments).filter(|call| call.number == Sysno::mmap);
        let arguments = call.ok_or(Errno::EINVAL)?.normalize(&message.arguments);
        allowed(self.policy.judge(message.number, &arguments))?;
        let file = self.descriptors.get(arguments[4])?.file;
        if arguments[3] as u32 & MAP_SHARED != 0 && arguments[2] as u32 & PROT_WRITE != 0 {
            self.notes.once("mmap of a file with MAP_SHARED and PROT_WRITE is not supported".into());
            Err(Errno::ENOSYS)?;
        }
        Ok(self.mapped.add(file)?)
    }

    fn call(&mut self, call: Call, message: &Message, source: Source<'_>) -> Result<Step, Stop> {
        let mut request = Request::new(call, message, source)?;
        let action = match call.arguments.contains(&Argument::Path) {
            true => self.named(&mut request)?,
            false => self.judge(&request).and_then(|()| self.unnamed(&mut request))?,
        };
        let blocks =
            matches!(action, Action::Invoke { blocks: true, .. } | Action::Wait(_) | Action::Close { .. });
        let claim = match &action {
            Action::Invoke { invocation, blocks: true, .. } => {
                invocation.file().map(|file| self.blocked.add(&request, file))
            }
            _ => None,
        };
        let pending = Pending { request, action, descriptors: self.descriptors.clone(), _claim: claim };
        if blocks {
            return Ok(Step::Block(Box::new(pending)));
        }
        let (message, data) = pending.finish();
        Ok(Step::Reply(message, data))
    }

    /// Applies the rules that name no path.
    pub fn judge(&self, request: &Request) -> Result<(), Stop> {
        allowed(self.policy.judge(request.call.number.id() as u32, &request.asked))
    }

    pub fn require_changeable(file: &Open) -> Result<(), Stop> {
        if file.changeable { Ok(()) } else { Err(forbidden(path_of(file).ok())) }
    }

    pub fn change_folder(&mut self, folder: Arc<Open>) -> Result<Action, Stop> {
        self.folder = open_name(&folder.fd, b".")?;
        Ok(Action::Done(0))
    }

    /// A new descriptor of the worker's, so that closing either one releases locks as it would in Linux.
    fn duplicate(&self, number: u64) -> Result<Arc<Open>, Errno> {
        let file = self.descriptors.get(number)?.file;
        Ok(Open::new(fcntl_dupfd_cloexec(&file.fd, 0).map_err(errno)?, file.changeable))
    }

    fn set_close_on_exec(&self, number: u64, close_on_exec: bool) -> Result<u64, Errno> {
        self.descriptors
            .replace(number, Some(Entry { close_on_exec, ..self.descriptors.get(number)? }))
            .map(|_| 0)
    }

    fn unnamed(&mut self, request: &mut Request) -> Result<Action, Stop> {
        use Sysno::*;
        let ([a, b, c, ..], table) = (request.arguments, &self.descriptors);
        Ok(Action::Done(match (request.call.number, b as u32) {
            (close, _) => {
                let entry = table.replace(a, None)?.ok_or(Errno::EBADF)?;
                return Ok(Action::after_closing(Some(entry), 0));
            }
            (dup, _) => table.add(self.duplicate(a)?, false, 0)?,
            (dup2, _) if a == b => table.get(a).map(|_| b)?,
            (dup3, _) if a == b => Err(Errno::EINVAL)?,
            (dup2 | dup3, _) => {
                let entry = Entry { file: self.duplicate(a)?, close_on_exec: c != 0 };
                return Ok(Action::after_closing(table.replace(b, Some(entry))?, b));
            }
            (fcntl, F_DUPFD | F_DUPFD_CLOEXEC) if c >= MAX_DESCRIPTORS as u64 => Err(Errno::EINVAL)?,
            (fcntl, F_DUPFD | F_DUPFD_CLOEXEC) => {
                table.add(self.duplicate(a)?, b == F_DUPFD_CLOEXEC.into(), c)?
            }
            (fcntl, F_GETFD) => table.get(a)?.close_on_exec.into(),
            (fcntl, F_SETFD) => self.set_close_on_exec(a, c as u32 & FD_CLOEXEC != 0)?,
            (ioctl, FIOCLEX | FIONCLEX) => self.set_close_on_exec(a, b == FIOCLEX.into())?,
            (ioctl, _) if request.call.arguments.len() == 2 => table.get(a).and(Err(Errno::ENOTTY))?,
            (fchdir, _) => return self.change_folder(self.descriptors.get(a)?.file),
            (getcwd, _) => {
                let path = [path_of(&self.folder)?.as_os_str().as_bytes(), &[0]].concat();
                Some(request.fill(0, &path))
                    .filter(|length| *length == path.len() as u64)
                    .ok_or(Errno::ERANGE)?
            }
            (poll | ppoll | select | pselect6, _) => {
                let waiting = Waiting::new(request, table)?;
                match waiting.wait(request, false)? {
                    0 if waiting.may_block() => return Ok(Action::Wait(waiting)),
                    ready => ready,
                }
            }
            _ => return self.pass_on(request),
        }))
    }

    fn pass_on(&self, request: &mut Request) -> Result<Action, Stop> {
        use Sysno::*;
        let is_internet = |family: u32| matches!(family, AF_INET | AF_INET6);
        let family =
            |at| request.bytes(at).first_chunk().map(|family| u32::from(u16::from_le_bytes(*family)));
        // The address of any other family could be a path, or a service of L1's kernel.
        let admitted = match request.call.number {
            socket => is_internet(request.arguments[0] as u32),
            socketpair => request.arguments[0] == AF_UNIX.into(),
            connect | bind => family(1).is_none_or(|family| family == 0 || is_internet(family)),
            sendto => family(4).is_none_or(|family| is_internet(family) && self.policy.network),
            _ => true,
        };
        if !admitted {
            return Err(forbidden(None));
        }
        if matches!(request.call.number, fchmod | fchown) {
            Self::require_changeable(&self.descriptors.get(request.arguments[0])?.file)?;
        }
        if request.call.number == fchmod {
            request.arguments[1] = plain_mode(request.arguments[1]);
        }
        if request.call.number == fcntl && request.arguments[1] == F_SETFL.into() {
            // A terminal would send SIGIO to every process in its foreground.
            request.arguments[2] &= !u64::from(FASYNC);
        }
        let invocation = Invocation::direct(request, &self.descriptors)?;
        let is_datagram = |file: &Arc<Open>| {
            file.kind.is_socket() && socket_type(&file.fd).is_ok_and(|kind| kind != SocketType::STREAM)
        };
        if matches!(request.call.number, write | writev | sendto)
            && request.arguments[2] > MAX_DATAGRAM
            && invocation.file().is_some_and(is_datagram)
        {
            Err(Errno::EMSGSIZE)?;
        }
        let blocks = invocation.file().is_some_and(|file| self.blocked.may_block(request, file));
        Ok(Action::Invoke { invocation, changeable: false, blocks })
    }
}

fn allowed(verdict: Verdict) -> Result<(), Stop> {
    if verdict == Verdict::ALLOW { Ok(()) } else { Err(Stop::Refused(verdict, None)) }
}

fn forbidden(path: Option<PathBuf>) -> Stop {
    Stop::Refused(FORBIDDEN, path)
}
