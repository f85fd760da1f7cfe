//! One boot of a machine, from QEMU's start to the reason for its end.

use crate::emulator::Prepared;
use crate::hardware::kvm_failure;
use crate::interrupt::Deferral;
use crate::log::Log;
use crate::machine::{Platform, VIRTIO};
use crate::port::Port;
use crate::qemu::{self, POLL_PERIOD, Process};
use crate::{End, Ended, Host, Job, Machine, StockL1};
use anyhow::{Context, Result, bail, ensure};
use artifacts::{Scratch, tool};
use emulator::with_path;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

/// What the firmware starts.
pub enum Boot<'a> {
    /// Whatever it finds on the disks.
    Disk,
    /// A kernel of the user's, and its initramfs.
    Linux(&'a Path, Option<&'a Path>),
    /// A shell in the stock L1.
    Shell(&'a StockL1),
}

/// One boot. QEMU and its files are gone when that ends, even by Ctrl-C.
pub struct Session<'a> {
    machine: &'a Machine,
    /// The kernel's command line. The stock L1 has its own, and this is added to it.
    pub append: String,
    /// The stock L1's arguments for the guests' pool. By default they suit the machine's host and memory.
    pub pool: String,
    /// Counts from QEMU's start.
    pub timeout: Option<Duration>,
    /// Receives the lines of the serial console. With a job, it also gets the kernel's whole log.
    pub log: Box<dyn Write + 'a>,
    /// A named pipe that feeds a job's standard input. It must have a writer for as long as the job runs.
    pub input: Option<&'a Path>,
    /// With `.in` and `.out` after it, two named pipes that are the job's `/dev/channel`.
    pub channel: Option<&'a Path>,
    /// Whether the caller handles Ctrl-C and `kill` itself, so that they do not end a job's VM.
    pub ignores_signals: bool,
    /// Setting this ends a job's VM.
    pub cancel: Option<&'a AtomicBool>,
}

/// QEMU's command line, and the files that it names.
struct Launch {
    platform: Platform,
    arguments: Vec<OsString>,
    last_arguments: Vec<OsString>,
    shim: Option<PathBuf>,
    scratch: Scratch,
    /// Last, so that the files are gone before a signal takes effect.
    signals: Option<Deferral>,
}

impl Launch {
    fn all_arguments(&self) -> Vec<OsString> {
        self.platform.arguments_with(self.arguments.iter().chain(&self.last_arguments).cloned())
    }

    fn add<T: Into<OsString>>(&mut self, flag: &str, value: T) {
        self.arguments.extend([flag.into(), value.into()]);
    }

    fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// Adds a character device whose output can be followed. `backend` ends in the option for a file.
    fn chardev(&mut self, id: &str, backend: &str) -> Result<Port> {
        self.add("-chardev", with_path(&backend.replace("{}", id), &self.path(id)));
        Port::create(&self.path(id))
    }

    fn serial(&mut self, backend: &str) -> Result<Port> {
        self.add("-serial", "chardev:serial");
        self.chardev("serial", backend)
    }

    fn port(&mut self, name: &str) -> Result<Port> {
        self.add("-device", format!("virtserialport,chardev={name},name={name}"));
        self.chardev(name, TO_FILE)
    }

    fn kernel(&mut self, kernel: &Path) {
        self.add("-kernel", kernel);
        self.shim.take().into_iter().for_each(|shim| self.add("-shim", shim));
    }

    fn stock(&mut self, l1: &StockL1, job: Option<&Job>, append: &str) -> Result<()> {
        let initrd = self.path("initrd");
        fs::write(&initrd, l1.initramfs(job)?)
            .with_context(|| format!("cannot write {}", initrd.display()))?;
        self.kernel(&l1.kernel());
        self.add("-initrd", initrd);
        // Each byte on the serial port costs several #VC exceptions, so with a job only errors go there. Linux prints all
        // that it has logged as soon as it meets a console's argument, so this comes first.
        let quiet = if job.is_some() { "quiet " } else { "" };
        self.add("-append", format!("{quiet}{} {append}", StockL1::command_line()).trim_end());
        Ok(())
    }
}

const TO_FILE: &str = "file,id={},path=";
const TO_TERMINAL: &str = "stdio,id={},signal=on,logfile=";

impl<'a> Session<'a> {
    /// With no time-out and no log.
    pub fn new(machine: &'a Machine) -> Self {
        let is_nested = matches!(&machine.host, Host::Emulated(emulator) if emulator.options.nested);
        Self {
            machine,
            pool: StockL1::pool_arguments(machine.memory, is_nested),
            append: String::new(),
            timeout: None,
            log: Box::new(io::sink()),
            input: None,
            channel: None,
            ignores_signals: false,
            cancel: None,
        }
    }

