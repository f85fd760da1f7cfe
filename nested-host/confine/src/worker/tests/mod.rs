//! The worker, sent what a broken proxy kernel could send: nothing here has passed the kernel's filter.

mod fuzz;
mod sandbox;

use super::descriptors::{Open, Origin};
use super::notes::Notes;
use super::resolve::open_name;
use super::server::{Server, Step};
use crate::{Policy, Purpose};
use confine_kernel::shared::{Message, SLOT_BYTES, kind};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use syscalls::Errno;
use syscalls::Sysno::{self, *};
use tempfile::TempDir;

const MEMORY: u64 = 1 << 20;
const HERE: Given<'static> = Number(-100i64 as u64);
const WRITE_NEW: Given<'static> = Number((libc::O_WRONLY | libc::O_CREAT) as u64);

#[derive(Clone, Copy)]
enum Given<'a> {
    Number(u64),
    Bytes(&'a [u8]),
    Room(u32),
}
use Given::*;

/// The working directory is `work`, with `in`, `out/` and links. `secret` lies beside it.
struct Bench {
    root: TempDir,
    server: Server,
    output: Vec<u8>,
}

impl Bench {
    fn new(policy: &str) -> Self {
        let root = TempDir::new().unwrap();
        let work = root.path().canonicalize().unwrap().join("work");
        fs::create_dir_all(work.join("out/keys")).unwrap();
        for (name, contents) in [("../secret", "top secret"), ("in", "input"), ("out/keys/key", "key")] {
            fs::write(work.join(name), contents).unwrap();
        }
        for (name, target) in [
            ("near", "in"),
            ("far", "../secret"),
            ("up", ".."),
            ("loop", "loop"),
            ("out/new", "../../planted"),
            ("out/current", "keys"),
            ("latest", "out/current"),
            ("later", "out/absent"),
        ] {
            symlink(target, work.join(name)).unwrap();
        }
        fs::hard_link(work.join("out/keys/key"), work.join("out/twin")).unwrap();
        let policy = format!("version = 1\nwrite = ['out']\n{policy}");
        let policy = Policy::parse(policy.as_bytes(), &work, Purpose::Run).unwrap();
        let nothing = || fs::File::options().read(true).write(true).open("/dev/null").unwrap().into();
        let streams = (0..3).map(|number| (number, nothing())).collect();
        let notes = Notes::new(Box::new(std::io::sink()), 1);
        let mut server = Server::new(policy, "/program".into(), vec![], streams, MEMORY, notes).unwrap();
        server.folder = open_name(rustix::fs::CWD, work.as_os_str().as_bytes()).unwrap();
        Self { root, server, output: Vec::new() }
    }

    fn send(&mut self, message: Message, data: &[u8]) -> Step {
        self.server
            .handle(message, &|buffer| buffer.iter_mut().zip(data).for_each(|(place, byte)| *place = *byte))
    }

