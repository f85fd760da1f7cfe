//! The kernel's file systems, modules and settings.

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::mount::MountFlags;
use std::ffi::CString;
use std::fs::{self, File};

const SETTINGS: [(&str, &str); 10] = [
    // The kernel starts no helper, which would have all privileges.
    ("kernel/modprobe", "\n"),
    ("kernel/core_pattern", "core"),
    // The watch reads these messages.
    ("kernel/print-fatal-signals", "1"),
    ("kernel/printk_ratelimit", "0"),
    // It makes sockets without a system call that the filter could see.
    ("kernel/io_uring_disabled", "2"),
    ("user/max_user_namespaces", "0"),
    // L1 chooses the size of the memory. So no call may fail for want of it, which a workload could pass over.
    ("vm/overcommit_memory", "1"),
    // As under Docker.
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
    ("net/ipv6/conf/default/disable_ipv6", "1"),
];

const GROUP: &str = "/groups/workload";
/// The bytes that the workload leaves to init, which must be able to say that memory ran out.
const RESERVE: u64 = 12 << 20;

/// Makes the folder if there is none.
pub fn mount(kind: &str, folder: &str, flags: MountFlags, options: &str) -> Result<()> {
    mount_from(kind, kind, folder, flags, options)
}

pub fn mount_from(source: &str, kind: &str, folder: &str, flags: MountFlags, options: &str) -> Result<()> {
    let mount = || -> Result<()> {
        fs::create_dir_all(folder)?;
        Ok(rustix::mount::mount(source, folder, kind, flags, &*CString::new(options)?)?)
    };
    mount().with_context(|| format!("cannot mount {kind}"))
}

pub fn set(name: &str, value: &str) -> Result<()> {
    fs::write(format!("/proc/sys/{name}"), value).with_context(|| format!("cannot set {name}"))
}

/// Loads no driver, so L1 has had no say yet.
pub fn prepare() -> Result<()> {
    mount("devtmpfs", "/dev", MountFlags::empty(), "")?;
    mount("proc", "/proc", MountFlags::empty(), "")?;
    mount("sysfs", "/sys", MountFlags::empty(), "")?;
    SETTINGS.iter().try_for_each(|(name, value)| set(name, value))
}

/// All that init needs to speak to L1 and ask for a report.
pub fn load_drivers() -> Result<()> {
    load_modules("base")?;
    mount("configfs", "/sys/kernel/config", MountFlags::empty(), "")
}

/// Loads those that the file `/modules/SET` lists.
pub fn load_modules(set: &str) -> Result<()> {
    fs::read_to_string(format!("/modules/{set}"))?.lines().try_for_each(|name| load_module(name, ""))
}

pub fn load_module(name: &str, parameters: &str) -> Result<()> {
    let file = File::open(format!("/modules/{name}.ko"))?;
    match rustix::system::finit_module(file, &CString::new(parameters)?, 0) {
        // Another set had it, or it is for instructions or a device that this machine lacks.
        Err(Errno::EXIST | Errno::NODEV) => Ok(()),
        result => result.with_context(|| format!("cannot load the module {name}")),
    }
}

/// From here on, not even init can add code to the kernel.
pub fn seal() -> Result<()> {
    set("kernel/modules_disabled", "1")?;
    Ok(fs::remove_dir_all("/modules")?)
}

/// Makes a control group that may have the memory that is still free. What the workload writes counts, too.
pub fn limit_workload() -> Result<()> {
    mount("cgroup2", "/groups", MountFlags::empty(), "")?;
    fs::write("/groups/cgroup.subtree_control", "+memory")?;
    fs::create_dir(GROUP)?;
    let facts = fs::read_to_string("/proc/meminfo")?;
    let mut words = facts.split_whitespace().skip_while(|&word| word != "MemAvailable:");
    let kib: u64 = words.nth(1).context("Linux does not say how much memory is free")?.parse()?;
    Ok(fs::write(format!("{GROUP}/memory.max"), (kib << 10).saturating_sub(RESERVE).to_string())?)
}

/// Puts this process in that group.
pub fn join_workload() -> Result<()> {
    Ok(fs::write(format!("{GROUP}/cgroup.procs"), "0")?)
}

/// The bytes of RAM that Linux has.
pub fn memory() -> u64 {
    let facts = rustix::system::sysinfo();
    facts.totalram * u64::from(facts.mem_unit)
}
