//! The calls that take a path. Each becomes its `…at` form, on a place that the policy has judged.

#![allow(unsafe_code)]

use super::descriptors::{Open, errno};
use super::invoke::Invocation;
use super::invoke::Operand::{self, Buffer, File, Name, Value};
use super::request::Request;
use super::resolve::{Place, open_name, path_of, resolve};
use super::server::{Action, Server, Stop};
use crate::policy::{Access, FORBIDDEN};
use confine_abi::calls::Argument;
use confine_abi::filter::Verdict;
use linux_raw_sys::general::*;
use rustix::fs::{FileType, Mode, OFlags};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use syscalls::{Errno, Sysno};

const NO_FOLLOW: Operand = Value(AT_SYMLINK_NOFOLLOW as u64);

/// With set-user-id or set-group-id, a file would hand the worker's identity to others.
pub fn plain_mode(mode: u64) -> u64 {
    mode & 0o1777
}

/// The program's own descriptor that a path stands for.
fn descriptor_named(path: &[u8]) -> Option<u64> {
    let standard =
        [b"/dev/stdin".as_slice(), b"/dev/stdout", b"/dev/stderr"].iter().position(|name| *name == path);
    let number = path.strip_prefix(b"/dev/fd/").or_else(|| path.strip_prefix(b"/proc/self/fd/"));
    standard.map(|number| number as u64).or_else(|| str::from_utf8(number?).ok()?.parse().ok())
}

/// A device may be written to, but never removed or changed.
fn is_device(place: &Place) -> bool {
    matches!(place.kind, Some(FileType::CharacterDevice | FileType::BlockDevice))
}

/// The policy knows the processes' files only by the name `/proc`.
fn is_in_another_proc(place: &Place) -> bool {
    let is_proc = |file: &Open| {
        rustix::fs::fstatfs(&file.fd).is_ok_and(|found| found.f_type == rustix::fs::PROC_SUPER_MAGIC)
    };
    let is_its_root = || {
        place.kind == Some(FileType::Directory)
            && open_name(&place.folder.fd, place.name.as_bytes()).is_ok_and(|folder| is_proc(&folder))
    };
    !place.path.starts_with("/proc") && (is_proc(&place.folder) || is_its_root())
}

/// Such a path must name a folder, and a lookup follows a link at its end.
fn ends_in_slash(request: &Request, index: usize) -> bool {
    request.text(index).is_ok_and(|path| path.ends_with(b"/"))
}

fn at(place: Place) -> [Operand; 2] {
    [File(place.folder), Name(place.name)]
}

impl Server {
    /// The folder that the path in argument `index` starts from.
    fn start_of(&self, request: &Request, index: usize) -> Result<Arc<Open>, Errno> {
        let folder =
            index.checked_sub(1).filter(|before| request.call.arguments[*before] == Argument::Folder);
        match folder.map(|before| request.arguments[before]).filter(|fd| *fd as i32 != AT_FDCWD) {
            Some(fd) => Ok(self.descriptors.get(fd)?.file),
            None => Ok(self.folder.clone()),
        }
    }

    fn place(&self, request: &Request, index: usize, follow: bool, access: Access) -> Result<Place, Stop> {
        let place = resolve(|| self.start_of(request, index), request.text(index)?, follow)?;
        match self.verdict(request, &place, access) {
            Verdict::ALLOW => Ok(place),
            // Programs probe for many files, and take a refusal harder than an absence.
            verdict if verdict != Verdict::KILL && place.kind.is_none() && access <= Access::Read => {
                Err(Errno::ENOENT.into())
            }
            verdict => Err(Stop::Refused(verdict, Some(place.path))),
        }
    }

    fn verdict(&self, request: &Request, place: &Place, access: Access) -> Verdict {
        use Sysno::{creat, faccessat, faccessat2, open, openat};
        let uses =
            matches!(request.call.number, open | openat | creat | Sysno::access | faccessat | faccessat2);
        if (access >= Access::Write && is_device(place) && !uses) || is_in_another_proc(place) {
            return FORBIDDEN;
        }
        self.policy.judge_path(request.call.number.id() as u32, &request.asked, &place.path, access, false)
    }