    fn step(&mut self, call: Sysno, given: &[Given<'_>]) -> Step {
        let mut message = Message { kind: kind::CALL, number: call.id() as u32, ..Message::default() };
        let mut data = Vec::new();
        for (at, given) in given.iter().enumerate() {
            (message.arguments[at], message.lengths[at]) = match *given {
                Number(value) => (value, 0),
                Room(length) => (1, length),
                Bytes(bytes) => {
                    data.extend(bytes);
                    (1, bytes.len() as u32)
                }
            };
        }
        self.send(message, &data)
    }

    fn call(&mut self, call: Sysno, given: &[Given<'_>]) -> Result<u64, Errno> {
        let (message, output) = match self.step(call, given) {
            Step::Reply(message, output) => (message, output),
            Step::Block(pending) => pending.finish(),
            Step::Kill => panic!("{call} was fatal"),
        };
        self.output = output;
        Errno::from_ret(message.result as usize).map(|value| value as u64)
    }

    fn open(&mut self, path: &str) -> Result<u64, Errno> {
        self.call(openat, &[HERE, Bytes(path.as_bytes())])
    }
}

#[test]
fn a_path_is_judged_by_where_it_leads() {
    let mut bench = Bench::new("read = ['/proc']");
    for path in ["in", "near", "./out//../in", "../work/in", "up/work/near", "out/", "out/keys/.."] {
        assert!(bench.open(path).is_ok(), "{path}");
    }
    let absolute = bench.root.path().join("secret");
    for path in [
        "../secret",
        "far",
        "up/secret",
        "out/../../secret",
        "..",
        "up/",
        absolute.to_str().unwrap(),
        "/proc/self/mem",
    ] {
        assert_eq!(bench.open(path), Err(Errno::EACCES), "{path}");
    }
    let failures = ["loop", "in/", "in/x", "", "../absent"].map(|path| bench.open(path).unwrap_err());
    assert_eq!(failures, [Errno::ELOOP, Errno::ENOTDIR, Errno::ENOTDIR, Errno::ENOENT, Errno::ENOENT]);
    let folder = bench.open("out").unwrap();
    assert_eq!(bench.call(openat, &[Number(folder), Bytes(b"../../secret")]), Err(Errno::EACCES));
    assert_eq!(bench.call(chdir, &[Bytes(b"..")]), Ok(0));
    assert_eq!(bench.open("secret"), Err(Errno::EACCES));
}

#[test]
fn nothing_changes_a_file_outside_the_writable_trees() {
    let mut bench = Bench::new("");
    let input = Bytes(b"in");
    let new = Bytes(b"out/x");
    let file = Number(bench.open("in").unwrap());
    let attempts: [(Sysno, &[Given<'_>]); 12] = [
        (open, &[Bytes(b"out/new"), WRITE_NEW]),
        (open, &[input, Number(libc::O_TRUNC as u64)]),
        (truncate, &[input]),
        (unlink, &[input]),
        (mkdir, &[Bytes(b"folder")]),
        (chmod, &[input]),
        (rename, &[input, new]),
        (link, &[input, new]),
        (Sysno::symlink, &[new, Bytes(b"link")]),
        (fchmod, &[file]),
        (utimensat, &[file]),
        (fchownat, &[file, Bytes(b""), Number(0), Number(0), Number(libc::AT_EMPTY_PATH as u64)]),
    ];
    for (call, given) in attempts {
        assert_eq!(bench.call(call, given), Err(Errno::EACCES), "{call}");
    }
    assert_eq!(bench.call(utimensat, &[HERE, Bytes(b"/dev/null")]), Err(Errno::EACCES));
    let file = Number(bench.call(open, &[new, WRITE_NEW, Number(0o600)]).unwrap());
    assert_eq!(bench.call(writev, &[file, Bytes(b"made"), Number(2)]), Ok(4));
    assert_eq!(bench.call(rename, &[new, Bytes(b"out/y")]), Ok(0));
    assert_eq!(fs::read(bench.root.path().join("work/out/y")).unwrap(), b"made");
}

#[test]
fn the_rules_hold_without_the_kernels_filter() {
    let mut bench = Bench::new(
        "rule = [
            { calls = ['openat'], paths = ['out/keys/key'], action = 'deny', errno = 'EIO' },
            { calls = ['openat'], paths = ['../secret'], action = 'allow' },
            { calls = ['dup'], arguments = [{ index = 0, equals = 1 }], action = 'kill' },
        ]",
    );
    assert_eq!(bench.open("out/keys/key"), Err(Errno::EIO));
    for from in ["out/keys", "out/keys/key"] {
        assert_eq!(bench.call(rename, &[Bytes(from.as_bytes()), Bytes(b"out/moved")]), Err(Errno::EIO));
    }
    assert!(bench.open("far").is_ok() && bench.call(dup, &[Number(2)]).is_ok());
    assert!(matches!(bench.step(dup, &[Number(1 << 32 | 1)]), Step::Kill));
    assert_eq!(bench.call(socket, &[Number(2), Number(1)]), Err(Errno::EACCES));
    for call in [execve, kill, mmap, ptrace] {
        assert_eq!(bench.call(call, &[]), Err(Errno::ENOSYS));
    }
}

#[test]
fn a_rule_holds_for_every_call_and_name_that_does_the_same() {
    let mut bench = Bench::new(
        "rule = [
            { calls = ['open'], paths = ['out/keys'], action = 'deny', errno = 'EIO' },
            { calls = ['unlink'], action = 'deny', errno = 'EBUSY' },
            { calls = ['write'], arguments = [{ index = 0, equals = 1 }], action = 'deny' },
        ]",
    );
    assert_eq!(["out/keys/key", "out/twin"].map(|path| bench.open(path)), [Err(Errno::EIO); 2]);
    assert_eq!(bench.call(unlinkat, &[HERE, Bytes(b"out/new")]), Err(Errno::EBUSY));
    let input = Number(bench.open("in").unwrap());
    let copy = Number(bench.call(dup, &[Number(1)]).unwrap());
    assert_eq!(bench.call(sendfile, &[Number(1), input, Number(0), Number(1)]), Err(Errno::EPERM));
    assert_eq!(bench.call(writev, &[copy, Bytes(b"x"), Number(1)]), Err(Errno::EPERM));
    assert_eq!(bench.call(write, &[Number(2), Bytes(b"x")]), Ok(1));
}

#[test]
fn every_name_for_a_descriptor_leads_to_the_programs_own() {
    let mut bench = Bench::new("rule = [{ calls = ['truncate'], paths = ['out/keys'], action = 'deny' }]");
    assert_eq!(bench.call(pipe, &[Room(8)]).and_then(|_| bench.call(dup2, &[Number(4), Number(1)])), Ok(1));
    symlink("/dev/stdout", bench.root.path().join("work/out/log")).unwrap();
    for name in ["out/log", "/dev/./stdout", "/proc/thread-self/fd/1"] {
        let file = Number(bench.call(open, &[Bytes(name.as_bytes()), WRITE_NEW]).unwrap());
        assert_eq!(bench.call(write, &[file, Bytes(b"x")]), Ok(1));
        assert_eq!(bench.call(stat, &[Bytes(name.as_bytes()), Room(144)]), Ok(0));
        assert_eq!(u32::from(bench.output[25]) << 8 & libc::S_IFMT, libc::S_IFIFO, "{name}");
        assert_eq!(bench.call(chmod, &[Bytes(name.as_bytes())]), Err(Errno::EACCES));
    }
    assert_eq!(bench.call(read, &[Number(3), Room(9)]), Ok(3));
    assert_eq!(
        ["/dev/fd/99", "/proc/self/cwd/in"].map(|path| bench.open(path)),
        [Err(Errno::ENOENT), Err(Errno::EACCES)]
    );
    let key = format!("/dev/fd/{}", bench.call(open, &[Bytes(b"out/keys/key"), WRITE_NEW]).unwrap());
    let emptying = Number((libc::O_WRONLY | libc::O_TRUNC) as u64);
    assert_eq!(bench.call(open, &[Bytes(key.as_bytes()), emptying]), Err(Errno::EPERM));
}

#[test]
fn a_rule_on_descriptors_holds_for_their_duplicates() {
    let mut bench = Bench::new(
        "rule = [
            { calls = ['openat'], arguments = [{ index = 0, equals = 3 }], action = 'deny' },
            { calls = ['sendfile'], arguments = [{ index = 0, equals = 1 }, { index = 1, equals = 4 }], action = 'deny' },
        ]",
    );
    assert_eq!(["out", "in"].map(|path| bench.open(path)), [Ok(3), Ok(4)]);
    let [output, errors, folder, input] =
        [1, 2, 3, 4].map(|fd| Number(bench.call(dup, &[Number(fd)]).unwrap()));
    assert_eq!(bench.call(openat, &[folder, Bytes(b"keys")]), Err(Errno::EPERM));
    assert_eq!(bench.call(sendfile, &[output, input, Number(0), Number(1)]), Err(Errno::EPERM));
    assert_eq!(bench.call(sendfile, &[errors, input, Number(0), Number(1)]), Ok(1));
}

#[test]
fn no_link_on_the_way_to_a_named_path_can_be_changed_for_the_next_run() {
    for policy in ["read = ['latest', 'later']", "read = ['../work/out/current', 'out/absent']"] {
        let mut bench = Bench::new(policy);
        assert_eq!(bench.call(unlink, &[Bytes(b"out/current")]), Err(Errno::EACCES));
        assert_eq!(bench.call(Sysno::symlink, &[Bytes(b"/"), Bytes(b"out/absent")]), Err(Errno::EACCES));
        assert_eq!(bench.call(unlink, &[Bytes(b"out/new")]), Ok(0));
    }
}

#[test]
fn neither_a_descriptor_nor_a_false_count_gets_around_a_rule() {
    let mut bench = Bench::new(
        "rule = [
            { calls = ['utimensat'], paths = ['out/keys'], action = 'deny' },
            { calls = ['read'], arguments = [{ index = 2, equals = 2 }], action = 'allow' },
            { calls = ['read'], action = 'deny' },
        ]",
    );
    let file = Number(bench.open("out/keys/key").unwrap());
    assert_eq!(bench.call(utimensat, &[file]), Err(Errno::EPERM));
    assert_eq!(bench.call(read, &[file, Room(3), Number(2)]), Err(Errno::EPERM));
    assert_eq!(bench.call(read, &[file, Room(2), Number(2)]), Ok(2));
}

