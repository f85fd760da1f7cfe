//! Telling the mounts that an engine gives every container from those that a user asked for.

use crate::config::Mount;
use anyhow::{Result, ensure};
use std::path::Path;

/// The guest has its own of each.
const FILE_SYSTEMS: [(&str, &str); 9] = [
    ("/proc", "proc"),
    ("/sys", "sysfs"),
    ("/sys/fs/cgroup", "cgroup"),
    ("/sys/fs/cgroup", "cgroup2"),
    ("/dev", "tmpfs"),
    ("/dev/pts", "devpts"),
    ("/dev/shm", "tmpfs"),
    ("/dev/mqueue", "mqueue"),
    ("/run", "tmpfs"),
];

/// What engines write for each container or pod and then bind into it. It differs from run to run.
const GENERATED: [&str; 6] = [
    "/etc/hosts",
    "/etc/hostname",
    "/etc/resolv.conf",
    "/run/.containerenv",
    "/dev/shm",
    "/dev/termination-log",
];

/// Whether the source is where an engine keeps such a file: in a folder named with the 64 digits of a container's
/// id, or in the kubelet's folder for a pod but not among its volumes. For L1's network, `ctr` binds L1's own files.
fn is_generated(Mount { destination, source, .. }: &Mount) -> bool {
    let names = Vec::from_iter(source.iter().filter_map(|name| name.to_str()));
    let is_id = |name: &&str| name.len() == 64 && name.bytes().all(|digit| digit.is_ascii_hexdigit());
    let is_kubelets = matches!(names[..], [.., "pods", _, "etc-hosts"] | [.., "pods", _, "containers", _, _]);
    let is_l1s = source == destination && source.starts_with("/etc");
    GENERATED.iter().any(|path| destination == Path::new(path))
        && (names.iter().any(is_id) && !names.contains(&"volumes") || is_kubelets || is_l1s)
}

/// Refuses a mount that the guest would miss.
pub fn check(mount: &Mount) -> Result<()> {
    let is_standard =
        FILE_SYSTEMS.iter().any(|(path, kind)| mount.destination == Path::new(path) && mount.kind == *kind);
    ensure!(
        is_standard || is_generated(mount),
        "cannot mount {} at {}: a guest has no files but its image's. Put them into the image; for an image's own \
         VOLUME, give podman --image-volume=ignore",
        mount.source.display(),
        mount.destination.display()
    );
    Ok(())
}
