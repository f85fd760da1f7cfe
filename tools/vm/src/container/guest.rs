//! The image of the generic guest, from its parts.

use crate::{ContainerGuest, LinuxRecipe};
use anyhow::Result;
use container_abi::GUEST_MARK;
use igvm_images::Plan;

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

impl ContainerGuest {
    /// Its launch, which does not depend on its place, its memory or its vCPUs.
    pub fn plan(self, keyed: bool) -> Result<Plan> {
        let recipe = LinuxRecipe {
            kernel: Some(self.kernel),
            initrd: Some(self.initramfs),
            append: &format!(
                "{ARGUMENTS} {SECURITY_MODULES} initcall_blacklist={} {GUEST_MARK}",
                SKIPPED.join(",")
            ),
            has_module: true,
            keyed,
            relocatable: true,
            ..LinuxRecipe::default()
        };
        Ok(recipe.build(None)?.plan)
    }
}
