//! `nsvsm boot`: the outer VM, with a console or one command.

mod hardware;
mod throttle;
mod tpm;

use crate::failure::{Failure, OrBadInput, Outcome, bad_input, exit_with};
use crate::files::{self, DiskOption, Log, Output, Relay, StateFile};
use crate::image::LoaderOptions;
use anyhow::{Context, bail, ensure};
use clap::{Args, ValueEnum, value_parser};
use igvm_images::{OvmfLaunch, Plan, SecureBootKeys};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tpm::TpmOptions;
use vm::{Boot, ChipFile, Host, Job, MAX_MEMORY, MAX_VCPUS, Machine, Parts, Session, StockL1, Throttle};

/// The time-out of a command, boot included. A console has none.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// OVMF and Linux hold several copies of the initramfs at once, below 2 GiB.
const MAX_COPIED_BYTES: u64 = 256 << 20;
const MEMORY_PER_COPIED_BYTE: u64 = 16;

/// For the commands that need SEV-SNP.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Profile {
    /// The emulator: SEV-SNP as KVM with planes offers it. A Linux guest gets vCPUs of its own.
    Standard,
    /// The emulator, with the extensions that contain a guest's kernel and that keyed guests need.
    Nested,
}

impl Profile {
    /// `standard` is the default wherever it can run the guest.
    pub fn is_nested(chosen: Option<Self>, is_keyed: bool) -> anyhow::Result<bool> {
        ensure!(
            !is_keyed || chosen != Some(Self::Standard),
            "a guest with a key of its own needs --host nested"
        );
        Ok(is_keyed || chosen == Some(Self::Nested))
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum HostName {
    /// The emulator: SEV-SNP as KVM with planes offers it. A Linux guest gets vCPUs of its own.
    Standard,
    /// The emulator, with the extensions that contain a guest's kernel and that keyed guests need.
    Nested,
    /// QEMU alone, with no SEV-SNP.
    Plain,
}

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
    /// Makes the emulator answer "busy" to guest requests beyond this rate, such as 2/1s.
    #[arg(long, value_name = "N/TIME", conflicts_with = "hardware", value_parser = throttle::parse)]
    throttle: Option<Throttle>,
    /// Runs on this machine's SEV-SNP under KVM. Not yet tried on any.
    #[arg(long, conflicts_with = "host")]
    hardware: bool,
    /// The QEMU for --hardware.
    #[arg(long, value_name = "PATH", requires = "hardware")]
    qemu: Option<PathBuf>,
    /// The VMPL at which the image runs L1, for --hardware [default: as the image says, else 1].
    #[arg(long, value_name = "VMPL", requires = "hardware", value_parser = value_parser!(u8).range(0..=3))]
    device_plane: Option<u8>,
    /// Prints QEMU's command line instead of running it.
    #[arg(long, conflicts_with_all = ["run", "log", "exit_counts"])]
    dry_run: bool,
    /// Further arguments for QEMU, such as -s -S for gdb.
    #[arg(last = true, value_name = "QEMU_ARGUMENTS")]
    qemu_arguments: Vec<OsString>,
}

/// The user's image: the file, and its launch.
type Firmware = (Vec<u8>, Plan);

pub fn run(mut arguments: Arguments) -> Outcome {
    // Every mistake is reported before anything is fetched or built.
    arguments.check().or_bad_input()?;
    let job = arguments.job()?;
    let state = arguments.tpm.state_file()?;
    let kept_image = state.as_ref().map(StateFile::image).filter(|image| image.exists());
    arguments.image = arguments.image.take().or(kept_image);
    let firmware = arguments.image.as_deref().map(|image| arguments.read_firmware(image)).transpose()?;
    let hardware = arguments.hardware.then(|| arguments.probe_hardware()).transpose()?;
    let disks = arguments.disk.iter().map(|disk| disk.check(true)).collect::<Result<_, _>>()?;
    arguments.kernel.iter().chain(&arguments.initrd).try_for_each(|path| files::protect(path))?;
    let output = |path: &Option<PathBuf>| path.as_deref().map(Output::new).transpose();
    let log = output(&arguments.log).map_err(Failure::into_bad_input)?;
    let trace = output(&arguments.trace)?;
    let exit_counts = output(&arguments.exit_counts)?;
    let parts = open_parts()?;

    // Without nested run, only another vCPU can take one back from a guest.
    let is_svsm = firmware.as_ref().is_none_or(|(_, plan)| plan.boot_parameters().is_some());
    let vcpus = arguments.smp.unwrap_or(if is_svsm && arguments.host == HostName::Standard { 2 } else { 1 });
    let keys = firmware.as_ref().map_or(arguments.tpm.default_keys(), |(_, plan)| plan.secure_boot());
    let (host, image) = match hardware {
        Some(found) => arguments.hardware_host(&parts, found, firmware)?,
        None => arguments.software_host(&parts, firmware)?,
    };
    let mut machine = Machine::new(host);
    if keys == Some(SecureBootKeys::Microsoft) && !arguments.boots_disk() {
        machine.shim = Some(StockL1::shim(&parts)?);
    }
    if let Some(state) = state {
        state.prepare(arguments.image.is_none().then_some(image.as_slice()))?;
        machine.state = Some(state.place);
    }
    machine.vcpus = vcpus;
    machine.memory = arguments.memory;
    machine.disks = disks;
    machine.qemu_arguments.clone_from(&arguments.qemu_arguments);
    let log = log.map(Log::start).transpose()?;
    let trace =
        trace.filter(|_| !arguments.dry_run).map(Log::start).transpose()?.map(Relay::start).transpose()?;
    if let Host::Emulated(emulator) = &mut machine.host {
        emulator.options.trace = trace.as_ref().map(Relay::path).or(arguments.trace.clone());
    }

    let outcome = start(&arguments, &parts, &machine, &image, job, log.as_ref());
    let traced = trace.map(Relay::finish).transpose();
    let counted = match (&machine.host, exit_counts) {
        (Host::Emulated(emulator), Some(output)) => {
            emulator.exit_counts.get().map(|text| output.write(text.as_bytes()))
        }
        _ => None,
    };
    // A file that was lost is named however the VM ended.
    let lost = [traced.err(), counted.and_then(Result::err)].into_iter().flatten();
    lost.fold(outcome, |outcome, error| {
        if let Err(earlier) = outcome {
            earlier.report();
        }
        Err(error.into())
    })
}

fn start(
    arguments: &Arguments,
    parts: &Parts,
    machine: &Machine,
    image: &[u8],
    job: Option<Job>,
    log: Option<&Log>,
) -> Outcome {
    let mut session = Session::new(machine);
    let default = if arguments.boots_stock_l1() { "" } else { "console=ttyS0" };
    session.append = arguments.append.as_deref().unwrap_or(default).into();
    session.timeout = arguments.timeout();
    if let Some(log) = log {
        session.log = Box::new(log);
    }

    let needs_l1 = arguments.kernel.is_none() && (arguments.initrd.is_some() || arguments.boots_stock_l1());
    let mut l1 = needs_l1.then(|| stock_l1(parts)).transpose()?;
    let has_room = machine.memory >= Machine::DEFAULT_MEMORY;
    if let Some(l1) = &mut l1
        && (arguments.containers || (arguments.host == HostName::Nested && has_room))
    {
        let root = match &machine.host {
            Host::Hardware(_) => None,
            Host::Emulated(emulator) => Some(emulator.root_pem()),
            _ => return bad_input("--containers needs SEV-SNP, which --host plain lacks"),
        };
        session.pool = StockL1::pool_arguments(machine.memory, true);
        l1.add_network(parts)?;
        l1.add_builder(image, root.as_deref())?;
    }
    if let Some((l1, job)) = l1.as_ref().zip(job) {
        return exit_with(session.run(l1, &job, &mut io::stdout(), &mut io::stderr())?);
    }
    let kernel = arguments.kernel.clone().or(l1.as_ref().map(StockL1::kernel));
    let boot = match (&l1, &kernel) {
        (Some(l1), _) if arguments.boots_stock_l1() => Boot::Shell(l1),
        (_, Some(kernel)) => Boot::Linux(kernel, arguments.initrd.as_deref()),
        (_, None) => Boot::Disk,
    };
    if arguments.dry_run {
        let words: Vec<_> = session.command_line(&boot)?.iter().map(|word| quote(word)).collect();
        writeln!(io::stdout(), "{}", words.join(" "))?;
    } else {
        session.console(&boot)?;
    }
    Ok(())
}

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

