//! The workload's root: the image under dm-verity, with a layer for its writes, and its `/dev` and `/sys`.

use crate::mapper;
use crate::system::{mount, mount_from};
use anyhow::{Context, Result};
use container_abi::Root;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::MountFlags;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, chown, symlink};

/// Where init has it.
pub const FOLDER: &str = "/container";

const DISK: &str = "/dev/vda";

const DEVICES: [(&str, u32, u32); 6] =
    [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)];
const LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "fd/0"),
    ("stdout", "fd/1"),
    ("stderr", "fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// More than any guest's memory. A full file system would give an error that a workload can pass over, at a point that L1
/// chooses. A full memory is noticed.
const NO_LIMIT: u64 = 256 << 30;

/// `scratch` is the size of the disk for the writes.
pub fn assemble(Root { hash, blocks }: Root, scratch: Option<u64>) -> Result<()> {
    let size = Root::BLOCK_SIZE;
    let tree = blocks + 1;
    let table = format!("1 {DISK} {DISK} {size} {size} {blocks} {tree} sha256 {} -", hex::encode(hash));
    let device =
        mapper::create("verity", blocks * size, &table).context("the root's disk is missing or too short")?;
    mount_from(&device, "erofs", "/image", MountFlags::RDONLY, "")?;

    let room = scratch.unwrap_or(NO_LIMIT);
    mount("tmpfs", "/writes", MountFlags::empty(), &format!("size={room},nr_inodes=0"))?;
    ["/writes/upper", "/writes/work"].iter().try_for_each(fs::create_dir)?;
    // An overlay's top folder looks like its upper one.
    let top = fs::metadata("/image")?;
    chown("/writes/upper", Some(top.uid()), Some(top.gid()))?;
    fs::set_permissions("/writes/upper", top.permissions())?;
    let layers = "lowerdir=/image,upperdir=/writes/upper,workdir=/writes/work,redirect_dir=on";
    mount("overlay", FOLDER, MountFlags::NODEV, layers)?;

    // A link of the image's in their place could lead a mount elsewhere.
    for name in ["dev", "proc", "sys"] {
        let path = format!("{FOLDER}/{name}");
        if !fs::symlink_metadata(&path).is_ok_and(|found| found.is_dir()) {
            remove(&path)?;
            fs::create_dir(&path)?;
        }
    }
    let plain = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("sysfs", &format!("{FOLDER}/sys"), plain | MountFlags::RDONLY, "")?;
    fill_dev(&format!("{FOLDER}/dev"), plain)
}

fn fill_dev(dev: &str, plain: MountFlags) -> Result<()> {
    mount("tmpfs", dev, MountFlags::NOSUID, "mode=755,size=1m")?;
    for (name, major, minor) in DEVICES {
        let device = makedev(major, minor);
        mknodat(CWD, format!("{dev}/{name}"), FileType::CharacterDevice, Mode::from(0o666), device)?;
    }
    LINKS.iter().try_for_each(|(name, target)| symlink(target, format!("{dev}/{name}")))?;
    mount("devpts", &format!("{dev}/pts"), plain - MountFlags::NODEV, "ptmxmode=0666,mode=0620,gid=5")?;
    mount("tmpfs", &format!("{dev}/shm"), plain, &format!("size={NO_LIMIT},nr_inodes=0"))
}

/// Removes a file or a link, if there is one.
pub fn remove(path: &str) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
