//! What Linux leaves to a worker that has been taken over, and so asks no policy.

use super::Given::*;
use super::{Bench, WRITE_NEW};
use crate::worker::sandbox;
use nested_host::sandbox::{FORBIDDEN_CALL, fork, give_up_privileges, unprivileged_user};
use rustix::fs::{Mode, OFlags, fcntl_setfl, openat};
use rustix::net::{AddressFamily, SocketType, socket, sockopt};
use rustix::process::{WaitOptions, waitpid};
use std::fs;
use std::io::ErrorKind::PermissionDenied;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use syscalls::{Errno, Sysno};

/// The exit status of a process that does `deed` in the sandbox, with the working directory's path.
fn status(policy: &str, deed: impl FnOnce(&Path) -> bool) -> u8 {
    status_of(policy, |bench| deed(&bench.root.path().join("work")))
}

fn status_of(policy: &str, deed: impl FnOnce(&mut Bench) -> bool) -> u8 {
    let mut bench = Bench::new(policy);
    in_child(files_of(&bench), |()| {
        let _anchors = sandbox::enter(&bench.server, sandbox::survey(&bench.server.policy)).unwrap();
        (!deed(&mut bench)).into()
    })
}

fn files_of(bench: &Bench) -> Vec<i32> {
    let files = bench.server.descriptors.files().into_iter().chain([bench.server.folder.clone()]);
    files.map(|file| file.raw() as i32).collect()
}

fn in_child(kept: Vec<i32>, child: impl FnOnce(()) -> u8) -> u8 {
    let (pid, ()) = fork(kept, (), child).unwrap();
    waitpid(Some(pid), WaitOptions::empty()).unwrap().unwrap().1.exit_status().unwrap() as u8
}

#[test]
fn files_outside_the_policys_trees_are_out_of_reach() {
    let is_refused = |error: std::io::Error| error.kind() == PermissionDenied;
    assert_eq!(
        status("", |work| fs::read(work.join("in")).is_ok() && fs::write(work.join("out/a"), "").is_ok()),
        0
    );
    assert_eq!(
        status("", |work| fs::read(work.join("far")).is_err_and(is_refused)),
        0,
        "is Landlock enabled?"
    );
    assert_eq!(status("", |work| fs::write(work.join("../planted"), "").is_err_and(is_refused)), 0);
    assert_eq!(status("read = ['..']", |work| fs::read(work.join("far")).is_ok()), 0);
}

#[test]
fn a_writable_tree_can_be_removed_and_made_again() {
    let again = |work: &Path| {
        let out = work.join("out");
        fs::remove_dir_all(&out)
            .and_then(|()| fs::create_dir(&out))
            .and_then(|()| fs::write(out.join("a"), ""))
            .is_ok()
    };
    assert_eq!(status("", again), 0);
}

#[test]
fn a_call_that_no_program_could_ask_for_ends_the_worker() {
    let makes = |family| move |_: &Path| socket(family, SocketType::STREAM, None).is_ok();
    assert_eq!(status("", makes(AddressFamily::INET)), FORBIDDEN_CALL);
    assert_eq!(status("network = true", makes(AddressFamily::INET)), 0);
    assert_eq!(status("network = true", makes(AddressFamily::UNIX)), FORBIDDEN_CALL);
    assert_eq!(status("", |_| Command::new("/dev/null").exec().kind() == PermissionDenied), FORBIDDEN_CALL);
}

#[test]
fn a_file_that_others_hold_too_cannot_be_made_to_signal_or_to_drop_what_arrives() {
    let sets = |flags| move |_: &Path| fcntl_setfl(UnixStream::pair().unwrap().0, flags).is_ok();
    assert_eq!(status("", sets(OFlags::NONBLOCK)), 0);
    assert_eq!(status("", sets(OFlags::ASYNC)), FORBIDDEN_CALL);
    let socket = || UnixStream::pair().unwrap().0;
    assert_eq!(status("", |_| sockopt::set_socket_keepalive(socket(), true).is_ok()), 0);
    assert_eq!(status("", |_| sockopt::set_socket_passcred(socket(), true).is_ok()), FORBIDDEN_CALL);
}

