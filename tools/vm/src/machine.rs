//! A VM's hardware, as QEMU's arguments.

use crate::emulator::Prepared;
use crate::{Emulator, Encryption, Hardware, hardware, qemu};
use anyhow::Result;
use emulator::with_path;
use snp_abi::state::{COMMAND_PORTS, CONTROL_PORT};
use std::ffi::OsString;
use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

/// Devices of an SEV-SNP guest reach only its shared memory, so they must use its DMA interface.
pub const VIRTIO: &str = "iommu_platform=on,disable-legacy=on";

/// What runs the VM, and the firmware that it starts.
pub enum Host {
    /// SEV-SNP in software, under QEMU's TCG.
    Emulated(Box<Emulator>),
    /// SEV-SNP under KVM, with an IGVM file.
    Hardware(Hardware),
    /// QEMU alone with this OVMF, and no SEV-SNP.
    Plain(Vec<u8>),
    /// This QEMU and OVMF under KVM, with no SVSM: an ordinary VM, or with encryption an SEV-SNP guest.
    Kvm(PathBuf, Vec<u8>, Option<Encryption>),
}

/// The outer VM. A [`crate::Session`] boots it.
pub struct Machine {
    /// It brings the firmware.
    pub host: Host,
    /// The emulator has at most [`crate::MAX_VCPUS`].
    pub vcpus: u16,
    /// In bytes, a multiple of 2 MiB.
    pub memory: u64,
    /// The first is /dev/vda.
    pub disks: Vec<Disk>,
    /// The file in which an image with a TPM keeps its state.
    pub state: Option<PathBuf>,
    /// Under Secure Boot, the shim that verifies a kernel which is booted directly.
    pub shim: Option<PathBuf>,
    /// Passed to QEMU after all others.
    pub qemu_arguments: Vec<OsString>,
}

/// A virtio disk.
#[derive(Clone)]
pub struct Disk {
    /// A regular file or a block device.
    pub path: PathBuf,
    /// Else it is raw, whatever it holds.
    pub qcow2: bool,
    /// QEMU refuses writes.
    pub read_only: bool,
}

/// The part of a QEMU command that depends on the host.
pub(crate) struct Platform {
    pub program: PathBuf,
    /// Unless the emulator gives them.
    arguments: Vec<OsString>,
    pub emulator: Option<Prepared>,
}

impl Platform {
    /// QEMU's whole command line.
    pub fn arguments_with(&self, further: impl Iterator<Item = OsString>) -> Vec<OsString> {
        match &self.emulator {
            Some(emulator) => emulator.machine.qemu_arguments(further),
            None => self.arguments.iter().cloned().chain(further).collect(),
        }
    }
}

/// Reads a size of RAM that the emulator has room for, such as `512M`.
pub fn parse_memory(text: &str) -> Result<u64, text::Error> {
    text::memory(text, *Machine::MEMORY.start()..=emulator::MAX_MEMORY)
}

impl Machine {
    /// The sizes of RAM on hardware. The SVSM maps 64 TiB, and that much RAM starts at 1 TiB.
    pub const MEMORY: RangeInclusive<u64> = 128 << 20..=63 << 40;
    /// The least with which the stock L1's pool has room for several confined programs.
    pub const DEFAULT_MEMORY: u64 = 1536 << 20;

    /// With one vCPU and no disk.
    pub fn new(host: Host) -> Self {
        Self {
            host,
            vcpus: 1,
            memory: Self::DEFAULT_MEMORY,
            disks: Vec::new(),
            state: None,
            shim: None,
            qemu_arguments: Vec::new(),
        }
    }

    /// Writes the files that the arguments name into `scratch`. Unless `lasting`, they may depend on this process.
    pub(crate) fn platform(&self, scratch: &Path, lasting: bool) -> Result<Platform> {
        let size =
            ["-smp", &self.vcpus.to_string(), "-m", &format!("{}M", self.memory >> 20)].map(OsString::from);
        let mut platform = Platform { program: qemu::default_qemu(), arguments: size.into(), emulator: None };
        let bios = |ovmf: &[u8]| {
            let path = scratch.join("OVMF.fd");
            fs::write(&path, ovmf).map(|()| ["-bios".into(), path.into_os_string()])
        };
        match &self.host {
            Host::Emulated(emulator) => {
                platform.emulator = Some(emulator.prepare(self.vcpus, self.memory, scratch, lasting)?);
            }
            Host::Hardware(hardware) => {
                platform.program.clone_from(&hardware.qemu.program);
                platform.arguments.extend(hardware.arguments(self.memory));
            }
            Host::Plain(ovmf) => {
                let fixed = ["-accel", "tcg", "-M", "q35,smm=off", "-cpu", "max,la57=off"];
                platform.arguments.extend(fixed.map(OsString::from).into_iter().chain(bios(ovmf)?));
            }
            Host::Kvm(qemu, ovmf, encryption) => {
                platform.program.clone_from(qemu);
                platform.arguments.extend(hardware::without_svsm(*encryption, self.memory));
                platform.arguments.extend(bios(ovmf)?);
            }
        }
        Ok(platform)
    }

    pub(crate) fn disk_arguments(&self) -> Vec<OsString> {
        let disk = |(index, Disk { path, qcow2, read_only }): (usize, &Disk)| {
            let format = if *qcow2 { "qcow2" } else { "raw" };
            let read_only = if *read_only { "on" } else { "off" };
            let driver = if path.is_file() { "file" } else { "host_device" };
            let drive = format!(
                "if=none,id=disk{index},format={format},read-only={read_only},auto-read-only=off,\
                 file.driver={driver},file.filename="
            );
            let device = format!("virtio-blk-pci,drive=disk{index},{VIRTIO}");
            ["-drive".into(), with_path(&drive, &Path::new(".").join(path)), "-device".into(), device.into()]
        };
        self.disks
            .iter()
            .enumerate()
            .flat_map(disk)
            .chain(self.state.iter().flat_map(|path| state_disk(path)))
            .collect()
    }
}

/// The lock keeps a second VM out. An error reaches the SVSM, and does not pause the VM.
fn state_disk(path: &Path) -> [OsString; 6] {
    let drive = "if=none,id=state,format=raw,cache=writeback,werror=report,auto-read-only=off,\
                 file.driver=file,file.locking=on,file.filename=";
    let controller = format!("isa-ide,id=state-ide,iobase={COMMAND_PORTS:#x},iobase2={CONTROL_PORT:#x}");
    [
        "-drive".into(),
        with_path(drive, &Path::new(".").join(path)),
        "-device".into(),
        controller.into(),
        "-device".into(),
        "ide-hd,bus=state-ide.0,drive=state".into(),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ovmf_under_kvm_is_an_snp_guest_only_with_encryption() {
        let folder = tempfile::tempdir().unwrap();
        let [plain, snp] = [None, Some(Encryption::USUAL)].map(|encryption| {
            let host = Host::Kvm("my-qemu".into(), b"firmware".into(), encryption);
            let platform = Machine::new(host).platform(folder.path(), false).unwrap();
            assert_eq!(platform.program, Path::new("my-qemu"));
            assert_eq!(fs::read(platform.arguments.last().unwrap()).unwrap(), b"firmware");
            platform.arguments.join(" ".as_ref() as &std::ffi::OsStr).into_string().unwrap()
        });
        assert!(plain.contains("-accel kvm") && !plain.contains("sev0"), "{plain}");
        assert!(snp.contains("support=sev0") && snp.contains("sev-snp-guest,id=sev0,cbitpos=51"), "{snp}");
    }
}