    fn check(&self) -> anyhow::Result<()> {
        for path in self.kernel.iter().chain(&self.initrd) {
            let usable = || {
                ensure!(path.metadata()?.is_file(), "it is not a regular file");
                Ok(File::open(path)?)
            };
            usable().with_context(|| format!("cannot read {}", path.display()))?;
        }
        let emulates = self.trace.is_some() || self.exit_counts.is_some() || self.throttle.is_some();
        ensure!(
            !emulates || self.host != HostName::Plain,
            "--trace, --exit-counts and --throttle need the emulator"
        );
        ensure!(
            !self.tpm.are_given() || self.host != HostName::Plain,
            "--tpm, --secure-boot and --state need the SVSM, which --host plain lacks"
        );
        if self.hardware {
            ensure!(
                self.loader == LoaderOptions::default(),
                "--hardware launches as QEMU does, so it takes neither --loader file nor --zero-pages native"
            );
        } else {
            ensure!(
                self.smp.is_none_or(|vcpus| u32::from(vcpus) <= MAX_VCPUS),
                "--smp takes at most {MAX_VCPUS} without --hardware"
            );
            ensure!(
                self.memory <= MAX_MEMORY,
                "--memory takes at most {}G without --hardware",
                MAX_MEMORY >> 30
            );
        }
        let fits = self.memory >= StockL1::MIN_MEMORY || !self.boots_stock_l1();
        ensure!(fits, "the stock L1 needs --memory {}M or more", StockL1::MIN_MEMORY >> 20);
        Ok(())
    }

