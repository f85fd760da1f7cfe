//! The QEMU that runs the emulator, with the options that pass through, on this process's standard streams.

use super::daemon::Daemon;
use super::monitor::Monitor;
use super::qmp::{Facts, LaunchFacts};
use super::relay::Relays;
use super::syntax::Arguments;
use crate::interrupt::Deferral;
use crate::qemu::{self, POLL_PERIOD, Process};
use anyhow::{Result, ensure};
use rustix::fs::{Access, FlockOperation, access, fcntl_lock};
use rustix::io::{FdFlags, fcntl_setfd};
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::{self, ExitStatus};
use std::thread;

/// What is left of a command line when the emulator has taken its part.
#[derive(Debug, PartialEq)]
pub struct RealQemu {
    pub(super) passed: Arguments,
    monitors: Vec<Monitor>,
    accelerators: Vec<String>,
}

impl RealQemu {
    pub(super) fn new(mut passed: Arguments, accelerators: Vec<String>) -> Result<Self> {
        Ok(Self { monitors: Monitor::take_all(&mut passed)?, passed, accelerators })
    }

    /// Under `-daemonize`, goes on in a new process. Call it before any thread is started.
    pub fn detach(&self) -> Result<Option<Daemon>> {
        self.passed.values("daemonize").next().map(|_| Daemon::detach()).transpose()
    }

    /// A line that would do without KVM gets it where QEMU would. libvirt probes again and again if that is not so.
    fn has_kvm(&self) -> bool {
        let is_usable = || access("/dev/kvm", Access::READ_OK | Access::WRITE_OK).is_ok();
        self.accelerators.first().is_some_and(|first| first == "kvm")
            && (self.accelerators.iter().all(|name| name == "kvm") || is_usable())
    }

    /// `complete` makes the whole command line of the options that pass through. `scratch` must stay until the end.
    pub(super) fn run(
        &self,
        launch: Option<LaunchFacts>,
        daemon: Option<Daemon>,
        scratch: &Path,
        complete: impl FnOnce(Vec<OsString>) -> Vec<OsString>,
    ) -> Result<ExitStatus> {
        let signals = Deferral::begin()?;
        let mut arguments: Vec<_> = self.passed.words().collect();
        let given = self.passed.values("pidfile").next_back().map(PathBuf::from);
        let pid_file = given.clone().unwrap_or(scratch.join("pid"));
        if given.is_none() && daemon.is_some() {
            arguments.extend(["-pidfile".into(), pid_file.clone().into()]);
        }
        // QEMU checks this too, but the VM that holds the file would have lost its monitors' sockets by then.
        let old = File::options().write(true).open(&pid_file);
        let is_held =
            old.is_ok_and(|file| fcntl_lock(file, FlockOperation::NonBlockingLockExclusive).is_err());
        ensure!(!is_held, "cannot create the pid file {}: a running VM holds it", pid_file.display());

        // A socket's path must be short, whatever $TMPDIR is.
        let folder = File::open(scratch)?;
        let mut files = Vec::new();
        let mut listeners = Vec::new();
        let relays = Relays::new(Facts { has_kvm: self.has_kvm(), launch });
        for (index, monitor) in self.monitors.iter().enumerate() {
            let (front, file) = monitor.open()?;
            files.extend(file);
            let inner =
                PathBuf::from(format!("/proc/{}/fd/{}/qmp{index}", process::id(), folder.as_raw_fd()));
            listeners.push(UnixListener::bind(&inner)?);
            relays.start(front, inner);
        }
        for (Monitor { id, waits, .. }, listener) in self.monitors.iter().zip(&listeners) {
            fcntl_setfd(listener, FdFlags::empty())?;
            let device = format!("socket,id={id},fd={},server=on,wait={waits}", listener.as_raw_fd());
            arguments.extend(["-chardev".into(), device.into()]);
        }

        let mut qemu = Process::start(qemu::command(&qemu::real_qemu()?).args(complete(arguments)))?;
        drop(listeners);
        let status = loop {
            signals.check()?;
            if let Some(status) = qemu.ended()? {
                break status;
            }
            thread::sleep(POLL_PERIOD);
        };
        daemon.filter(|_| status.success()).map_or(Ok(status), |daemon| daemon.outlast(&pid_file, &signals))
    }
}
