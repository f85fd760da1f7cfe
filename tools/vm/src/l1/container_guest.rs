//! The generic guest that runs every container: L1's kernel, and an initramfs with its modules and our init.

use super::debian::Debian;
use super::initramfs::Initramfs;
use crate::parts::{PACKAGED, read_packaged};
use crate::{LinuxRecipe, Parts};
use anyhow::Result;
use container_abi::GUEST_MARK;
use igvm_images::Plan;
use std::fs;

/// It has no serial port. `StockGuest::QUICK` gives the reasons for the rest.
const ARGUMENTS: &str = "quiet cryptomgr.notests tsc=reliable 8250.nr_uarts=0";

/// The other security modules enforce nothing without a policy, and the guest has none for them.
const SECURITY_MODULES: &str = "lsm=lockdown,yama,landlock";

/// Slow parts of the kernel's start that serve no workload.
const SKIPPED: [&str; 10] = [
    // Tracing, BPF's type information and the allocator's statistics, which are out of its reach.
    "trace_eval_init",
    "tracer_init_tracefs",
    "ftrace_check_for_weak_functions",
    "btf_module_init",
    "bpf_dummy_struct_ops_init",
    "bpf_tcp_ca_kfunc_init",
    "slab_sysfs_init",
    // The key for modules' signatures, which Linux does not demand. Init loads measured ones, and then forbids more.
    "load_system_certificate_list",
    // A self-test, and timing noise for the crypto API's generator, which `getrandom` seeds too.
    "crypto_kdf108_init",
    "jent_mod_init",
];

/// Init loads this one itself, with parameters.
const UNLISTED: &str = "brd";

/// Where the stock L1 has the two parts, since it can neither fetch nor build them.
const FILES: [&str; 2] = ["container/kernel", "container/initramfs"];

/// The parts of the generic guest. Nothing of an app is in them.
pub struct ContainerGuest {
    kernel: Vec<u8>,
    initramfs: Vec<u8>,
}

impl ContainerGuest {
    /// Fetches and builds what is not cached.
    pub fn prepare() -> Result<Self> {
        if let [Some(kernel), Some(initramfs)] = FILES.map(read_packaged) {
            return Ok(Self { kernel: kernel?, initramfs: initramfs? });
        }
        let parts = Parts::open()?;
        let debian = Debian::fetch(parts.cache())?;
        let mut archive = Initramfs::default();
        archive.add_null_device()?;
        for set in ["base", "scratch", "network"] {
            let mut list = String::new();
            for module in debian.modules_of(set)? {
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

    /// Its launch, which does not depend on its place, its memory or its vCPUs.
    pub fn plan(self, keyed: bool) -> Result<Plan> {
        let recipe = LinuxRecipe {
            kernel: Some(self.kernel),
            initrd: Some(self.initramfs),
            append: &format!(
                "{ARGUMENTS} {SECURITY_MODULES} initcall_blacklist={} {GUEST_MARK}",
                SKIPPED.join(",")
            ),
            keyed,
            relocatable: true,
            ..LinuxRecipe::default()
        };
        Ok(recipe.build(None)?.plan)
    }

    /// Puts the parts where [`Self::prepare`] finds them in L1.
    pub(super) fn pack(&self, archive: &mut Initramfs) -> Result<()> {
        let mut files = FILES.iter().zip([&self.kernel, &self.initramfs]);
        files.try_for_each(|(name, contents)| archive.add(&format!("{PACKAGED}/{name}"), contents))
    }
}