#[test]
fn a_network_has_only_internet_sockets() {
    let mut bench = Bench::new("network = true");
    assert!(bench.call(socket, &[Number(2), Number(1)]).is_ok());
    assert_eq!(bench.call(socket, &[Number(1), Number(1)]), Err(Errno::EACCES));
    assert_eq!(bench.call(socketpair, &[Number(1), Number(2), Number(0), Room(8)]), Ok(0));
    let end = Number(bench.output[0].into());
    let address = [b"\x01\0", bench.root.path().join("socket").as_os_str().as_bytes()].concat();
    assert_eq!(bench.call(bind, &[end, Bytes(&address)]), Err(Errno::EACCES));
}

#[test]
fn lengths_come_from_the_buffers_and_numbers_from_the_table() {
    let mut bench = Bench::new("");
    let file = Number(bench.open("in").unwrap());
    assert_eq!(
        (bench.call(read, &[file, Room(2), Number(u64::MAX)]), bench.output.as_slice()),
        (Ok(2), b"in".as_slice())
    );
    assert_eq!(bench.call(fstat, &[file, Room(8)]), Err(Errno::EINVAL));
    assert_eq!(bench.call(read, &[file, Room(u32::MAX)]), Err(Errno::ENOMEM));
    assert_eq!(bench.open("in\0/../../secret"), Err(Errno::EINVAL));
    // One of the worker's own, above every number that the program has.
    let own =
        Open::new(rustix::io::fcntl_dupfd_cloexec(&bench.server.folder.fd, 100).unwrap(), Origin::default());
    assert_eq!(bench.call(fstat, &[Number(own.raw()), Room(144)]), Err(Errno::EBADF));
}