#[test]
fn a_tree_below_a_closed_folder_does_not_open_that_folder() {
    let bench = Bench::new("read = ['../closed/tree']");
    let closed = bench.root.path().join("closed");
    let set_mode = |mode| fs::set_permissions(&closed, fs::Permissions::from_mode(mode)).unwrap();
    let child = |()| {
        let folders = ["tree", "other"].map(|name| {
            fs::create_dir_all(closed.join(name)).unwrap();
            fs::File::open(closed.join(name)).unwrap()
        });
        fs::set_permissions(bench.root.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let sites = sandbox::survey(&bench.server.policy);
        set_mode(0);
        give_up_privileges(unprivileged_user()).unwrap();
        let _anchors = sandbox::enter(&bench.server, sites).unwrap();
        let opens = folders.map(|folder| openat(folder, ".", OFlags::RDONLY, Mode::empty()).is_ok());
        (opens != [true, false]).into()
    };
    let status = in_child(files_of(&bench), child);
    set_mode(0o755);
    assert_eq!(status, 0);
}

#[test]
fn no_descriptor_is_left_that_leads_past_a_closed_folder() {
    let bench = Bench::new("read = ['../closed/app/config']");
    let closed = bench.root.path().join("closed");
    let set_mode = |mode| fs::set_permissions(&closed, fs::Permissions::from_mode(mode)).unwrap();
    fs::create_dir_all(closed.join("app")).unwrap();
    for name in ["config", "neighbour"] {
        fs::write(closed.join("app").join(name), "").unwrap();
    }
    let child = |()| {
        let leads_there =
            || (0..256).any(|number| fs::read(format!("/proc/self/fd/{number}/neighbour")).is_ok());
        let sites = sandbox::survey(&bench.server.policy);
        set_mode(0);
        give_up_privileges(unprivileged_user()).unwrap();
        let before = leads_there();
        let _anchors = sandbox::enter(&bench.server, sites).unwrap();
        ([before, leads_there()] != [true, false]).into()
    };
    let status = in_child(files_of(&bench), child);
    set_mode(0o755);
    assert_eq!(status, 0);
}

#[test]
fn the_access_mode_that_landlock_ignores_opens_nothing() {
    let opens = |work: &Path| rustix::fs::open(work.join("far"), OFlags::ACCMODE, Mode::empty()).is_ok();
    assert_eq!(status("", opens), FORBIDDEN_CALL);
    let asks = |bench: &mut Bench| {
        let mut open =
            |flags: OFlags| bench.call(Sysno::open, &[Bytes(b"in"), Number(flags.bits().into()), Number(0)]);
        open(OFlags::ACCMODE) == Err(Errno::EINVAL) && open(OFlags::ACCMODE | OFlags::PATH).is_ok()
    };
    assert_eq!(status_of("", asks), 0);
}

#[test]
fn a_pair_of_sockets_reaches_only_each_other() {
    let to_path = |work: &Path| {
        std::os::unix::net::UnixDatagram::pair().unwrap().0.send_to(b"", work.join("log")).is_ok()
    };
    assert_eq!(status("", to_path), FORBIDDEN_CALL);
    let with_stray_length = |bench: &mut Bench| {
        bench.call(Sysno::socketpair, &[Number(1), Number(2), Number(0), Room(8)]).unwrap();
        bench.call(Sysno::sendto, &[Number(3), Bytes(b"a"), Number(1), Number(0), Number(0), Number(16)])
            == Ok(1)
    };
    assert_eq!(status_of("", with_stray_length), 0);
}

#[test]
fn a_file_that_grows_too_large_is_the_programs_problem() {
    let grow = |bench: &mut Bench| {
        let file = Number(bench.call(Sysno::open, &[Bytes(b"out/a"), WRITE_NEW]).unwrap());
        // In memory, a file may be that large.
        matches!(bench.call(Sysno::ftruncate, &[file, Number(1 << 62)]), Err(Errno::EFBIG) | Ok(0))
    };
    assert_eq!(status_of("", grow), 0);
}

#[test]
fn a_tree_at_the_top_does_not_open_the_root() {
    let reads_root = |_: &Path| fs::read_dir("/").is_ok();
    assert_eq!(status("read = ['/absent']\n[[rule]]\naction = 'allow'\npaths = ['/usr']", reads_root), 1);
}