    /// Connects the serial console to standard input and output until the VM powers off.
    pub fn console(mut self, boot: &Boot) -> Result<()> {
        let (launch, serial) = self.console_launch(boot, false)?;
        let mut log = Log::new([serial], &mut self.log);
        let result = supervise(&launch, Stdio::inherit, self.timeout, &mut log, |_| Ok(Progress::Idle));
        // The user has seen the console, so it is not quoted.
        result.and_then(|()| log.check_panic())
    }

    /// Runs the firmware alone until the VM ends. Its serial console goes only to the log.
    pub fn unattended(mut self) -> Result<()> {
        let mut launch = self.launch(false)?;
        let mut log = Log::new([launch.serial(TO_FILE)?], &mut self.log);
        supervise(&launch, Stdio::null, self.timeout, &mut log, |_| Ok(Progress::Idle))
    }

    /// Runs a job in the stock L1, passes its output on as it comes, and returns its exit status.
    pub fn run(
        mut self,
        l1: &StockL1,
        job: &Job,
        stdout: &mut dyn Write,
        stderr: &mut dyn Write,
    ) -> Result<u8> {
        let mut launch = self.launch(false)?;
        // A job has no keyboard, and OVMF would poll for one for a second.
        launch.add("-machine", "i8042=off");
        // Nor has it a driver for these, and to probe them takes many exits. The user's arguments may need them.
        if self.machine.qemu_arguments.is_empty() {
            launch.add("-machine", "sata=off,smbus=off");
        }
        let input = if self.input.is_some() { " job_input=1" } else { "" };
        let channel = if self.channel.is_some() { " job_channel=1" } else { "" };
        // Init waits for the ports, so Linux need not.
        launch.stock(
            l1,
            Some(job),
            &self.stock_arguments(&format!(" driver_async_probe=virtio_console{input}{channel}")),
        )?;
        let serial = launch.serial(TO_FILE)?;
        launch.add("-device", format!("virtio-serial-pci,max_ports=7,ioeventfd=off,{VIRTIO}"));
        let kernel_log = launch.port("log")?;
        let mut out = launch.port("stdout")?;
        let mut err = launch.port("stderr")?;
        // It gets one line: the job's exit status, and how many bytes went to each of the others.
        let mut status_port = launch.port("status")?;
        if let Some(input) = self.input {
            launch.add("-device", "virtserialport,chardev=stdin,name=stdin");
            launch.add("-chardev", with_path("file,id=stdin,path=/dev/null,input-path=", input));
        }
        if let Some(channel) = self.channel {
            launch.add("-device", "virtserialport,chardev=channel,name=channel");
            launch.add("-chardev", with_path("pipe,id=channel,path=", channel));
        }

        let mut log = Log::new([serial, kernel_log], &mut self.log);
        let mut status = Vec::new();
        let mut exit = None;
        let result = supervise(&launch, Stdio::null, self.timeout, &mut log, |log| {
            ensure!(!self.cancel.is_some_and(|cancel| cancel.load(Relaxed)), "cancelled");
            status.extend(status_port.read()?);
            let flowing = pass_on(&mut out, stdout)? | pass_on(&mut err, stderr)?;
            // The status can overtake output that waits in QEMU, so it says how much there is.
            let received = format!(" {} {} {}\n", log.received(), out.received, err.received);
            exit =
                String::from_utf8_lossy(&status).strip_suffix(&received).and_then(|exit| exit.parse().ok());
            Ok(match (exit, flowing) {
                (Some(_), _) => Progress::Done,
                (None, true) => Progress::Flowing,
                (None, false) => Progress::Idle,
            })
        });
        let finish = || {
            result?;
            if let Some(status) = exit {
                return Ok(status);
            }
            log.check_panic()?;
            bail!(End::PoweredOff.with("the VM ended before the command did"))
        };
        finish().map_err(|error| {
            if error.is::<Undelivered>() { error } else { Ended::of(&error).quoting(log.quote()).into() }
        })
    }

    /// The program and the arguments that [`Self::console`] would run. The temporary files that they name
    /// are kept.
    pub fn command_line(self, boot: &Boot) -> Result<Vec<OsString>> {
        let (mut launch, _) = self.console_launch(boot, true)?;
        // Nobody would read the pipe, so QEMU gets to make a file.
        fs::remove_file(launch.path("serial"))?;
        launch.scratch.keep()?;
        Ok([launch.platform.program.clone().into()].into_iter().chain(launch.all_arguments()).collect())
    }

