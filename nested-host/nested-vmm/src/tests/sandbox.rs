//! A machine that runs in the sandbox, and whose vCPU thread does what a guest that had taken it over would.

use super::{BACKING, FakeBackend, RAM, parts};
use crate::machine::{Machine, Parts};
use crate::memory::Region;
use crate::{Error, sandbox};
use nested_host::sandbox::FORBIDDEN_CALL;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};
use snp_abi::Gpa;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::sync::LazyLock;
use vm_memory::{GuestAddress, MmapRegion};

/// Names the deed of a process that this test has started.
const VARIABLE: &str = "NSVSM_TEST_DEED";

/// It is open from before the sandbox.
static SOCKET: LazyLock<OwnedFd> =
    LazyLock::new(|| rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap());

/// By the system call that ends each. Outside the sandbox, none would have an effect.
const DEEDS: [(&str, fn()); 7] = [
    ("", || ()),
    ("openat", || drop(File::open("/dev/null"))),
    ("socket", || drop(rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None))),
    ("connect", || _ = rustix::net::connect(&*SOCKET, &SocketAddrUnix::new("/dev/null").unwrap())),
    ("execve", || drop(Command::new("/dev/null").exec())),
    ("ioctl", || _ = rustix::fs::ioctl_blksszget(&*SOCKET)),
    ("kill", || _ = rustix::process::test_kill_process(rustix::process::getpid())),
];

fn run_machine(deed: fn()) -> ! {
    LazyLock::force(&SOCKET);
    let backend = FakeBackend { on_run: Some(deed), ..FakeBackend::default() };
    let memory = Region::new(GuestAddress(RAM.start), Gpa(BACKING), MmapRegion::new(1 << 20).unwrap());
    let mut output = Vec::new();
    let parts = Parts { vmsas: vec![(0, Gpa(BACKING + 0x1000))], ..parts(&backend, memory, &mut output) };
    let (input, _writer) = std::io::pipe().unwrap();
    sandbox::enter().unwrap();
    let ending = Machine::new(parts).unwrap().run(Some(input.into()), None);
    process::exit(if matches!(ending, Err(Error::Driver(nested_host::Error::NoNestedRun))) { 7 } else { 1 })
}

#[test]
fn the_running_vmm_cannot_open_a_file_connect_or_execute() {
    if let Ok(call) = std::env::var(VARIABLE) {
        run_machine(DEEDS.iter().find(|(name, _)| *name == call).unwrap().1);
    }
    for (call, _) in DEEDS {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output = command
            .args(["--exact", std::thread::current().name().unwrap()])
            .env(VARIABLE, call)
            .output()
            .unwrap();
        let message =
            format!("error: the VMM made the forbidden system call `{call}`, and has ended with its guest\n");
        let expected = if call.is_empty() { (7, String::new()) } else { (FORBIDDEN_CALL.into(), message) };
        assert_eq!((output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap()), expected);
    }
}