#[test]
fn only_a_call_that_would_wait_goes_to_another_thread() {
    let mut bench = Bench::new("");
    assert_eq!((bench.call(pipe, &[Room(8)]), bench.output.clone()), (Ok(0), vec![3, 0, 0, 0, 4, 0, 0, 0]));
    let Step::Block(reading) = bench.step(read, &[Number(3), Room(9)]) else { panic!("the pipe is empty") };
    assert_eq!(bench.call(write, &[Number(4), Bytes(b"abc")]), Ok(3));
    let sets = [Number(5), Bytes(&[0x18, 0, 0, 0, 0, 0, 0, 0])];
    assert_eq!((bench.call(select, &sets), bench.output[0]), (Ok(1), 8));
    assert_eq!(bench.call(poll, &[Bytes(&[3, 0, 0, 0, 1, 0, 9, 9, 99, 0, 0, 0, 1, 0, 0, 0])]), Ok(2));
    assert_eq!([bench.output[6], bench.output[14]], [1, 0x20]);
    assert_eq!(reading.finish().1, b"abc");
}

#[test]
fn a_read_does_not_race_with_one_that_waits_on_a_duplicate() {
    let mut bench = Bench::new("");
    assert_eq!([bench.call(pipe, &[Room(8)]), bench.call(dup, &[Number(3)])], [Ok(0), Ok(5)]);
    let Step::Block(first) = bench.step(read, &[Number(3), Room(1)]) else { panic!("the pipe is empty") };
    assert_eq!(bench.call(write, &[Number(4), Bytes(b"ab")]), Ok(2));
    assert!(matches!(bench.step(read, &[Number(5), Room(1)]), Step::Block(_)));
    assert_eq!(first.finish().1, b"a");
    assert_eq!(bench.call(read, &[Number(5), Room(1)]), Ok(1));
}

