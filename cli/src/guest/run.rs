//! `nsvsm guest run`.

use crate::failure::{Failure, OrBadInput, Outcome, bad_input, exit_with};
use crate::files::{self, DiskOption, Output, Scribe};
use anyhow::{Context, anyhow};
use clap::Args;
use igvm_images::Plan;
use nested_host::{Image, KeyedImage};
use nested_vmm::{Config, Device, Ending, Error, Firmware};
use nsvsm_attest::{parse_report_data, request};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use vm::Disk;

#[derive(Args)]
pub struct Arguments {
    /// The guest's IGVM file, or - for standard input.
    image: PathBuf,
    /// What the guest is asked to attest: up to 64 bytes, padded with zeros [default: random].
    #[arg(long, value_name = "HEX", value_parser = parse_report_data)]
    nonce: Option<[u8; 64]>,
    /// Writes the evidence, the SVSM's anchor and the guest's report, as soon as the guest offers a report.
    #[arg(long, value_name = "FILE")]
    evidence: Option<PathBuf>,
    /// 32 bytes that appear in the guest's reports and are not measured [default: zeros].
    #[arg(long, value_name = "HEX", value_parser = text::hex::<32>)]
    host_data: Option<[u8; 32]>,
    #[command(flatten)]
    board: Board,
    #[command(flatten)]
    keyed: Keyed,
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "With a Linux guest or a keyed one")]
struct Board {
    /// The guest's RAM, such as 512M or 8G [default: as much as a Linux image was built for, else 256M].
    #[arg(long, value_name = "SIZE", value_parser = vm::parse_memory)]
    memory: Option<u64>,
    /// The number of vCPUs [default: as many as a Linux image was built for, else 1].
    #[arg(long, value_name = "N")]
    cpus: Option<u8>,
    /// A virtio disk: a raw image or a block device. The first is /dev/vda.
    #[arg(long, value_name = "FILE[:ro]")]
    disk: Vec<DiskOption>,
    /// A virtio network card on this TAP interface, which is made if there is none. A path is the socket of passt.
    #[arg(long, value_name = "INTERFACE")]
    net: Vec<String>,
    /// A virtio vsock device, with L1's end at this Unix socket.
    #[arg(long, value_name = "PATH")]
    vsock: Option<PathBuf>,
    /// A FIFO whose lines debug the guest: `sysrq KEY`, `nmi` and `exception`.
    #[arg(long, value_name = "FILE")]
    control: Option<PathBuf>,
}

#[derive(Args)]
#[group(id = "keyed-options")]
#[command(next_help_heading = "With a keyed guest")]
struct Keyed {
    /// Gives the guest a memory key of its own. IMAGE is any SEV-SNP image: an IGVM file, or a plain OVMF.
    #[arg(long)]
    keyed: bool,
    /// A kernel for the guest's OVMF to start. It is not measured: `nsvsm image build --keyed` makes an
    /// image in which it is.
    #[arg(long, value_name = "FILE", requires = "keyed")]
    kernel: Option<PathBuf>,
    /// The kernel's initramfs.
    #[arg(long, value_name = "FILE", requires = "kernel")]
    initrd: Option<PathBuf>,
    /// More kernel arguments.
    #[arg(long, value_name = "ARGS", requires = "kernel")]
    append: Option<String>,
}

/// An image that is not relocatable may ask for more memory than `--memory` gives, so an app's must be.
pub fn run(arguments: &Arguments, is_for_app: bool) -> Outcome {
    let require = |is_relocatable: bool| {
        if is_for_app && !is_relocatable {
            bad_input("the app's guest is not a relocatable image")
        } else {
            Ok(())
        }
    };
    let Arguments { board, keyed, .. } = arguments;
    let evidence = arguments.evidence.as_deref().map(Output::new).transpose()?;
    let file = files::read_image(&arguments.image)?;
    let ending = if keyed.keyed {
        let image =
            KeyedImage::from_file(file, board.memory, board.cpus).or_cannot("run", &arguments.image)?;
        require(image.board().is_some_and(|board| board.relocatable))?;
        let firmware = keyed.firmware(&image)?;
        nested_vmm::run_keyed(&image, firmware, arguments.config(&image, evidence)?, &mut io::stdout())
    } else {
        let image = board.fit(file).or_cannot("run", &arguments.image)?;
        require(image.is_relocatable())?;
        nested_vmm::run(&image, arguments.config(&image, evidence)?, &mut io::stdout())
    };
    match ending {
        Ok(Ending::PoweredOff) => Ok(()),
        Ok(Ending::JobFailed(status)) => exit_with(status),
        Ok(ending) => Err(anyhow!("{ending}").into()),
        Err(error @ (Error::Cpus(_) | Error::TooManyDevices(_) | Error::UnknownBoard)) => {
            Err(error).or_bad_input()
        }
        Err(error) => Err(error.into()),
    }
}

