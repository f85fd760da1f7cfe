//! Shuts a process into the container's root, with no way to the kernel's devices, modules or reports, or to L1.

use crate::system::mount;
use crate::{root, secrets, sys};
use anyhow::{Context, Result};
use container_abi::protocol::{ADDRESS, NAME_SERVER};
use container_abi::{Description, User};
use rustix::fs::Mode;
use rustix::mount::{MountFlags, mount_bind, mount_remount};
use rustix::process::{self, Gid, Resource, Rlimit, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};

const HOST_NAME: &str = "container";

/// Docker's, but for MKNOD, NET_RAW and SYS_CHROOT. The last would lead out of the root.
const CAPABILITIES: CapabilitySet = CapabilitySet::AUDIT_WRITE
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETUID);

/// These need no capability, and have often been the way into a kernel.
const REFUSED_CALLS: [i64; 7] = [
    libc::SYS_add_key,
    libc::SYS_bpf,
    libc::SYS_keyctl,
    libc::SYS_modify_ldt,
    libc::SYS_perf_event_open,
    libc::SYS_request_key,
    libc::SYS_userfaultfd,
];
/// Marks the number of a call of the x32 ABI.
const X32: i64 = 1 << 30;

/// The process must have one thread, and all privileges.
pub fn enter(description: &Description) -> Result<()> {
    rustix::system::sethostname(HOST_NAME.as_bytes())?;
    process::setsid()?;
    process::chroot(root::FOLDER)?;
    process::chdir("/")?;
    // These paths follow the image's links, so they come before /proc has anything to write to.
    write_files(description).context("cannot prepare /etc, /tmp and the working directory")?;
    description.secrets.iter().try_for_each(|_| secrets::reveal()).context("cannot prepare /run/secrets")?;
    mount_proc()?;
    process::setrlimit(Resource::Nofile, Rlimit { current: Some(1 << 16), maximum: Some(1 << 20) })?;
    process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    sys::filter_calls(&filter()?)?;
    description.process.no_new_privileges.then(|| thread::set_no_new_privs(true)).transpose()?;
    become_user(&description.process.user).context("cannot become the container's user")?;
    process::chdir(&description.process.workdir).context("cannot enter the working directory")
}

fn write_files(description: &Description) -> Result<()> {
    process::umask(Mode::empty());
    if fs::symlink_metadata("/tmp").is_err() {
        DirBuilder::new().mode(0o1777).create("/tmp")?;
    }
    process::umask(Mode::from(0o022));
    fs::create_dir_all(&description.process.workdir)?;
    fs::create_dir_all("/etc")?;
    let server = if description.network { format!("nameserver {NAME_SERVER}\n") } else { String::new() };
    for (path, text) in [
        ("/etc/hostname", format!("{HOST_NAME}\n")),
        ("/etc/hosts", format!("127.0.0.1 localhost\n::1 localhost\n{ADDRESS} {HOST_NAME}\n")),
        ("/etc/resolv.conf", server),
    ] {
        root::remove(path)?;
        fs::write(path, text)?;
    }
    Ok(())
}

/// Much of it goes by the user alone, so all that is not a process's is read-only.
fn mount_proc() -> Result<()> {
    let plain = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("proc", "/proc", plain, "")?;
    for entry in fs::read_dir("/proc")? {
        let entry = entry?;
        let facts = entry.metadata()?;
        let is_process = entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit);
        // CAP_DAC_OVERRIDE passes over a mode, but a file that nobody may write has no way to be written.
        if !is_process && (facts.is_dir() || facts.is_file() && facts.mode() & 0o222 != 0) {
            mount_bind(entry.path(), entry.path())?;
            mount_remount(entry.path(), plain | MountFlags::BIND | MountFlags::RDONLY, "")?;
        }
    }
    Ok(())
}

/// A 32-bit call ends the process.
fn filter() -> Result<BpfProgram> {
    let vsock = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, libc::AF_VSOCK as u64)?;
    let rules = REFUSED_CALLS.map(|call| (call, Vec::new())).into_iter();
    let rules = rules.chain([(libc::SYS_socket, vec![SeccompRule::new(vec![vsock])?])]);
    let rules = rules.flat_map(|(call, rules)| [(call | X32, rules.clone()), (call, rules)]).collect();
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    Ok(SeccompFilter::new(rules, SeccompAction::Allow, refuse, TargetArch::x86_64)?.try_into()?)
}

fn become_user(User { uid, gid, groups }: &User) -> Result<()> {
    let last: u32 = fs::read_to_string("/proc/sys/kernel/cap_last_cap")?.trim().parse()?;
    let all = (0..=last).map(|number| CapabilitySet::from_bits_retain(1 << number));
    for capability in all.filter(|&capability| !CAPABILITIES.contains(capability)) {
        thread::remove_capability_from_bounding_set(capability)?;
    }
    let kept = CapabilitySets {
        effective: CAPABILITIES,
        permitted: CAPABILITIES,
        inheritable: CapabilitySet::empty(),
    };
    thread::set_capabilities(None, kept)?;
    thread::set_thread_groups(&Vec::from_iter(groups.iter().copied().map(Gid::from_raw)))?;
    let gid = Gid::from_raw(*gid);
    thread::set_thread_res_gid(gid, gid, gid)?;
    let uid = Uid::from_raw(*uid);
    Ok(thread::set_thread_res_uid(uid, uid, uid)?)
}
