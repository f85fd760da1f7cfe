//! The calls that take no path, once the policy's rules have let them pass.

use super::descriptors::{Entry, Open, errno};
use super::invoke::Invocation;
use super::named::check_mode;
use super::pending::Action;
use super::request::Request;
use super::resolve::{open_name, path_of};
use super::server::Server;
use super::stop::{Stop, unsupported};
use super::waiting::Waiting;
use crate::policy::FORBIDDEN;
use confine_kernel::MAX_DESCRIPTORS;
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{FIOCLEX, FIONCLEX};
use linux_raw_sys::net::{AF_INET, AF_INET6, AF_UNIX};
use rustix::fs::fcntl_getfl;
use rustix::io::fcntl_dupfd_cloexec;
use std::os::unix::ffi::OsStrExt;
use syscalls::{Errno, Sysno};

impl Server {
    pub fn change_folder(&mut self, folder: &Open) -> Result<Action, Stop> {
        self.folder = open_name(&folder.fd, b".")?;
        Ok(Action::Done(0))
    }

    /// A new descriptor of the worker's, so that closing either one releases locks as it would in Linux.
    pub fn duplicate(&self, number: u64, close_on_exec: bool) -> Result<Entry, Errno> {
        let file = self.descriptors.get(number)?.file;
        let file = Open::new(fcntl_dupfd_cloexec(&file.fd, 0).map_err(errno)?, file.origin);
        Ok(Entry { file, close_on_exec, aliases: self.descriptors.aliases_of(number)? })
    }

    /// A duplicate that got no number would be closed, and so release the program's locks.
    fn add_duplicate(&self, number: u64, close_on_exec: bool, lowest: u64) -> Result<u64, Errno> {
        let table = &self.descriptors;
        let original = table.get(number)?;
        if lowest >= MAX_DESCRIPTORS as u64 {
            return Err(Errno::EINVAL);
        }
        let new = table.add(original, lowest)?;
        let entry = self.duplicate(number, close_on_exec);
        table.replace(new, entry.clone().ok()).and(entry).map(|_| new)
    }

    fn set_close_on_exec(&self, number: u64, close_on_exec: bool) -> Result<u64, Errno> {
        self.descriptors
            .replace(number, Some(Entry { close_on_exec, ..self.descriptors.get(number)? }))
            .map(|_| 0)
    }

    pub fn unnamed(&mut self, request: &mut Request) -> Result<Action, Stop> {
        use Sysno::*;
        let [a, b, c, ..] = request.arguments;
        let table = &self.descriptors;
        Ok(Action::Done(match (request.call.number, b as u32) {
            (close, _) => {
                let entry = table.replace(a, None)?.ok_or(Errno::EBADF)?;
                return Ok(Action::after_closing(Some(entry), 0));
            }
            (dup, _) => self.add_duplicate(a, false, 0)?,
            (dup2, _) if a == b => table.get(a).map(|_| b)?,
            (dup3, _) if a == b || c as u32 & !O_CLOEXEC != 0 => Err(Errno::EINVAL)?,
            (dup2 | dup3, _) if b >= MAX_DESCRIPTORS as u64 => Err(Errno::EBADF)?,
            (dup2 | dup3, _) => {
                let entry = self.duplicate(a, c != 0)?;
                return Ok(Action::after_closing(table.replace(b, Some(entry))?, b));
            }
            (fcntl, F_DUPFD | F_DUPFD_CLOEXEC) => self.add_duplicate(a, b == F_DUPFD_CLOEXEC.into(), c)?,
            (fcntl, F_GETFD) => table.get(a)?.close_on_exec.into(),
            (fcntl, F_SETFD) => self.set_close_on_exec(a, c as u32 & FD_CLOEXEC != 0)?,
            (fcntl, F_GETFL) => {
                let file = table.get(a)?.file;
                (fcntl_getfl(&file.fd).map_err(errno)?.bits()
                    & if file.origin.follows { !O_NOFOLLOW } else { !0 })
                .into()
            }
            (ioctl, FIOCLEX | FIONCLEX) => self.set_close_on_exec(a, b == FIOCLEX.into())?,
            (ioctl, _) if request.call.arguments.len() == 2 => {
                table.get(a)?;
                return unsupported(Errno::ENOTTY, format!("with the request {b:#x} is not supported"));
            }
            (fchdir, _) => return self.change_folder(&self.descriptors.get(a)?.file),
            (getcwd, _) if rustix::fs::fstat(&self.folder.fd).map_err(errno)?.st_nlink == 0 => {
                Err(Errno::ENOENT)?
            }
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
            // Linux ignores that length, but the sandbox does not.
            (sendto, _) if request.buffers[4].is_none() => {
                request.arguments[5] = 0;
                return self.pass_on(request);
            }
            _ => return self.pass_on(request),
        }))
    }

    fn pass_on(&self, request: &Request) -> Result<Action, Stop> {
        use Sysno::*;
        let [a, b, c, ..] = request.arguments;
        let is_internet = |family: u32| matches!(family, AF_INET | AF_INET6);
        let family =
            |at| request.bytes(at).first_chunk().map(|family| u32::from(u16::from_le_bytes(*family)));
        // The address of any other family could be a path, or a service of L1's kernel.
        let admitted = match request.call.number {
            socket => is_internet(a as u32),
            socketpair => a == AF_UNIX.into(),
            connect | bind => family(1).is_none_or(|family| family == 0 || is_internet(family)),
            sendto => family(4).is_none_or(|family| is_internet(family) && self.policy.network),
            _ => true,
        };
        if !admitted {
            return Err(Stop::Refused(FORBIDDEN, None));
        }
        let mut invocation = Invocation::direct(request, &self.descriptors)?;
        match (request.call.number, invocation.file(0)) {
            (fchmod, Some(file)) => {
                self.judge_change(request, file).and_then(|()| check_mode(b, Some(file.kind)))?
            }
            (fchown, Some(file)) => self.judge_change(request, file)?,
            // A terminal would send SIGIO to every process in its foreground.
            (fcntl, _) if b == F_SETFL.into() && c as u32 & FASYNC != 0 => {
                return unsupported(Errno::EINVAL, "with O_ASYNC is not supported");
            }
            // A connection that got no number would be lost.
            (accept | accept4, _) => self.descriptors.require_room()?,
            _ => {}
        }
        let written = match request.call.number {
            write | writev | pwrite64 | pwritev | sendfile | ftruncate | fallocate => invocation.file(0),
            copy_file_range => invocation.file(2),
            _ => None,
        };
        invocation.written = written.filter(|file| file.is_prompt()).cloned();
        invocation.blocks = invocation.file(0).is_some_and(|file| self.blocked.may_block(request, file));
        Ok(Action::Invoke(invocation))
    }
}