impl Arguments {
    /// The files are opened here, since the VMM gives up the right to.
    fn config(&self, image: &Image, evidence: Option<Output>) -> Result<Config, Failure> {
        if image.cooperates() && self.board != Board::default() {
            return bad_input("--memory, --cpus, --disk, --net, --vsock and --control go with a Linux guest");
        }
        if evidence.is_some() && !image.cooperates() && !image.board().is_some_and(|board| board.answers) {
            return bad_input(
                "this image gives L1 no evidence: build it with `--job FILE --evidence`, or have it run \
                 `nsvsm attest request`",
            );
        }
        let disks = self.board.disk.iter().map(|disk| disk.check(false)).collect::<Result<Vec<_>, _>>()?;
        self.board.control.as_deref().map(files::protect).transpose()?;
        // Where the guest cannot run, nothing is made or removed.
        image.require_host()?;

        let mut config = Config::default();
        config.cpus = self.board.cpus;
        config.host_data = self.host_data.unwrap_or_default();
        config.devices = self.board.open(&disks)?;
        config.input = io::stdin().as_fd().try_clone_to_owned().ok();
        config.challenge.nonce =
            self.nonce.map_or_else(request::random_nonce, Ok).context("cannot make a nonce")?;
        if let Some(path) = &self.board.control {
            // Holding a FIFO open for writing too keeps it from ending with its first writer.
            let is_fifo = path.metadata().is_ok_and(|file| file.file_type().is_fifo());
            let file = File::options().read(true).write(is_fifo).open(path);
            config.control = Some(file.or_cannot("read", path)?.into());
        }
        if let Some(output) = evidence {
            output.clear()?;
            config.challenge.evidence = Some(Scribe::start(&output)?);
        }
        Ok(config)
    }
}

impl Keyed {
    fn firmware(&self, image: &KeyedImage) -> Result<Firmware, Failure> {
        let mut firmware = Firmware::default();
        let Some(kernel) = &self.kernel else { return Ok(firmware) };
        if image.board().is_some() {
            return bad_input("--kernel goes with firmware, and this image has a kernel of its own");
        }
        firmware.kernel = files::read(kernel, image.memory())?;
        if !firmware.kernel.starts_with(b"MZ") {
            return bad_input("the kernel is not an EFI program, such as a bzImage with the EFI stub");
        }
        if let Some(initrd) = &self.initrd {
            firmware.initrd = files::read(initrd, image.memory())?;
        }
        firmware.append = self.append.clone().unwrap_or_default();
        Ok(firmware)
    }
}

impl Board {
    /// A `vmpl` guest's image, with this machine.
    fn fit(&self, file: Vec<u8>) -> Result<Image, nested_host::Error> {
        let mut image = Image::from_plan(Plan::from_igvm_buffer(file)?)?;
        if let Some(memory) = self.memory.filter(|_| !image.cooperates()) {
            image = image.with_memory(memory)?;
        }
        image.with_cpus(self.cpus.unwrap_or(1))
    }

    fn open(&self, disks: &[Disk]) -> Result<Vec<Device>, Failure> {
        let disks = disks.iter().map(|Disk { path, read_only, .. }| {
            let open = if *read_only { Device::read_only_disk } else { Device::disk };
            open(path).with_context(|| format!("cannot use the disk {}", path.display()))
        });
        let cards = self
            .net
            .iter()
            .map(|name| Device::net(name).with_context(|| format!("cannot use the interface {name}")));
        let vsock = self
            .vsock
            .iter()
            .map(|path| Device::vsock(path).with_context(|| format!("cannot listen at {}", path.display())));
        disks.chain(cards).chain(vsock).collect::<Result<_, _>>().or_bad_input()
    }
}
