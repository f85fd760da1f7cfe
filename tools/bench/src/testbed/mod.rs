//! The real places: a VM for each, on the emulator or on hardware.

mod disks;
mod facts;
mod root;
mod running;

use crate::agent::{Reply, Request};
use crate::results::Environment;
use crate::schedule::{self, Tally, Testbed};
use crate::{Device, Journal, Place, Plan};
use anyhow::{Context, Result};
use root::Root;
use running::Running;
use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};
use vm::{
    Deferral, Encryption, Hardware, Host, Job, LinuxRecipe, MAX_VCPUS, Machine, Parts, SnpQemu, StockGuest,
    StockL1, this_program,
};

/// What an L1 with a Linux guest keeps beyond half of its memory, for the guest's context.
const CONTEXT_MIB: u64 = 16;
/// The proxy kernel's window. It fits the pool that every stock L1 has.
const CONFINED_MIB: u32 = 120;
const POLL_PERIOD: Duration = Duration::from_millis(50);

/// What runs the VMs.
pub enum Platform {
    /// Its figures show counts and trends, and not what hardware costs.
    Emulator,
    /// SEV-SNP under KVM, with this QEMU.
    Hardware(PathBuf, Encryption),
}

struct Vms {
    plan: Plan,
    platform: Platform,
    parts: Parts,
    l1: Arc<StockL1>,
    svsm_image: Vec<u8>,
    root: Root,
    files: Vec<PathBuf>,
    running: BTreeMap<Place, Running>,
    /// Last, so that the VMs and their disks are gone before a signal takes effect.
    signals: Deferral,
}

/// Takes the samples that `journal` lacks, after fetching and building what is not cached. The plan's `files` are
/// relative to `folder`, and this very program serves as the agent.
pub fn run(journal: Journal, folder: &Path, platform: Platform, progress: &mut dyn Write) -> Result<Tally> {
    let parts = Parts::open()?;
    let plan = &journal.plan;
    let mut vms = Vms {
        root: Root::prepare(parts.cache(), plan)?,
        l1: Arc::new(StockL1::prepare(&parts, &this_program()?)?),
        svsm_image: parts.svsm_image()?,
        files: plan.files.iter().map(|file| folder.join(file)).collect(),
        plan: plan.clone(),
        platform,
        parts,
        running: BTreeMap::new(),
        signals: Deferral::begin()?,
    };
    schedule::run(journal, &mut vms, progress)
}

impl Vms {
    /// A Linux guest leaves L1 a vCPU of its own, and a confined program needs a second one to end its time slices.
    fn vcpus(&self, place: Place) -> u16 {
        let cpus = u16::from(self.plan.cpus);
        match place {
            Place::Vmpl => cpus + 1,
            Place::Confined => cpus.max(2),
            _ => cpus,
        }
    }

    fn host(&self, place: Place) -> Result<Host> {
        let parts = &self.parts;
        let has_svsm = !matches!(place, Place::Plain | Place::Snp);
        Ok(match &self.platform {
            Platform::Emulator if place == Place::Plain => Host::Plain(parts.ovmf()?),
            Platform::Emulator => {
                let image = if has_svsm {
                    igvm_images::Plan::from_igvm(&self.svsm_image)?
                } else {
                    igvm_images::Plan::from_ovmf(
                        &parts.ovmf()?,
                        &igvm_images::OvmfLaunch::new(self.plan.cpus.into()),
                    )?
                };
                let mut emulator = parts.emulator(image)?;
                emulator.options.nested = place == Place::Keyed || self.vcpus(place) > MAX_VCPUS as u16;
                Host::Emulated(Box::new(emulator))
            }
            Platform::Hardware(qemu, encryption) if has_svsm => {
                Host::Hardware(Hardware::with_svsm(SnpQemu::probe(qemu)?, *encryption, parts)?)
            }
            Platform::Hardware(qemu, encryption) => {
                let encryption = (place == Place::Snp).then_some(*encryption);
                Host::Kvm(qemu.clone(), parts.ovmf()?, encryption)
            }
        })
    }

