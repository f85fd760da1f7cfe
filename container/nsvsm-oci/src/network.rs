//! Putting this process, and so the guest's supervisor, into the network that the engine has prepared.

use crate::config::{Config, Mount};
use anyhow::Result;
use nix::sched::{CloneFlags, setns, unshare};
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};
use std::fs::File;
use std::path::Path;

const NAME_SERVERS: &str = "/etc/resolv.conf";

/// The guest's ports listen there, and its traffic starts there, so the engine's rules apply to it.
pub fn enter(config: &Config) -> Result<()> {
    match config.namespace("network")?.map(|namespace| namespace.path) {
        Some(Some(path)) => setns(File::open(path)?, CloneFlags::CLONE_NEWNET)?,
        Some(None) => unshare(CloneFlags::CLONE_NEWNET)?,
        None => {}
    }
    Ok(())
}

/// The guest's queries go to the servers that the supervisor knows. L1's own may be out of that network's reach, and
/// know nothing of a cluster's names.
pub fn use_name_servers(config: &Config) -> Result<()> {
    let mounts: Vec<Mount> = config.get("/mounts")?;
    let Some(mount) = mounts.iter().rfind(|mount| mount.destination == Path::new(NAME_SERVERS)) else {
        return Ok(());
    };
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    Ok(mount_bind(&mount.source, NAME_SERVERS)?)
}
