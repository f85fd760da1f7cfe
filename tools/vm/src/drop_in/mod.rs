//! An SEV-SNP command line for QEMU, split into what the emulator takes over and what passes through.

mod cpus;
mod daemon;
mod firmware;
mod guest;
mod help;
mod machine;
mod monitor;
mod qmp;
mod real_qemu;
mod relay;
mod syntax;
#[allow(unsafe_code)]
mod sys;
#[cfg(test)]
mod tests;

pub use daemon::Daemon;
pub use firmware::Firmware;
pub use guest::SnpGuest;
pub use help::Question;
pub use real_qemu::RealQemu;
pub use syntax::take_own_options;

use crate::interrupt::Deferral;
use crate::{Emulator, parse_memory};
use anyhow::{Context, Result, anyhow, bail, ensure};
use artifacts::Scratch;
use igvm_images::CpuSignature;
use qmp::LaunchFacts;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitStatus;
use syntax::{Arguments, Properties};

/// QEMU's own default.
const DEFAULT_MEMORY: &str = "128M";

/// The devices that offer legacy virtio, which cannot reach a confidential guest's memory.
const TRANSITIONAL_VIRTIO: [&str; 7] = ["9p", "balloon", "blk", "net", "rng", "scsi", "serial"];

/// Each word written to a frame buffer is an exit, so OVMF would spend minutes on clearing the screen.
const NO_DEFAULT_DISPLAY: [&str; 2] = ["-vga", "none"];

/// QEMU's arguments, read.
#[derive(Debug, PartialEq)]
pub struct CommandLine {
    /// `None` for `-machine none`, with which a launcher probes QEMU.
    pub launch: Option<Launch>,
    /// The rest.
    pub qemu: RealQemu,
}

/// What they say of an SEV-SNP launch.
#[derive(Debug, PartialEq)]
pub struct Launch {
    /// What the guest starts from.
    pub firmware: Firmware,
    /// Its `sev-snp-guest`.
    pub guest: SnpGuest,
    /// What `kernel-hashes=on` measures.
    pub measured: Option<DirectBoot>,
    /// The vCPUs' model, which one of the emulator's chips can run.
    pub cpu: CpuSignature,
    /// At most as many as the emulator has.
    pub vcpus: u16,
    /// Bytes of RAM.
    pub memory: u64,
}

/// A kernel that QEMU hands the firmware.
#[derive(Debug, PartialEq)]
pub struct DirectBoot {
    /// From `-kernel`.
    pub kernel: PathBuf,
    /// From `-initrd`.
    pub initrd: Option<PathBuf>,
    /// From `-append`.
    pub append: Option<String>,
}

impl CommandLine {
    /// The error names an option that the emulator cannot honour.
    pub fn parse(words: &[OsString]) -> Result<Self> {
        let mut arguments = Arguments::split(words)?;
        let mut machine = machine::take(&mut arguments)?;
        let accelerators = machine::accelerators(&mut arguments, &mut machine)?;
        let is_probe = machine.get("type") == Some("none");
        let launch = (!is_probe).then(|| Launch::take(&mut arguments, &mut machine)).transpose()?;
        machine::pass_on(machine, &mut arguments);
        Ok(Self { launch, qemu: RealQemu::new(arguments, accelerators)? })
    }
}

impl Launch {
    fn take(arguments: &mut Arguments, machine: &mut Properties) -> Result<Self> {
        machine::refuse_others(arguments)?;
        machine::check(machine).context("-machine")?;
        arguments.take(&["no-hpet"]);
        let guest_id = [machine.text("confidential-guest-support"), machine.text("memory-encryption")];
        let guest_id = guest_id.into_iter().flatten().next();
        let guest = take_object(arguments, &["sev-", "tdx-"], guest_id.as_deref())?;
        let mut guest = guest.context("there is no -object sev-snp-guest; QEMU itself runs other VMs")?;
        let kind = guest.get("qom-type").unwrap_or_default();
        ensure!(kind == "sev-snp-guest", "-object {kind} cannot be emulated, only sev-snp-guest");

        let mut igvm = Vec::from_iter(guest.path("igvm-file"));
        let igvm_id = machine.text("igvm-cfg");
        let igvm_object = take_object(arguments, &["igvm-cfg"], igvm_id.as_deref())?;
        let is_igvm_ignored = igvm_object.is_some() && igvm_id.is_none();
        if let Some(mut object) = igvm_object {
            ensure!(
                guest.get("id-block").is_none(),
                "QEMU discards id-block when it loads igvm-cfg's file; sign that with `nsvsm image sign`"
            );
            igvm.push(object.path("file").context("-object igvm-cfg has no file=")?);
            object.discard(&["qom-type", "id"]);
            object.finish().context("-object igvm-cfg")?;
        }
        let firmware = Firmware::take(arguments, machine, igvm)?;
        let guest =
            SnpGuest::parse(guest, matches!(firmware, Firmware::Igvm(_))).context("-object sev-snp-guest")?;
        let measured = guest.kernel_hashes.then(|| DirectBoot::of(machine)).transpose()?;

        let cpu = arguments.take(&["cpu"]).pop().map(|cpu| cpu.value);
        let cpu = cpus::signature(cpu.as_deref()).context("-cpu")?;
        let (vcpus, topology) = cpus::topology(machine).context("-smp")?;
        arguments.push("smp", topology);
        let memory = machine::memory(arguments, machine)?;
        let memory = parse_memory(memory.as_deref().unwrap_or(DEFAULT_MEMORY));
        let memory = memory.map_err(|problem| anyhow!("-m: {problem}"))?;
        ensure!(
            guest_id.is_some(),
            "without -machine confidential-guest-support=, QEMU starts an ordinary VM"
        );
        ensure!(!is_igvm_ignored, "without -machine igvm-cfg=, QEMU ignores -object igvm-cfg");
        Ok(Self { firmware, guest, measured, cpu, vcpus, memory })
    }

