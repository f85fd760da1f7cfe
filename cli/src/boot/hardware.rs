//! `nsvsm boot --hardware`: this machine as the host.

use super::{Arguments, Firmware};
use anyhow::{Context, Result, bail};
use igvm_images::VmsaPlacement;
use vm::{Encryption, Hardware, Host, Parts, SnpQemu};

impl Arguments {
    pub(super) fn probe_hardware(&self) -> Result<(SnpQemu, Encryption)> {
        let mut qemu = SnpQemu::probe(&self.qemu.clone().unwrap_or_else(vm::default_qemu))?;
        qemu.has_planes |= self.device_plane.is_some();
        if qemu.is_emulator() {
            eprintln!("note: this QEMU is nsvsm-qemu, so SEV-SNP is emulated");
        }
        let encryption = Encryption::under(&qemu).or_else(|| {
            let usual = self.dry_run.then_some(Encryption::USUAL)?;
            eprintln!("This CPU has no SEV-SNP. Assuming C-bit {}.", usual.c_bit);
            Some(usual)
        });
        Ok((qemu, encryption.context("this CPU has no SEV-SNP; see nsvsm doctor")?))
    }

    /// The host, and the image's file.
    pub(super) fn hardware_host(
        &self,
        parts: &Parts,
        (qemu, encryption): (SnpQemu, Encryption),
        firmware: Option<Firmware>,
    ) -> Result<(Host, Vec<u8>)> {
        let (mut hardware, image) = match self.image.clone().zip(firmware) {
            Some((path, (image, plan))) => (Hardware::new(qemu, encryption, path, &plan), image),
            None => {
                if qemu.vmsa_placement() == Some(VmsaPlacement::Memory) {
                    eprintln!("note: for this QEMU, the image is that of `nsvsm image build --vmsa memory`");
                }
                let hardware = Hardware::with_recipe(qemu, encryption, parts, self.tpm.recipe())?;
                let image = hardware.plan().to_igvm()?;
                (hardware, image)
            }
        };
        hardware.device_plane = self.device_plane;
        match hardware.vmsa_problem(self.smp.unwrap_or(1), &self.qemu_arguments) {
            Some(problem) if self.dry_run => eprintln!("warning: {problem}"),
            Some(problem) => bail!("{problem}. --dry-run prints the command line all the same"),
            None => {}
        }
        Ok((Host::Hardware(hardware), image))
    }
}
