//! The guest's VMM, which is a process of its own because it gives up root.

use crate::{Address, App, Kind, Publish};
use anyhow::{Context, Result, bail, ensure};
use container_abi::GUEST_FILE;
use container_abi::protocol::SCRATCH_PER_MEMORY;
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};

/// What Linux and init need beside the scratch disk's tags.
const LEAST_MEMORY: u64 = 128 << 20;

/// What L1 chooses for one run. None of it is part of the app's identity.
#[derive(Clone)]
pub struct Settings {
    /// In bytes.
    pub memory: u64,
    /// The number of vCPUs.
    pub cpus: u8,
    /// For the receipt.
    pub challenge: [u8; 64],
    /// Each must be one of the app's ports.
    pub publish: Vec<Publish>,
    /// A file or a device that the scratch disk overwrites. By default it is a temporary file.
    pub scratch_disk: Option<PathBuf>,
    /// Where the app's broker listens, if it has one.
    pub broker: Option<Address>,
}

impl Settings {
    /// Finds what does not suit `app`.
    pub fn check(&self, app: &App) -> Result<()> {
        let description = app.initdata.description();
        for Publish { port, tls, .. } in &self.publish {
            ensure!(
                description.ports.contains(port),
                "the app does not open port {port} to L1. That is part of its identity: build it with --publish {port}"
            );
            ensure!(
                !tls || description.tls_ports.contains(port),
                "L1 can read the app's port {port}. That is part of its identity: build it with --publish {port}/tls"
            );
        }
        match (&description.secrets, &self.broker) {
            (Some(_), None) => bail!("the app has a broker: say where it listens with --broker HOST:PORT"),
            (None, Some(_)) => {
                bail!("the app has no broker. That is part of its identity: build it with --broker-key FILE")
            }
            _ => {}
        }
        ensure!(
            description.scratch.is_some() || self.scratch_disk.is_none(),
            "the app has no scratch disk. That is part of its identity: build it with --scratch SIZE"
        );
        let least = LEAST_MEMORY + description.scratch.unwrap_or(0) / SCRATCH_PER_MEMORY;
        let mib = least.next_multiple_of(2 << 20) >> 20;
        ensure!(self.memory >= least, "with its scratch disk, the app needs --memory {mib}M or more");
        Ok(())
    }
}

pub struct Vmm {
    pub process: Child,
    /// It has no name, so that nothing is left of it after a kill.
    pub scratch: Option<File>,
}

/// `nsvsm` is this program. The VMM makes its vsock device at `vsock`, and its card's frames go to `network`.
pub fn start(
    nsvsm: &Path,
    app: &App,
    settings: &Settings,
    folder: &Path,
    vsock: &Path,
    network: Option<&Path>,
) -> Result<Vmm> {
    let mut command = Command::new(nsvsm);
    command.args(["container", "vmm", "--host-data", &hex::encode(app.initdata.host_data())]);
    command.args(["--memory", &format!("{}M", settings.memory >> 20), "--cpus", &settings.cpus.to_string()]);
    command.args((app.kind == Kind::Keyed).then_some("--keyed"));
    let place = std::path::absolute(&app.folder)?;
    let mut root = OsString::from(std::path::absolute(&app.root)?);
    root.push(":ro");
    command.arg("--disk").arg(root).arg("--vsock").arg(vsock);

    let size = app.initdata.description().scratch.filter(|_| settings.scratch_disk.is_none());
    let make = |size| tempfile::tempfile_in(folder).and_then(|file| file.set_len(size).map(|()| file));
    let scratch = size.map(make).transpose().context("cannot make the scratch disk")?;
    let unnamed =
        scratch.as_ref().map(|file| format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd()).into());
    if let Some(disk) = settings.scratch_disk.clone().or(unnamed) {
        command.arg("--disk").arg(std::path::absolute(disk)?);
    }
    if let Some(network) = network {
        command.arg("--net").arg(network);
    }
    // In a group of its own, it gets no signal from the terminal.
    command.arg(place.join(GUEST_FILE)).process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    Ok(Vmm { process: command.spawn().context("cannot start the VMM")?, scratch })
}
