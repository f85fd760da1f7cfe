//! A coarser copy of the policy that Linux enforces on the worker, in case a program takes the worker over.

use super::pending::HAS_SIZE_LIMIT;
use super::server::Server;
use crate::Policy;
use confine_kernel::calls::Call;
use linux_raw_sys::general::{F_SETFL, FASYNC};
use linux_raw_sys::net::{AF_INET, AF_INET6, AF_UNIX};
use nested_host::sandbox::{Calls, Place, Sandbox};
use rustix::fs::{Access, AtFlags, Mode, OFlags, accessat, fcntl_getfl, open};
use std::fs::FileType;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::LazyLock;
use syscalls::Sysno::{self, *};

/// What there is of one of the policy's trees. It is looked up before the worker gives up its privileges, since a folder
/// that is closed to the program's user would pass for the end of the path.
pub struct Site {
    is_writable: bool,
    /// `None` if the tree is missing.
    tree: Option<(OwnedFd, FileType)>,
    /// The nearest folder above it that exists.
    above: Option<OwnedFd>,
    is_below_root: bool,
}

pub fn survey(policy: &Policy) -> Vec<Site> {
    let hold = |path: &Path| open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok();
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
    fn anchor(self) -> Option<(OwnedFd, bool)> {
        let is_open = |above: &OwnedFd| accessat(above, ".", Access::WRITE_OK, AtFlags::empty()).is_ok();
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

/// Returns files that must stay open.
pub fn enter(server: &Server, sites: Vec<Site>) -> io::Result<Vec<(OwnedFd, bool)>> {
    let anchors = Vec::from_iter(sites.into_iter().filter_map(Site::anchor));
    // The program may open these again, through /dev/fd.
    let inherited = server.descriptors.files();
    let inherited = inherited
        .iter()
        .filter(|file| !file.kind.is_dir())
        .map(|file| (&file.fd, fcntl_getfl(&file.fd).is_ok_and(|flags| flags.intersects(OFlags::ACCMODE))));
    let places = anchors.iter().map(|(file, is_writable)| (file, *is_writable)).chain(inherited);
    let places = places.map(|(file, is_writable)| Place { file: file.as_fd(), is_writable }).collect();
    LazyLock::force(&HAS_SIZE_LIMIT);
    Sandbox { culprit: "confine: killed: the worker", calls: calls(&server.policy), places }.enter()?;
    Ok(anchors)
}

/// Those that the table forwards, and the few with which the worker serves them.
fn calls(policy: &Policy) -> Calls {
    let find = |call: Sysno, second: u32| Call::find(call.id() as u32, &[0, second.into(), 2, 0, 0, 0]);
    let narrowed = [fcntl, ioctl, sendto, setsockopt, socket, socketpair];
    let is_plain = |call: &Sysno| !narrowed.contains(call) && !policy.closes(*call);
    let forwarded = Sysno::iter().filter(|&call| find(call, 1).is_some_and(|call| call.forwarded));
    let has_buffer = |&request: &u32| find(ioctl, request).is_some_and(|call| call.arguments.len() == 3);
    let options = (0..64).flat_map(|level| (0..64).map(move |option| [0, level, option, 0, 0, 0]));
    let options = options.filter(|arguments| Call::find(setsockopt.id() as u32, arguments).is_some());
    let allow = |calls: Calls, [_, level, option, ..]: [u64; 6]| {
        calls.with_bits(setsockopt, &[(1, !0, level as u32), (2, !0, option as u32)])
    };
    options
        .fold(Calls::of_runtime(), allow)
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
