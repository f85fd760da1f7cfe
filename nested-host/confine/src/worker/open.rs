//! `open`, of a path or of one of the program's own descriptors.

#![allow(unsafe_code)]

use super::descriptors::{Origin, errno};
use super::invoke::Invocation;
use super::invoke::Operand::{File, Name, Value};
use super::named::{check_mode, is_device};
use super::pending::Action;
use super::request::Request;
use super::resolve::End;
use super::server::Server;
use super::stop::{Stop, unsupported};
use crate::policy::{Access, FORBIDDEN};
use linux_raw_sys::general::*;
use rustix::fs::{Access as Need, fcntl_getfl};
use syscalls::{Errno, Sysno};

impl Server {
    /// The path is argument `index`.
    pub fn open(&self, request: &Request, index: usize, flags: u32, mode: u64) -> Result<Action, Stop> {
        let flags = if flags & O_PATH == 0 { flags } else { flags & !O_ACCMODE };
        let has = |wanted: u32| flags & wanted == wanted;
        if has(O_ACCMODE) {
            return unsupported(Errno::EINVAL, "with the access mode 3 is not supported");
        }
        if has(O_CREAT | O_DIRECTORY) && !has(O_PATH) {
            Err(Errno::EINVAL)?;
        }
        self.descriptors.require_room()?;
        let writes = !has(O_PATH) && flags & (O_ACCMODE | O_CREAT | O_TRUNC | __O_TMPFILE) != 0;
        let creates = !has(O_PATH) && has(O_CREAT);
        // With a slash, nothing can be created. Linux says so before it looks at the name.
        let end = match () {
            () if creates && request.text(index)?.ends_with(b"/") => End::Entry,
            () if has(O_NOFOLLOW) || (creates && has(O_EXCL)) => End::Stay,
            () => End::Follow,
        };
        let place =
            self.judged_place(request, index, end, if writes { Access::Write } else { Access::Read })?;
        if let Some(number) = place.descriptor {
            return self.reopen(number, flags);
        }
        match (place.slash && end != End::Entry, place.kind()) {
            (true, _) if creates => Err(Errno::EISDIR)?,
            (true, Some(kind)) if !kind.is_dir() => Err(Errno::ENOTDIR)?,
            (_, kind) if (creates && kind.is_none()) || has(__O_TMPFILE) => check_mode(mode, None)?,
            _ => {}
        }
        let origin = Origin { named: !is_device(&place), follows: !has(O_NOFOLLOW) };
        // The file may be gone by now, and be made after all.
        let flags = flags | O_NOFOLLOW | O_NOCTTY;
        let operands = vec![File(place.folder), Name(place.name), Value(flags.into()), Value(mode & 0o1777)];
        // SAFETY: the one pointer is the name.
        let mut invocation = unsafe { Invocation::new(Sysno::openat, operands) };
        invocation.origin = origin;
        invocation.blocks = place.found.as_ref().is_some_and(|file| file.kind.is_fifo());
        invocation.written = place.found.filter(|_| has(O_TRUNC));
        Ok(Action::Invoke(invocation))
    }

    /// Linux opens the file afresh. The program gets no more access than its descriptor has.
    fn reopen(&self, number: u64, flags: u32) -> Result<Action, Stop> {
        let file = self.descriptors.get(number).or(Err(Errno::ENOENT))?.file;
        let held = fcntl_getfl(&file.fd).map_err(errno)?.bits();
        let mode =
            if flags & O_TRUNC != 0 && flags & O_ACCMODE == O_RDONLY { O_RDWR } else { flags & O_ACCMODE };
        if held & O_PATH != 0 || ![mode, O_RDWR].contains(&(held & O_ACCMODE)) || flags & __O_TMPFILE != 0 {
            return Err(Stop::Refused(FORBIDDEN, Some(format!("/dev/fd/{number}").into())));
        }
        let needed = [Need::READ_OK, Need::WRITE_OK, Need::READ_OK | Need::WRITE_OK];
        let may_open =
            needed.get(mode as usize).is_some_and(|needed| rustix::fs::access(file.link(), *needed).is_ok());
        if !may_open || file.kind.is_socket() {
            // The caller's pipes are often not the worker's user's to open, and a duplicate is as good. That of a
            // file would share its offset.
            if file.is_prompt() || (flags ^ held) & O_NONBLOCK != 0 {
                return unsupported(Errno::EACCES, format!("of /dev/fd/{number} is refused: see --user"));
            }
            return Ok(Action::Done(
                self.descriptors.add(self.duplicate(number, flags & O_CLOEXEC != 0)?, 0)?,
            ));
        }
        let operands =
            vec![Name(file.link()), Value((flags | O_NOCTTY).into()), Value(0), File(file.clone())];
        // SAFETY: the one pointer is the name. `open` has no use for the file, which only stays open for it.
        let mut invocation = unsafe { Invocation::new(Sysno::open, operands) };
        invocation.origin = Origin { follows: false, ..file.origin };
        invocation.aliases = self.descriptors.aliases_of(number)?;
        invocation.blocks = file.kind.is_fifo();
        invocation.written = Some(file).filter(|_| flags & O_TRUNC != 0);
        Ok(Action::Invoke(invocation))
    }
}
