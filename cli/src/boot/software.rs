//! The hosts that need no SEV-SNP of this machine: the emulator, and QEMU alone.

use super::profile::{HostName, Profile};
use super::{Arguments, Firmware};
use vm::{Host, Parts};

impl Arguments {
    /// The host, and the firmware's file.
    pub(super) fn software_host(
        &self,
        parts: &Parts,
        firmware: Option<Firmware>,
    ) -> anyhow::Result<(Host, Vec<u8>)> {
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
        let mut emulator = parts.emulator_on(plan, self.cpu.signature())?;
        emulator.options.nested = self.host == HostName::Emulated(Profile::Nested);
        self.pipeline.apply(&mut emulator);
        Ok((Host::Emulated(Box::new(emulator)), image))
    }
}
