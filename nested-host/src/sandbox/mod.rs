//! What a process that serves a guest gives up: root, most system calls, and most files. See docs/internals/sandbox.md.

mod calls;
mod privileges;
mod sys;

pub use calls::Calls;
pub use privileges::{give_up_privileges, unprivileged_user};
pub use sys::fork;

use landlock::{ABI, Access, AccessFs, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope};
use std::io;
use std::os::fd::BorrowedFd;

/// The exit status after a forbidden call. A shell reports the same of any process that seccomp has ended.
pub const FORBIDDEN_CALL: u8 = 128 + libc::SIGSYS as u8;

/// Later versions add rights to use ioctls and to reach sockets by their paths. [`Calls`] limits those, on any kernel.
const FILE_RIGHTS: ABI = ABI::V3;

/// All that a thread, and those that it starts, may still do.
pub struct Sandbox<'a> {
    /// Starts the message about a forbidden call, as in "error: the VMM".
    pub culprit: &'static str,
    /// Any other ends the process.
    pub calls: Calls,
    /// The files, or folders with all that is in them, that it may open.
    pub places: Vec<Place<'a>>,
}

/// A file or a folder that stays within reach.
pub struct Place<'a> {
    /// It may be open only as a path. In /proc and on 9p, Landlock knows a file only while it stays open.
    pub file: BorrowedFd<'a>,
    /// Or else it can only be read.
    pub is_writable: bool,
}

impl Sandbox<'_> {
    /// There is no way back. Where Linux has no Landlock, the limit on calls holds alone.
    pub fn enter(self) -> io::Result<()> {
        let filters = self.calls.compile().map_err(io::Error::other)?;
        restrict_files(self.places).map_err(io::Error::other)?;
        sys::keep_allocator_from_files();
        // The usual hook may open files, for a backtrace.
        std::panic::set_hook(Box::new(|panic| eprintln!("{panic}")));
        sys::report_forbidden_calls(self.culprit)?;
        filters.iter().try_for_each(|filter| seccompiler::apply_filter(filter)).map_err(io::Error::other)
    }
}

fn restrict_files(places: Vec<Place<'_>>) -> Result<(), landlock::RulesetError> {
    let all = AccessFs::from_all(FILE_RIGHTS);
    let mut rules = Ruleset::default().handle_access(all)?.scope(Scope::from_all(ABI::V6))?.create()?;
    for Place { file, is_writable } in places {
        let rights = match is_writable {
            true => all & !(AccessFs::Execute | AccessFs::MakeBlock | AccessFs::MakeChar),
            false => AccessFs::ReadFile | AccessFs::ReadDir,
        };
        // Landlock neither guards nor takes a file that has no place in a file system, such as a pipe.
        match (&mut rules).add_rule(PathBeneath::new(file, rights)) {
            Err(error) if *landlock::Errno::from(&error) != libc::EBADFD => return Err(error),
            _ => {}
        }
    }
    rules.restrict_self().map(drop)
}