#[test]
fn a_socket_that_lingers_is_closed_on_another_thread() {
    let mut bench = Bench::new("network = true");
    let end = Number(bench.call(socket, &[Number(2), Number(1)]).unwrap());
    let [level, option] = [libc::SOL_SOCKET, libc::SO_LINGER].map(|value| Number(value as u64));
    assert_eq!(bench.call(setsockopt, &[end, level, option, Bytes(&[1, 0, 0, 0, 60, 0, 0, 0])]), Ok(0));
    let Step::Block(closing) = bench.step(close, &[end]) else { panic!("it was closed at once") };
    assert_eq!((bench.call(close, &[end]), closing.finish().0.result), (Err(Errno::EBADF), 0));
}

#[test]
fn a_datagram_goes_out_whole_or_not_at_all() {
    let mut bench = Bench::new("");
    let kind = Number((libc::SOCK_DGRAM | libc::SOCK_NONBLOCK) as u64);
    assert_eq!(bench.call(socketpair, &[Number(1), kind, Number(0), Room(8)]), Ok(0));
    let piece = vec![7; SLOT_BYTES];
    let ahead =
        Message { kind: kind::PUT, arguments: [0, SLOT_BYTES as u64, 0, 0, 0, 0], ..Message::default() };
    bench.send(ahead, &piece);
    let whole = SLOT_BYTES as u32 + 5;
    let staged = SLOT_BYTES as u64;
    let number = write.id() as u32;
    let arguments = [3, 1, 0, 0, 0, 0];
    let lengths = [0, whole, 0, 0, 0, 0];
    bench
        .send(Message { kind: kind::CALL, number, arguments, lengths, staged, ..Message::default() }, &piece);
    assert_eq!(bench.call(read, &[Number(4), Room(2 * whole)]), Ok(whole.into()));
}

#[test]
fn a_path_that_ends_in_a_slash_names_a_folder() {
    let mut bench = Bench::new("");
    assert_eq!(bench.call(lstat, &[Bytes(b"out/current/"), Room(144)]), Ok(0));
    assert!(bench.call(open, &[Bytes(b"out/current/"), Number(libc::O_NOFOLLOW as u64)]).is_ok());
    assert_eq!(bench.call(open, &[Bytes(b"up/"), Number(libc::O_NOFOLLOW as u64)]), Err(Errno::EACCES));
    assert_eq!(bench.call(open, &[Bytes(b"out/x/"), WRITE_NEW]), Err(Errno::EISDIR));
    assert_eq!(bench.call(rename, &[Bytes(b"out/keys/key"), Bytes(b"out/x/")]), Err(Errno::ENOTDIR));
    assert_eq!(bench.call(rename, &[Bytes(b"out/keys"), Bytes(b"out/x/")]), Ok(0));
}

#[test]
fn a_descriptor_does_not_get_around_a_rule_on_a_paths_mode() {
    let mut bench = Bench::new(
        "[[rule]]
        calls = ['chmod']
        paths = ['out/keys']
        arguments = [{ index = 1, mask = 2, equals = 2 }]
        action = 'deny'",
    );
    let [key, other] = ["out/keys/key", "out"].map(|path| Number(bench.open(path).unwrap()));
    assert_eq!(bench.call(chmod, &[Bytes(b"out/keys/key"), Number(0o600)]), Ok(0));
    assert_eq!(bench.call(fchmod, &[key, Number(0o777)]), Err(Errno::EPERM));
    assert_eq!(bench.call(fchmod, &[other, Number(0o700)]), Ok(0));
}