    /// The operands for a call whose `flags` may say not to follow a link, or that the path is empty.
    fn subject(
        &self,
        request: &Request,
        index: usize,
        flags: u64,
        access: Access,
    ) -> Result<([Operand; 2], Operand), Stop> {
        let has = |flag: u32| flags as u32 & flag != 0;
        let null = request.buffers[index].is_none() && request.call.number == Sysno::utimensat;
        if !(null || has(AT_EMPTY_PATH) && request.bytes(index).len() <= 1) {
            let follow = !has(AT_SYMLINK_NOFOLLOW) || ends_in_slash(request, index);
            return Ok((at(self.place(request, index, follow, access)?), NO_FOLLOW));
        }
        self.judge(request)?;
        let file = self.start_of(request, index)?;
        if access == Access::Write {
            Self::require_changeable(&file)?;
            let (number, path) = (request.call.number.id() as u32, path_of(&file)?);
            match self.policy.judge_path(number, &request.asked, &path, access, false) {
                Verdict::ALLOW => {}
                verdict => return Err(Stop::Refused(verdict, Some(path))),
            }
        }
        Ok(([File(file), Name(c"".into())], Value((AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW).into())))
    }

    pub fn named(&mut self, request: &mut Request) -> Result<Action, Stop> {
        use Sysno::*;
        let paths =
            || (0..request.call.arguments.len()).filter(|at| request.call.arguments[*at] == Argument::Path);
        let (path, second) = (paths().next().unwrap_or(0), paths().next_back().unwrap_or(0));
        // The arguments after the path are the same in both forms of a call, and zero where one lacks them.
        let after = |count: usize| request.arguments.get(path + count).copied().unwrap_or(0);
        let number = request.call.number;
        let no_follow = if matches!(number, lstat | lchown) { AT_SYMLINK_NOFOLLOW.into() } else { 0 };
        let join = |head: [Operand; 2], tail: Vec<Operand>| head.into_iter().chain(tail).collect::<Vec<_>>();
        let entry = |index, wanted| self.place(request, index, false, wanted).map(at);

        let (number, operands) = match number {
            open | openat => return self.open(request, path, after(1) as u32, after(2)),
            creat => return self.open(request, path, O_CREAT | O_WRONLY | O_TRUNC, after(1)),
            stat | lstat | newfstatat => {
                let (subject, flags) = self.subject(request, path, after(2) | no_follow, Access::Look)?;
                (newfstatat, join(subject, vec![Buffer(path + 1), flags]))
            }
            statx => {
                let (subject, flags) = self.subject(request, path, after(1), Access::Look)?;
                (statx, join(subject, vec![flags, Value(after(2)), Buffer(path + 3)]))
            }
            access | faccessat | faccessat2 => {
                let wanted = if after(1) as u32 & W_OK != 0 { Access::Write } else { Access::Look };
                let (subject, flags) = match self.subject(request, path, after(2), wanted) {
                    // The program only asked.
                    Err(Stop::Refused(verdict, _)) if verdict != Verdict::KILL => {
                        Err(Errno::new(verdict.0 as i32))?
                    }
                    subject => subject?,
                };
                (faccessat2, join(subject, vec![Value(after(1)), flags]))
            }
            readlink | readlinkat if request.text(path)? == b"/proc/self/exe" => {
                self.judge(request)?;
                return Ok(Action::Done(request.fill(path + 1, self.program.as_os_str().as_bytes())));
            }
            readlink | readlinkat => {
                (readlinkat, join(entry(path, Access::Look)?, vec![Buffer(path + 1), Value(after(2))]))
            }
            statfs => {
                let place = self.place(request, path, true, Access::Look)?;
                (fstatfs, vec![File(open_name(&place.folder.fd, place.name.as_bytes())?), Buffer(path + 1)])
            }
            chdir => {
                let place = self.place(request, path, true, Access::Look)?;
                return self.change_folder(open_name(&place.folder.fd, place.name.as_bytes())?);
            }
            truncate => {
                let place = self.place(request, path, true, Access::Write)?;
                let flags = OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY;
                let file =
                    rustix::fs::openat(&place.folder.fd, &place.name, flags, Mode::empty()).map_err(errno)?;
                (ftruncate, vec![File(Open::new(file, true)), Value(after(1))])
            }
            chmod | fchmodat => {
                let (subject, flags) = self.subject(request, path, 0, Access::Write)?;
                (fchmodat2, join(subject, vec![Value(plain_mode(after(1))), flags]))
            }
            chown | lchown | fchownat => {
                let (subject, flags) = self.subject(request, path, after(3) | no_follow, Access::Write)?;
                (fchownat, join(subject, vec![Value(after(1)), Value(after(2)), flags]))
            }
            utimensat => {
                let (subject, flags) = self.subject(request, path, after(2), Access::Write)?;
                (utimensat, join(subject, vec![Buffer(path + 1), flags]))
            }
            mkdir | mkdirat => match self.place(request, path, false, Access::Look) {
                // `mkdir -p` walks down through folders that it may not write to.
                Ok(Place { kind: Some(_), .. }) => Err(Errno::EEXIST)?,
                _ => (mkdirat, join(entry(path, Access::Write)?, vec![Value(plain_mode(after(1)))])),
            },
            rmdir => (unlinkat, join(entry(path, Access::Write)?, vec![Value(AT_REMOVEDIR.into())])),
            unlink | unlinkat => (unlinkat, join(entry(path, Access::Write)?, vec![Value(after(1))])),
            symlink | symlinkat => {
                let [folder, name] = entry(path, Access::Move)?;
                (symlinkat, vec![Buffer(0), folder, name])
            }
            rename | renameat | renameat2 | link | linkat => {
                let (flags, renames) = (request.arguments[4], !matches!(number, link | linkat));
                let from = self.place(
                    request,
                    path,
                    !renames && flags as u32 & AT_SYMLINK_FOLLOW != 0,
                    Access::Move,
                )?;
                let [folder, name] = entry(second, Access::Move)?;
                if ends_in_slash(request, second) && from.kind.is_some_and(|kind| !kind.is_dir()) {
                    Err(Errno::ENOTDIR)?;
                }
                let (number, flags) = if renames { (renameat2, flags) } else { (linkat, 0) };
                (number, join(at(from), vec![folder, name, Value(flags)]))
            }
            _ => Err(Errno::ENOSYS)?,
        };
        // SAFETY: each buffer goes to the same parameter of the `…at` form, with the request's own count.
        Ok(Action::prompt(unsafe { Invocation::new(number, operands) }))
    }

