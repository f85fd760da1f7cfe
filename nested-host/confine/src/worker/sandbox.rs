//! A coarser copy of the policy that Linux enforces on the worker, in case a program takes the worker over.

use super::pending::HAS_SIZE_LIMIT;
use super::server::Server;
use crate::Policy;
use confine_kernel::calls::Call;
use linux_raw_sys::net::{AF_INET, AF_INET6, AF_UNIX};
use nested_host::sandbox::{Calls, Place, Sandbox};
use rustix::fs::{Access, Mode, OFlags, access, fcntl_getfl, open};
use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::LazyLock;
use syscalls::Sysno::{self, *};

/// Returns files that must stay open.
pub fn enter(server: &Server) -> io::Result<Vec<(OwnedFd, bool)>> {
    let trees = server.policy.open_trees().into_iter();
    let anchors = BTreeSet::from_iter(
        trees.filter_map(|(tree, is_writable)| Some((anchor(tree, is_writable)?, is_writable))),
    );
    let anchors = Vec::from_iter(anchors.into_iter().filter_map(|(anchor, is_writable)| {
        Some((open(anchor, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?, is_writable))
    }));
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

/// Landlock knows files and not names. So a tree that may be made or replaced later needs the folder above it, unless that is `/`.
fn anchor(tree: &Path, is_writable: bool) -> Option<&Path> {
    let may_change = |folder: &Path| is_writable && access(folder, Access::WRITE_OK).is_ok();
    let Ok(kind) = tree.metadata().map(|found| found.file_type()) else {
        return tree
            .ancestors()
            .find(|above| above.exists())
            .filter(|above| above.parent().is_some() || may_change(above));
    };
    let is_device = kind.is_char_device() || kind.is_block_device();
    let is_replaceable =
        |above: &&Path| above.parent().is_some() && (kind.is_file() || (!is_device && may_change(above)));
    Some(tree.parent().filter(is_replaceable).unwrap_or(tree))
}

/// Those that the table forwards, and the few with which the worker serves them.
fn calls(policy: &Policy) -> Calls {
    let find = |call: Sysno, second: u32| Call::find(call.id() as u32, &[0, second.into(), 2, 0, 0, 0]);
    let is_plain =
        |call: &Sysno| ![fcntl, ioctl, sendto, socket, socketpair].contains(call) && !policy.closes(*call);
    let forwarded = Sysno::iter().filter(|&call| find(call, 1).is_some_and(|call| call.forwarded));
    let has_buffer = |&request: &u32| find(ioctl, request).is_some_and(|call| call.arguments.len() == 3);
    Calls::of_runtime()
        .with(forwarded.filter(is_plain))
        .with([fchmodat2, mmap])
        .with_values(process_vm_readv, 0, [std::process::id()])
        .with_values(fcntl, 1, (0..0x800).filter(|&command| find(fcntl, command).is_some()))
        .with_values(ioctl, 1, (0x5400..0x5500).filter(has_buffer))
        .with_values(socket, 0, [AF_INET, AF_INET6].into_iter().filter(|_| !policy.closes(socket)))
        .with(policy.network.then_some(sendto))
        // With a longer address, one of a pair of sockets could send to any that has a path.
        .with_values(sendto, 5, [0, 1])
        .with_values(socketpair, 0, [AF_UNIX])
}