    fn job(&self) -> Result<Option<Job>, Failure> {
        let Some(command) = &self.run else { return Ok(None) };
        let mut job = Job::new(command);
        let limit = MAX_COPIED_BYTES.min(self.memory / MEMORY_PER_COPIED_BYTE);
        let mut total = 0;
        for path in &self.copy {
            let contents = files::read(path, MAX_COPIED_BYTES)?;
            total += contents.len() as u64;
            let add = || {
                ensure!(
                    total <= limit,
                    "this --memory has room for {} MiB of files; --disk has no limit",
                    limit >> 20
                );
                job.add_file(
                    path.file_name().and_then(|name| name.to_str()).context("its name is not UTF-8")?,
                    contents,
                )
            };
            add().or_cannot("copy", path)?;
        }
        Ok(Some(job))
    }

    fn read_firmware(&self, image: &Path) -> Result<Firmware, Failure> {
        let bytes = files::read_image(image)?;
        let firmware = || {
            let plan = if self.hardware {
                // That QEMU judges for itself what it can launch.
                self.loader.predict(image, &bytes)?
            } else if !igvm_images::is_igvm(&bytes) {
                Plan::from_ovmf(&bytes, &OvmfLaunch::new(self.smp.unwrap_or(1)))
                    .context("it is not an IGVM file")?
            } else if self.host == HostName::Plain {
                bail!("--host plain takes OVMF, not an IGVM file")
            } else {
                self.loader.launch(image, &bytes)?
            };
            self.tpm.check_image(&plan)?;
            Ok((bytes, plan))
        };
        firmware().or_cannot("boot", image)
    }

    /// The host, and the firmware's file.
    fn software_host(&self, parts: &Parts, firmware: Option<Firmware>) -> anyhow::Result<(Host, Vec<u8>)> {
        if self.host == HostName::Plain {
            let ovmf = firmware.map_or_else(|| parts.ovmf(), |(ovmf, _)| Ok(ovmf))?;
            return Ok((Host::Plain(ovmf.clone()), ovmf));
        }
        let (image, plan) = match firmware {
            Some(firmware) => firmware,
            None => {
                let image = parts.svsm(&self.tpm.recipe())?.plan.to_igvm()?;
                let plan = self.loader.launch("the default image".as_ref(), &image)?;
                (image, plan)
            }
        };
        let mut emulator = parts.emulator(plan)?;
        emulator.options.nested = self.host == HostName::Nested;
        emulator.options.throttle = self.throttle.unwrap_or_default();
        Ok((Host::Emulated(Box::new(emulator)), image))
    }

    fn timeout(&self) -> Option<Duration> {
        match self.timeout {
            None => self.run.as_ref().map(|_| DEFAULT_TIMEOUT),
            Some(0) => None,
            Some(seconds) => Some(Duration::from_secs(seconds.into())),
        }
    }
}