    /// The user's come last, and so count.
    fn stock_arguments(&self, of_job: &str) -> String {
        let has_devices = !(self.machine.disks.is_empty() && self.machine.qemu_arguments.is_empty());
        let acceptance = StockL1::acceptance_arguments(&self.append, has_devices);
        format!("{} {acceptance}{of_job} {}", self.pool, self.append)
    }

    fn console_launch(&self, boot: &Boot, lasting: bool) -> Result<(Launch, Port)> {
        let mut launch = self.launch(lasting)?;
        match *boot {
            Boot::Disk => {}
            Boot::Shell(l1) => launch.stock(l1, None, &self.stock_arguments(""))?,
            Boot::Linux(kernel, initrd) => {
                launch.kernel(kernel);
                launch.add("-append", &self.append);
                initrd.into_iter().for_each(|initrd| launch.add("-initrd", initrd));
            }
        }
        let serial = launch.serial(TO_TERMINAL)?;
        Ok((launch, serial))
    }

    fn launch(&self, lasting: bool) -> Result<Launch> {
        let signals = (!self.ignores_signals).then(Deferral::begin).transpose()?;
        let scratch = Scratch::new("vm")?;
        let platform = self.machine.platform(scratch.path(), lasting)?;
        let fixed = ["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"];
        let arguments = fixed.map(OsString::from).into_iter().chain(self.machine.disk_arguments()).collect();
        Ok(Launch {
            platform,
            arguments,
            last_arguments: self.machine.qemu_arguments.clone(),
            shim: self.machine.shim.clone(),
            scratch,
            signals,
        })
    }
}

/// Marks an error that is no fault of the VM.
#[derive(Debug, thiserror::Error)]
#[error("cannot write the command's output")]
struct Undelivered(#[source] io::Error);

/// Returns whether there was anything to pass on.
fn pass_on(source: &mut Port, sink: &mut dyn Write) -> Result<bool> {
    let bytes = source.read()?;
    sink.write_all(&bytes).and_then(|()| sink.flush()).map_err(Undelivered)?;
    Ok(!bytes.is_empty())
}

enum Progress {
    Idle,
    /// More output may be waiting already.
    Flowing,
    Done,
}

/// Runs QEMU until the VM powers off or `poll` says that it is done. Every other end is an error that explains it.
fn supervise(
    launch: &Launch,
    terminal: fn() -> Stdio,
    timeout: Option<Duration>,
    log: &mut Log,
    mut poll: impl FnMut(&Log) -> Result<Progress>,
) -> Result<()> {
    let errors = launch.path("qemu-errors");
    let mut command = qemu::command(&launch.platform.program);
    command.args(launch.all_arguments());
    if launch.signals.is_none() {
        // The terminal signals a whole group.
        command.process_group(0);
    }
    let emulator = launch.platform.emulator.as_ref();
    let mut qemu =
        Process::start(command.stdin(terminal()).stdout(terminal()).stderr(File::create(&errors)?))?;
    let start = Instant::now();
    let mut watch = || loop {
        let ended = qemu.ended()?;
        launch.signals.as_ref().map(Deferral::check).transpose()?;
        log.poll(false)?;
        let progress = poll(log)?;
        if matches!(progress, Progress::Done) {
            return Ok(());
        }
        if let Some(status) = ended {
            let quoted = tool::tail(&fs::read(&errors)?, 10);
            ensure!(status.success(), End::QemuFailed.with(format!("QEMU failed ({status}):\n{quoted}")));
            return Ok(());
        }
        if emulator.is_none()
            && let Some(failure) = kvm_failure(&String::from_utf8_lossy(&fs::read(&errors)?))
        {
            bail!(End::KvmStopped.with(format!("KVM stopped the VM: {failure}")));
        }
        if let Some(limit) = timeout.filter(|&limit| start.elapsed() > limit) {
            let vcpus = emulator.map(Prepared::whereabouts).transpose()?.unwrap_or_default();
            bail!(End::TimedOut.with(format!("timed out after {} s{vcpus}", limit.as_secs())));
        }
        thread::sleep(if matches!(progress, Progress::Idle) { POLL_PERIOD } else { POLL_PERIOD / 10 });
    };
    let result = watch();
    drop(qemu);
    let logged = log.poll(true);
    // The emulator's reason says more than the exit status of QEMU that follows from it.
    let result = emulator.map_or(Ok(()), Prepared::conclude).and(result).and(logged);
    result.map_err(|error| log.blame_panic(error))
}
