//! `nsvsm boot`: the outer VM, with a console or one command.

mod check;
mod cpu;
mod fault;
mod hardware;
mod launch;
mod pipeline;
mod profile;
mod software;
mod throttle;
mod tpm;

pub use cpu::CpuOption;
pub use launch::run;
pub use pipeline::PipelineOptions;
pub use profile::Profile;

use crate::failure::Failure;
use crate::files::{self, DiskOption};
use crate::image::LoaderOptions;
use clap::{Args, value_parser};
use igvm_images::Plan;
use profile::HostName;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::Duration;
use tpm::TpmOptions;
use vm::{ChipFile, Machine, Parts, StockL1};

/// The time-out of a command, boot included. A console has none.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Args)]
pub struct Arguments {
    /// An IGVM file, or plain OVMF [default: the SVSM with OVMF, built on first use].
    image: Option<PathBuf>,
    /// What runs the VM.
    #[arg(long, value_enum, default_value = "standard")]
    host: HostName,
    #[command(flatten)]
    loader: LoaderOptions,
    /// Boots this kernel instead of the stock L1's.
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// Boots this initramfs instead of the stock L1's.
    #[arg(long, value_name = "FILE")]
    initrd: Option<PathBuf>,
    /// The kernel's command line [default: console=ttyS0]. In the stock L1, additions to it.
    #[arg(long, value_name = "STRING", allow_hyphen_values = true)]
    append: Option<String>,
    /// A virtio disk: raw, or qcow2 if so named. The firmware boots it if nothing else is asked for.
    #[arg(long, value_name = "FILE[:ro]")]
    disk: Vec<DiskOption>,
    #[command(flatten)]
    tpm: TpmOptions,
    /// The number of vCPUs [default: 2 for our SVSM on the standard profile or on hardware, else 1].
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    smp: Option<u16>,
    #[command(flatten)]
    cpu: CpuOption,
    /// The size of RAM, such as 512M or 6G.
    #[arg(long, value_name = "SIZE", default_value = "1536M", value_parser = |text: &str| text::memory(text, Machine::MEMORY))]
    memory: u64,
    /// Ends the VM after this many seconds; 0 means never [default: 600 with --run, else 0].
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u32>,
    /// Runs a shell command in the stock L1, prints only its output and exits with its status.
    #[arg(long, value_name = "COMMAND", conflicts_with_all = ["kernel", "initrd"])]
    run: Option<OsString>,
    /// Puts a file in the command's working directory.
    #[arg(long, value_name = "FILE", requires = "run")]
    copy: Vec<PathBuf>,
    /// Gives the stock L1 the parts for containers, and sets most of its memory aside for guests, as --host nested does.
    #[arg(long, conflicts_with_all = ["kernel", "initrd"])]
    containers: bool,
    /// Saves the serial console, and with --run the kernel's whole log.
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Saves a line for each GHCB request and RMP change that the emulator sees.
    #[arg(long, value_name = "FILE", conflicts_with = "hardware")]
    trace: Option<PathBuf>,
    /// Saves the emulator's numbers of exits and requests as JSON.
    #[arg(long, value_name = "FILE", conflicts_with = "hardware")]
    exit_counts: Option<PathBuf>,
    #[command(flatten)]
    pipeline: PipelineOptions,
    /// Runs on this machine's SEV-SNP under KVM. Not yet tried on any.
    #[arg(long, conflicts_with_all = ["host", "cpu"])]
    hardware: bool,
    /// The QEMU for --hardware.
    #[arg(long, value_name = "PATH", requires = "hardware")]
    qemu: Option<PathBuf>,
    /// The VMPL at which the image runs L1, for --hardware [default: as the image says, else 1].
    #[arg(long, value_name = "VMPL", requires = "hardware", value_parser = value_parser!(u8).range(0..=3))]
    device_plane: Option<u8>,
    /// Prints QEMU's command line instead of running it.
    #[arg(long, conflicts_with_all = ["run", "log", "exit_counts", "result"])]
    dry_run: bool,
    /// Further arguments for QEMU, such as -s -S for gdb.
    #[arg(last = true, value_name = "QEMU_ARGUMENTS")]
    qemu_arguments: Vec<OsString>,
}

/// The user's image: the file, and its launch.
type Firmware = (Vec<u8>, Plan);

/// A word as a shell reads it back.
pub fn quote(word: &OsStr) -> String {
    let word = word.to_string_lossy();
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.,/=:+%".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// The stock L1, with this very program in it.
pub fn stock_l1(parts: &Parts) -> anyhow::Result<StockL1> {
    StockL1::prepare(parts, &vm::this_program()?)
}

/// For a command that runs the emulator, whose chip is then one of its inputs.
pub fn open_parts() -> Result<Parts, Failure> {
    let parts = Parts::open()?;
    files::protect(ChipFile::locate(parts.cache())?.path())?;
    Ok(parts)
}

impl Arguments {
    fn boots_stock_l1(&self) -> bool {
        self.kernel.is_none() && self.initrd.is_none() && !self.boots_disk()
    }

    fn boots_disk(&self) -> bool {
        let names_linux = self.kernel.is_some() || self.initrd.is_some() || self.append.is_some();
        !self.disk.is_empty() && self.run.is_none() && !names_linux
    }

    fn timeout(&self) -> Option<Duration> {
        match self.timeout {
            None => self.run.as_ref().map(|_| DEFAULT_TIMEOUT),
            Some(0) => None,
            Some(seconds) => Some(Duration::from_secs(seconds.into())),
        }
    }
}