    fn open(&self, request: &Request, index: usize, flags: u32, mode: u64) -> Result<Action, Stop> {
        if let Some(number) = descriptor_named(request.text(index)?) {
            self.judge(request)?;
            let file = self.descriptors.get(number).or(Err(Errno::ENOENT))?.file;
            return Ok(Action::Done(self.descriptors.add(file, flags & O_CLOEXEC != 0, 0)?));
        }
        let writes = flags & (O_ACCMODE | O_CREAT | O_TRUNC | __O_TMPFILE) != 0;
        let slash = ends_in_slash(request, index);
        let follow = slash || (flags & O_NOFOLLOW == 0 && flags & (O_CREAT | O_EXCL) != O_CREAT | O_EXCL);
        let place = self.place(request, index, follow, if writes { Access::Write } else { Access::Read })?;
        if slash && flags & O_CREAT != 0 {
            Err(Errno::EISDIR)?;
        }
        let changeable = !is_device(&place) && self.policy.allows_changes(&place.path);
        let blocks = place.kind == Some(FileType::Fifo);
        let operands = at(place)
            .into_iter()
            .chain([Value((flags | O_NOFOLLOW | O_NOCTTY).into()), Value(plain_mode(mode))]);
        // SAFETY: the one pointer is the name.
        let invocation = unsafe { Invocation::new(Sysno::openat, operands) };
        Ok(Action::Invoke { invocation, changeable, blocks })
    }
}