    /// The script that starts the agent, in the Linux where the commands run.
    fn script(&self, place: Place) -> String {
        let cpus = self.plan.cpus;
        let devices: Vec<_> = self.plan.devices(place).into_iter().map(Device::path).collect();
        let settings = format!("export PLACE={place} CPUS={cpus}; devices='{}'", devices.join(" "));
        format!("{settings} window={CONFINED_MIB}M\n{}", include_str!("place.sh"))
    }

    fn job(&self, place: Place) -> Result<Job> {
        if place.is_nested() {
            return self.job_with_guest(place);
        }
        let mut job = Job::new(self.script(place));
        if self.plan.devices(place).contains(&Device::VirtioScsi) {
            for (index, module) in self.l1.scsi_modules()?.iter().enumerate() {
                job.add_file(&format!("{index:02}.ko"), fs::read(module)?)?;
            }
        }
        Ok(job)
    }

    /// L1 passes its disks and its standard input and output on to the guest.
    fn job_with_guest(&self, place: Place) -> Result<Job> {
        let stock = StockGuest::prepare(&self.parts)?;
        let script = format!("exec </dev/ttyS0; stty raw -echo\n{}", self.script(place));
        let agent = Job::new(script);
        let Plan { cpus, memory_mib, .. } = self.plan;
        let append = StockGuest::QUICK;
        let (options, files) = if place == Place::Keyed {
            let options =
                format!("--keyed --memory {memory_mib}M --kernel kernel --initrd initrd --append '{append}'");
            let initrd = stock.initramfs(&this_program()?, &agent)?;
            (
                options,
                vec![
                    ("image", self.parts.ovmf()?),
                    ("kernel", fs::read(stock.kernel())?),
                    ("initrd", initrd),
                ],
            )
        } else {
            let mut recipe =
                LinuxRecipe { job: Some(agent), append, cpus: Some(cpus), ..LinuxRecipe::default() };
            recipe.memory = Some(u64::from(memory_mib) << 20);
            (String::new(), vec![("image", recipe.build(Some(&stock))?.plan.to_igvm()?)])
        };
        let disks = "$(printf ' --disk %s' /dev/vd?)";
        let mut job = Job::new(format!("nsvsm guest run image {options} --cpus {cpus} {disks}"));
        files.into_iter().try_for_each(|(name, contents)| job.add_file(name, contents))?;
        Ok(job)
    }
}

impl Testbed for Vms {
    fn environment(&self) -> Result<Environment> {
        facts::environment(self)
    }

    fn is_up(&self, place: Place) -> bool {
        self.running.contains_key(&place)
    }

    fn boot(&mut self, place: Place) -> Result<String> {
        let folder = artifacts::Scratch::new("bench")?;
        let mut machine = Machine::new(self.host(place)?);
        let memory = u64::from(self.plan.memory_mib);
        machine.vcpus = match self.platform {
            Platform::Emulator => self.vcpus(place).min(MAX_VCPUS as u16),
            Platform::Hardware(..) => self.vcpus(place),
        };
        machine.memory = if place.is_nested() { 2 * (memory + CONTEXT_MIB) } else { memory } << 20;
        machine.qemu_arguments = disks::attach(self, place, folder.path())?;
        // Only a Linux guest may take memory from the place that is measured.
        let pool =
            if place.is_nested() { StockL1::pool_arguments(machine.memory, true) } else { String::new() };
        let (running, kernel) = Running::start(machine, pool, self.l1.clone(), self.job(place)?, folder)?;
        self.running.insert(place, running);
        Ok(kernel)
    }

    fn ask(&mut self, place: Place, request: &Request) -> Result<Reply> {
        let mut running = self.running.remove(&place).context("its VM is not up")?;
        let reply = running.ask(request)?;
        self.running.insert(place, running);
        Ok(reply)
    }

    fn shut_down(&mut self) {
        self.running.clear();
    }

    fn pause(&self, time: Duration) -> Result<()> {
        let end = Instant::now() + time;
        loop {
            self.signals.check()?;
            match end.checked_duration_since(Instant::now()) {
                Some(left) if !left.is_zero() => thread::sleep(left.min(POLL_PERIOD)),
                _ => return Ok(()),
            }
        }
    }
}
