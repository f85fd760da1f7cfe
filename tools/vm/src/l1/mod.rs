//! The stock L1: Debian's kernel, and an initramfs with busybox, the driver and `nsvsm`.

mod container_guest;
mod debian;
mod initramfs;
mod linux_guest;
mod pool;
mod program;

pub use container_guest::ContainerGuest;
pub(crate) use linux_guest::Purpose;
pub use linux_guest::StockGuest;

use crate::Parts;
use crate::parts::{EMULATOR_ROOT, OUTER_IMAGE, PACKAGED};
use anyhow::{Context, Result, ensure};
use debian::{Debian, modules_in};
use initramfs::Initramfs;
use nested_guest_abi::POOL_KERNEL_ARGUMENT;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const DRIVER: &str = "nested_svsm";

/// A shell command for the stock L1 or the stock guest, and the files in its working directory.
pub struct Job {
    command: OsString,
    files: BTreeMap<String, Vec<u8>>,
    /// The file that the command runs, if that is all it does.
    program: Option<String>,
}

impl Job {
    /// `sh` runs the command, as root.
    pub fn new(command: impl Into<OsString>) -> Self {
        Self { command: command.into(), files: BTreeMap::new(), program: None }
    }

    /// A dynamically linked program brings its libraries along.
    pub fn add_file(&mut self, name: &str, contents: Vec<u8>) -> Result<()> {
        ensure!(Path::new(name).file_name().is_some_and(|plain| plain == name), "{name:?} is no file name");
        ensure!(!self.files.contains_key(name), "two files are named {name}");
        self.files.insert(name.to_owned(), contents);
        Ok(())
    }

    fn pack(&self, archive: &mut Initramfs) -> Result<()> {
        archive.add("job/command", self.command.as_bytes())?;
        self.files.iter().try_for_each(|(name, contents)| {
            archive.add_program(&format!("work/{name}"), contents, &self.files)
        })
    }
}

/// Debian's kernel, with an initramfs of busybox, the driver and `nsvsm`.
pub struct StockL1 {
    debian: Debian,
    /// The folder of our own modules.
    driver: PathBuf,
    nsvsm: PathBuf,
    proxy_kernel: Vec<u8>,
    /// What only some boots need.
    extras: Initramfs,
    linux_loader: Vec<u8>,
}

impl StockL1 {
    /// The guests' pool ends at 256 MiB, and OVMF needs room above it.
    pub const MIN_MEMORY: u64 = 512 << 20;

    /// Fetches and builds what is not cached. `nsvsm` is the program that gets that name in L1.
    pub fn prepare(parts: &Parts, nsvsm: &Path) -> Result<Self> {
        let debian = Debian::fetch(parts.cache())?;
        let driver = debian.driver(parts.cache(), &parts.driver_source()?)?;
        Ok(Self {
            debian,
            driver,
            nsvsm: nsvsm.to_owned(),
            proxy_kernel: Parts::proxy_kernel()?,
            linux_loader: Parts::linux_loader()?,
            extras: Initramfs::default(),
        })
    }

    /// Adds what L1 needs to give a container a network, and to have one itself.
    pub fn add_network(&mut self, parts: &Parts) -> Result<()> {
        self.extras.add_program("bin/passt", &debian::passt(parts.cache())?, &BTreeMap::new())?;
        for (index, module) in self.debian.modules_of("network")?.iter().enumerate() {
            self.extras.add_file(&format!("lib/modules/network/{index}.ko"), module)?;
        }
        Ok(())
    }

    /// Adds what L1 needs to build apps and verify their receipts: the generic guest's parts, the `image` that the VM
    /// boots, and the `root` certificate if the VM is emulated.
    pub fn add_builder(&mut self, image: &[u8], root: Option<&str>) -> Result<()> {
        ContainerGuest::prepare()?.pack(&mut self.extras)?;
        self.extras.add(&format!("{PACKAGED}/{OUTER_IMAGE}"), image)?;
        root.map_or(Ok(()), |root| self.extras.add(&format!("{PACKAGED}/{EMULATOR_ROOT}"), root.as_bytes()))
    }

    /// A bzImage in the cache.
    pub fn kernel(&self) -> PathBuf {
        self.debian.kernel()
    }

    /// Debian's signed `shimx64.efi` in the cache, through which [`Self::kernel`] passes Secure Boot. The first call
    /// fetches it.
    pub fn shim(parts: &Parts) -> Result<PathBuf> {
        debian::shim(parts.cache())
    }

    /// The kernel's command line. A panic ends the VM, and no time goes into probing for more PCI buses. The
    /// check of the timer is off because it fails when the machine under QEMU is busy.
    pub fn command_line() -> String {
        format!(
            "console=ttyS0 earlyprintk=ttyS0 panic=-1 no_timer_check pci=lastbus=0 {POOL_KERNEL_ARGUMENT}"
        )
    }

    /// The modules that a virtio-scsi disk needs, in the order to load them. L1 does not carry them.
    pub fn scsi_modules(&self) -> Result<Vec<PathBuf>> {
        self.debian.modules_of("scsi")
    }

    /// An archive to append to the stock guest's initramfs, so that it can run guests too.
    pub fn driver_archive(&self) -> Result<Vec<u8>> {
        let mut archive = Initramfs::default();
        archive.add_file(&format!("lib/modules/{DRIVER}.ko"), &self.driver.join(format!("{DRIVER}.ko")))?;
        archive.finish()
    }

    /// Without a job, L1 starts a shell on its console.
    pub fn initramfs(&self, job: Option<&Job>) -> Result<Vec<u8>> {
        let mut archive = self.extras.clone();
        archive.add_file("bin/busybox", &self.debian.busybox())?;
        archive.add_nsvsm(&self.nsvsm)?;
        archive.add(&format!("{PACKAGED}/elf/proxy-kernel"), &self.proxy_kernel)?;
        archive.add(&format!("{PACKAGED}/elf/linux-loader"), &self.linux_loader)?;
        let [reports, devices] = self.debian.load_order()?;
        archive.add("etc/modules", format!("{reports}\n{devices} {DRIVER}\n").as_bytes())?;
        let modules = [
            modules_in(&self.debian.folder)?,
            self.debian.modules_of("variables")?,
            modules_in(&self.driver)?,
        ];
        for module in modules.concat() {
            let name = module.file_name().context("a module has no name")?;
            archive.add_file(&format!("lib/modules/{}", name.display()), &module)?;
        }
        if let Some(job) = job {
            job.pack(&mut archive)?;
        }
        // Last, as in the stock guest: a job must not run on files that were cut short.
        archive.add("init", include_bytes!("init.sh"))?;
        archive.finish()
    }
}
