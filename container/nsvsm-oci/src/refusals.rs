//! The settings that a guest cannot honour, and whose silent loss would change a result or weaken a protection.

use crate::config::{Config, Mount};
use crate::mounts;
use anyhow::{Result, ensure};
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::PathBuf;

/// Each setting that must be absent or empty, and what it asks for.
const UNSUPPORTED: [(&str, &str); 17] = [
    ("/process/terminal", "a terminal (-t)"),
    ("/root/readonly", "a root that refuses writes (--read-only)"),
    ("/hooks", "hooks"),
    ("/domainname", "a domain name"),
    ("/linux/devices", "L1's devices (--device, --privileged)"),
    ("/linux/netDevices", "L1's network devices"),
    ("/linux/uidMappings", "a user namespace (--userns, or an engine without root)"),
    ("/linux/personality", "another personality"),
    ("/linux/timeOffsets", "shifted clocks"),
    ("/linux/intelRdt", "a share of the cache"),
    ("/linux/memoryPolicy", "a memory policy"),
    ("/linux/resources/blockIO", "limits on its disks"),
    ("/linux/resources/network", "a network class"),
    ("/linux/resources/rdma", "RDMA"),
    ("/linux/resources/cpu/cpus", "a set of L1's CPUs (--cpuset-cpus)"),
    ("/linux/resources/cpu/mems", "a set of L1's memory nodes (--cpuset-mems)"),
    ("/linux/resources/cpu/realtimeRuntime", "real-time scheduling"),
];

/// Each table of settings, and the entries that engines put there unasked.
const TABLES: [(&str, &[&str]); 2] = [
    ("/linux/sysctl", &["net.ipv4.ping_group_range", "net.ipv4.ip_unprivileged_port_start"]),
    ("/linux/resources/unified", &["memory.oom.group", "memory.swap.max"]),
];

/// How the names of the engines' own AppArmor profiles start. They guard L1's kernel, which the workload never calls.
const DEFAULT_PROFILES: [&str; 4] = ["containers-default", "cri-containerd", "crio-default", "unconfined"];

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(set) => !set,
        Value::Number(number) => number.as_u64() == Some(0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_empty),
    }
}

fn refuse_if(is_asked: bool, what: &str) -> Result<()> {
    ensure!(!is_asked, "a guest cannot have {what}");
    Ok(())
}

/// Fails with the first such setting of the container `id`.
pub fn check(config: &Config, id: &str) -> Result<()> {
    for (pointer, what) in UNSUPPORTED {
        refuse_if(!is_empty(&config.get(pointer)?), what)?;
    }
    for (pointer, usual) in TABLES {
        for name in config.get::<BTreeMap<String, Value>>(pointer)?.keys() {
            refuse_if(!usual.contains(&name.as_str()), &format!("the setting {name}"))?;
        }
    }
    config.get::<Vec<Mount>>("/mounts")?.iter().try_for_each(mounts::check)?;
    let has_own_processes = config.namespace("pid")?.is_some_and(|namespace| namespace.path.is_none());
    refuse_if(!has_own_processes, "others' processes in view (--pid)")?;
    let name: String = config.get("/hostname")?;
    refuse_if(
        !name.is_empty() && !config.is_default_host_name(id, &name)?,
        "a chosen host name (--hostname)",
    )?;
    let umask: Option<u32> = config.get("/process/user/umask")?;
    refuse_if(umask.is_some_and(|umask| umask != 0o22), "another umask than 022")?;
    for limit in config.get::<Vec<Value>>("/process/rlimits")? {
        let name = limit["type"].as_str().unwrap_or_default();
        refuse_if(
            !["RLIMIT_NOFILE", "RLIMIT_NPROC"].contains(&name),
            &format!("the limit {name} (--ulimit)"),
        )?;
    }
    check_confinement(config)
}

fn check_confinement(config: &Config) -> Result<()> {
    for pointer in ["/linux/maskedPaths", "/linux/readonlyPaths"] {
        for path in config.get::<Vec<PathBuf>>(pointer)? {
            let is_kernels = path.starts_with("/proc") || path.starts_with("/sys");
            refuse_if(!is_kernels, &format!("{} hidden or made read-only", path.display()))?;
        }
    }
    let profile: String = config.get("/process/apparmorProfile")?;
    let is_default = profile.is_empty() || DEFAULT_PROFILES.iter().any(|start| profile.starts_with(start));
    refuse_if(!is_default, "an AppArmor profile of its own")?;

    // The engines' own filters list what they allow. podman also says when a user has named one.
    let otherwise: String = config.get("/linux/seccomp/defaultAction")?;
    let is_named =
        config.annotations()?.get("io.podman.annotations.seccomp").is_some_and(|name| name != "unconfined");
    refuse_if(
        is_named || !["", "SCMP_ACT_ERRNO"].contains(&otherwise.as_str()),
        "a seccomp profile of its own",
    )
}
