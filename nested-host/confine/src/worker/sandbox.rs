//! A coarser copy of the policy that Linux enforces on the worker, in case a program takes the worker over.

use super::pending::HAS_SIZE_LIMIT;
use super::server::Server;
use crate::Policy;
use confine_kernel::calls::Call;
use linux_raw_sys::general::{F_SETFL, FASYNC, O_RDWR, O_WRONLY};
use linux_raw_sys::net::{AF_INET, AF_INET6, AF_UNIX};
use nested_host::sandbox::{Calls, Place, Sandbox};
use rustix::fs::{Access, AtFlags, Mode, OFlags, accessat, fcntl_getfl, open};
use std::fs::FileType;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use syscalls::Sysno::{self, *};

/// A file that is open only as a path.
struct Held {
    file: OwnedFd,
    path: PathBuf,
}

fn hold(path: &Path) -> Option<Held> {
    let file = open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    Some(Held { file, path: path.into() })
}

/// Opens `path` as the program could: from the root, or from the working directory, which may lie below a closed folder.
fn hold_again(path: &Path) -> Option<OwnedFd> {
    let here = std::env::current_dir().unwrap_or_default();
    let relative = here.ancestors().enumerate().find_map(|(depth, ancestor)| {
        Some(Path::new(&format!("./{}", "../".repeat(depth))).join(path.strip_prefix(ancestor).ok()?))
    });
    hold(path).or_else(|| hold(&relative?)).map(|held| held.file)
}

/// What there is of one of the policy's trees. It is looked up before the worker gives up its privileges, since a folder
/// that is closed to the program's user would pass for the end of the path.
pub struct Site {
    is_writable: bool,
    /// `None` if the tree is missing.
    tree: Option<(Held, FileType)>,
    /// The nearest folder above it that exists.
    above: Option<Held>,
    is_below_root: bool,
}

pub fn survey(policy: &Policy) -> Vec<Site> {
    let site = |(tree, is_writable): (&Path, bool)| {
        let above = tree.ancestors().skip(1).find(|above| above.exists());
        Site {
            is_writable,
            tree: hold(tree).zip(tree.metadata().ok().map(|found| found.file_type())),
            above: above.and_then(hold),
            is_below_root: above.is_some_and(|above| above.parent().is_none()),
        }
    };
    policy.open_trees().into_iter().map(site).collect()
}

impl Site {
    /// Landlock knows files and not names. So a tree that may be made or replaced later needs the folder above it, unless that is `/`.
    fn anchor(self) -> Option<(Held, bool)> {
        let is_open = |above: &Held| accessat(&above.file, ".", Access::WRITE_OK, AtFlags::empty()).is_ok();
        let may_change = self.is_writable && self.above.as_ref().is_some_and(is_open);
        let needs_above = match &self.tree {
            None => !self.is_below_root || may_change,
            Some((_, kind)) if self.is_below_root || kind.is_char_device() || kind.is_block_device() => false,
            Some((_, kind)) => kind.is_file() || may_change,
        };
        let anchor = if needs_above { self.above } else { self.tree.map(|(tree, _)| tree) };
        anchor.map(|anchor| (anchor, self.is_writable))
    }
}

/// Returns files that must stay open. None is the survey's own, since those lead past folders that are closed to the user.
pub fn enter(server: &Server, sites: Vec<Site>) -> io::Result<Vec<OwnedFd>> {
    let anchors = Vec::from_iter(sites.into_iter().filter_map(Site::anchor));
    let kept = anchors.iter().filter_map(|(anchor, _)| hold_again(&anchor.path)).collect();
    // The program may open these again, through /dev/fd.
    let inherited = server.descriptors.files();
    let inherited = inherited
        .iter()
        .filter(|file| !file.kind.is_dir())
        .map(|file| (&file.fd, fcntl_getfl(&file.fd).is_ok_and(|flags| flags.intersects(OFlags::ACCMODE))));
    let places = anchors.iter().map(|(anchor, is_writable)| (&anchor.file, *is_writable)).chain(inherited);
    let places = places.map(|(file, is_writable)| Place { file: file.as_fd(), is_writable }).collect();
    LazyLock::force(&HAS_SIZE_LIMIT);
    Sandbox { culprit: "confine: killed: the worker", calls: calls(&server.policy), places }.enter()?;
    Ok(kept)
}

/// Those that the table forwards, and the few with which the worker serves them.
fn calls(policy: &Policy) -> Calls {
    let find = |call: Sysno, second: u32| Call::find(call.id() as u32, &[0, second.into(), 2, 0, 0, 0]);
    let narrowed = [fcntl, ioctl, Sysno::open, openat, sendto, setsockopt, socket, socketpair];
    let is_plain = |call: &Sysno| !narrowed.contains(call) && !policy.closes(*call);
    let forwarded = Sysno::iter().filter(|&call| find(call, 1).is_some_and(|call| call.forwarded));
    let has_buffer = |&request: &u32| find(ioctl, request).is_some_and(|call| call.arguments.len() == 3);
    let options = (0..64).flat_map(|level| (0..64).map(move |option| [0, level, option, 0, 0, 0]));
    let options = options.filter(|arguments| Call::find(setsockopt.id() as u32, arguments).is_some());
    let allow = |calls: Calls, [_, level, option, ..]: [u64; 6]| {
        calls.with_bits(setsockopt, &[(1, !0, level as u32), (2, !0, option as u32)])
    };
    // Landlock lets any file be opened with both bits of the access mode, and a terminal could then be set up anew.
    let openers = [(Sysno::open, 1), (openat, 2)].into_iter().filter(|&(call, _)| !policy.closes(call));
    let opening = openers.fold(Calls::of_runtime(), |calls, (call, flags)| {
        calls.with_bits(call, &[(flags, O_WRONLY, 0)]).with_bits(call, &[(flags, O_RDWR, 0)])
    });
    options
        .fold(opening, allow)
        .with(forwarded.filter(is_plain))
        .with([fchmodat2, mmap])
        .with_values(process_vm_readv, 0, [std::process::id()])
        .with_values(
            fcntl,
            1,
            (0..0x800).filter(|&command| command != F_SETFL && find(fcntl, command).is_some()),
        )
        // A terminal would send SIGIO to every process in its foreground.
        .with_bits(fcntl, &[(1, !0, F_SETFL), (2, FASYNC, 0)])
        .with_values(ioctl, 1, (0x5400..0x5500).filter(has_buffer))
        .with_values(socket, 0, [AF_INET, AF_INET6].into_iter().filter(|_| !policy.closes(socket)))
        .with(policy.network.then_some(sendto))
        // With a longer address, one of a pair of sockets could send to any that has a path.
        .with_values(sendto, 5, [0, 1])
        .with_values(socketpair, 0, [AF_UNIX])
}
