//! The network behind a guest's card: `passt`, which turns its frames into sockets of L1's. It needs no change to L1's
//! routes or firewall, and it is sandboxed.

use anyhow::{Context, Result};
use container_abi::protocol::{ADDRESS, GATEWAY, NAME_SERVER, PREFIX_LENGTH};
use rustix::io::{FdFlags, fcntl_setfd};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

/// It ends when the VMM closes `frames`, and says on standard error why it ends sooner.
pub fn start(frames: UnixStream) -> Result<Child> {
    fcntl_setfd(&frames, FdFlags::empty())?;
    let mut command = Command::new("passt");
    // With a mapped gateway, the guest would reach what listens on L1's loopback.
    command.args(["--foreground", "--stderr", "--quiet", "--ipv4-only", "--no-map-gw", "--no-dhcp"]);
    let (uid, gid) = nested_host::sandbox::unprivileged_user();
    for (option, value) in [
        ("--runas", format!("{uid}:{gid}")),
        ("--fd", frames.as_raw_fd().to_string()),
        ("--address", ADDRESS.to_string()),
        ("--netmask", PREFIX_LENGTH.to_string()),
        ("--gateway", GATEWAY.to_string()),
        ("--dns-forward", NAME_SERVER.to_string()),
    ] {
        command.args([option, &value]);
    }
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).process_group(0);
    command.spawn().context("cannot start passt, which gives the app its network: install that package in L1")
}