    /// Runs the VM to its end.
    pub fn run(&self, emulator: &Emulator, qemu: &RealQemu, daemon: Option<Daemon>) -> Result<ExitStatus> {
        let _signals = Deferral::begin()?;
        let scratch = Scratch::new("vm")?;
        let prepared = emulator.prepare(self.vcpus, self.memory, scratch.path(), false)?;
        let flash = self.firmware.variable_flash(scratch.path())?;
        let defaults =
            NO_DEFAULT_DISPLAY.map(OsString::from).into_iter().chain(virtio_defaults().map(Into::into));
        let facts = LaunchFacts {
            policy: self.guest.launched_policy(),
            firmware: emulator.chip.model().firmware,
            vcpus: self.vcpus,
        };
        let status = qemu.run(Some(facts), daemon, scratch.path(), |passed| {
            prepared.machine.qemu_arguments(defaults.chain(flash).chain(passed))
        });
        // Under -no-shutdown QEMU outlasts the VM, and a signal ends it.
        prepared.conclude().and(status)
    }
}

impl RealQemu {
    /// Runs it without the emulator, for `-machine none`.
    pub fn probe(&self, daemon: Option<Daemon>) -> Result<ExitStatus> {
        let _signals = Deferral::begin()?;
        let scratch = Scratch::new("probe")?;
        self.run(None, daemon, scratch.path(), |passed| {
            [passed, vec!["-accel".into(), "tcg".into()]].concat()
        })
    }
}

impl DirectBoot {
    fn of(machine: &Properties) -> Result<Self> {
        ensure!(machine.get("dtb").is_none(), "-dtb cannot be emulated with kernel-hashes=on");
        let value = |key| machine.0.iter().find(|(name, _)| name == key).map(|(_, value)| value.clone());
        let append = value("append").map(|text| text.into_string().ok().context("-append is not UTF-8"));
        Ok(Self {
            kernel: value("kernel").context("kernel-hashes=on needs -kernel")?.into(),
            initrd: value("initrd").map(Into::into),
            append: append.transpose()?,
        })
    }
}

/// Takes the objects whose types start so. Returns the one with the machine's `id`, or else the only one.
fn take_object(arguments: &mut Arguments, kinds: &[&str], id: Option<&str>) -> Result<Option<Properties>> {
    let mut objects = arguments.take_lists("object", "qom-type", |object| {
        kinds.iter().any(|kind| object.get("qom-type").is_some_and(|found| found.starts_with(kind)))
    })?;
    if let Some(id) = id {
        objects.retain(|object| object.get("id") == Some(id));
        ensure!(!objects.is_empty(), "-machine names the object {id}, and there is none of that kind");
    }
    if let [first, second, ..] = objects.as_slice() {
        let [first, second] = [first, second].map(|object| object.get("qom-type").unwrap_or_default());
        bail!("-object {first} and -object {second}: -machine must name one of them by its id");
    }
    Ok(objects.pop())
}

/// What QEMU itself does for the devices of a confidential guest.
fn virtio_defaults() -> impl Iterator<Item = String> {
    let modern = TRANSITIONAL_VIRTIO.iter().map(|kind| format!("virtio-{kind}-pci.disable-legacy=on"));
    modern.chain(["virtio-device.iommu_platform=on".into()]).flat_map(|setting| ["-global".into(), setting])
}
