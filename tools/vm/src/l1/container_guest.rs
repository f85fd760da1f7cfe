//! The generic guest that runs every container: L1's kernel, and an initramfs with its modules and our init.

use super::debian::Debian;
use super::initramfs::Initramfs;
use crate::Parts;
use crate::parts::{PACKAGED, read_packaged, require_builder};
use anyhow::Result;
use std::fs;

/// Init loads this one itself, with parameters.
const UNLISTED: &str = "brd";

/// Where the stock L1 has the two parts, since it can neither fetch nor build them.
const FILES: [&str; 2] = ["container/kernel", "container/initramfs"];

/// The parts of the generic guest. Nothing of an app is in them.
pub struct ContainerGuest {
    pub(crate) kernel: Vec<u8>,
    pub(crate) initramfs: Vec<u8>,
}

impl ContainerGuest {
    /// Fetches and builds what is not cached.
    pub fn prepare() -> Result<Self> {
        if let [Some(kernel), Some(initramfs)] = FILES.map(read_packaged) {
            return Ok(Self { kernel: kernel?, initramfs: initramfs? });
        }
        require_builder()?;
        let parts = Parts::open()?;
        let debian = Debian::fetch(parts.cache())?;
        let mut archive = Initramfs::default();
        archive.add_null_device()?;
        for set in ["base", "scratch", "network"] {
            let mut list = String::new();
            let mut modules = debian.modules_of(set)?;
            // Ours guards every virtio device, so it comes before there is any.
            if let Some(transport) = modules.iter().position(|module| module.ends_with("virtio_mmio.ko")) {
                modules.insert(transport, debian.guest_module(&parts)?);
            }
            for module in modules {
                let name = module.file_stem().unwrap_or_default().to_string_lossy();
                archive.add_file(&format!("modules/{name}.ko"), &module)?;
                list.extend((name != UNLISTED).then(|| format!("{name}\n")));
            }
            archive.add(&format!("modules/{set}"), list.as_bytes())?;
        }
        // Linux goes on after an archive that it could unpack only in part. It then finds no init.
        archive.add("init", &parts.elf("container-init", "container-init")?)?;
        Ok(Self { kernel: fs::read(debian.kernel())?, initramfs: archive.finish()? })
    }

    /// Puts the parts where [`Self::prepare`] finds them in L1.
    pub(super) fn pack(&self, archive: &mut Initramfs) -> Result<()> {
        let mut files = FILES.iter().zip([&self.kernel, &self.initramfs]);
        files.try_for_each(|(name, contents)| archive.add(&format!("{PACKAGED}/{name}"), contents))
    }
}
