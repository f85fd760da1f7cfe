//! The value of `--disk`. A disk's name decides its format, never its contents: a guest could make a raw disk look
//! like a qcow2 file that refers to any file of this machine.

use super::claims::{Identity, Role, claim, protect};
use crate::failure::{Failure, OrBadInput};
use anyhow::{bail, ensure};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use vm::Disk;

const READ_ONLY: &[u8] = b":ro";
const QCOW2: &str = "qcow2";

/// The formats that are mistaken for raw disks, each with a mark and its offset.
const FORMATS: [(&str, usize, &[u8]); 8] = [
    (QCOW2, 0, b"QFI\xfb"),
    ("qed", 0, b"QED\0"),
    ("vmdk", 0, b"KDMV"),
    ("vmdk", 0, b"# Disk DescriptorFile"),
    ("vhdx", 0, b"vhdxfile"),
    ("vpc", 0, b"conectix"),
    ("vdi", 64, b"\x7f\x10\xda\xbe"),
    ("parallels", 0, b"WithouFreSpacExt"),
];

#[derive(Clone, PartialEq)]
pub struct DiskOption {
    path: PathBuf,
    read_only: bool,
}

impl From<OsString> for DiskOption {
    fn from(value: OsString) -> Self {
        let path = value.as_bytes().strip_suffix(READ_ONLY);
        Self { read_only: path.is_some(), path: path.map_or(&*value, OsStr::from_bytes).into() }
    }
}

fn is_named(path: &Path, format: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(format))
}

impl DiskOption {
    /// Makes sure that the file is what its name says, and can be used as asked.
    pub fn check(&self, takes_qcow2: bool) -> Result<Disk, Failure> {
        protect(&self.path)?;
        self.examine(takes_qcow2).or_cannot("use the disk", &self.path)
    }

    /// The same for a disk that is overwritten, and so may be none of the command's other files.
    pub fn check_scratch(path: &Path) -> Result<Disk, Failure> {
        claim(Identity::of_path(path), Role::Output, path)?;
        Self { path: path.into(), read_only: false }.examine(false).or_cannot("use the disk", path)
    }

    fn examine(&self, takes_qcow2: bool) -> anyhow::Result<Disk> {
        let metadata = self.path.metadata()?;
        let is_device = metadata.file_type().is_block_device();
        ensure!(metadata.is_file() || is_device, "it is neither a regular file nor a block device");
        let mut start = Vec::new();
        File::open(&self.path)?.take(512).read_to_end(&mut start)?;
        if !self.read_only {
            let remedy = "add :ro to its name for a read-only disk";
            // Root could open it for writing whatever its mode.
            ensure!(!metadata.permissions().readonly(), "its mode lets nobody write: {remedy}");
            if let Err(error) = File::options().write(true).open(&self.path) {
                bail!("{error}: {remedy}");
            }
        }
        let has = |offset: usize, mark: &[u8]| start.get(offset..).is_some_and(|rest| rest.starts_with(mark));
        let found = FORMATS.iter().find(|(_, offset, mark)| has(*offset, mark)).map(|(format, ..)| *format);
        let qcow2 = takes_qcow2 && is_named(&self.path, QCOW2);
        let if_raw = "If it is a raw disk that only starts so, end its name in .raw";
        match found {
            Some(QCOW2) if qcow2 => {}
            _ if qcow2 => bail!("it is not in the qcow2 format that its name says: give it another ending"),
            _ if is_device || is_named(&self.path, "raw") => {}
            Some(QCOW2) if takes_qcow2 => bail!("it is a qcow2 image: end its name in .qcow2. {if_raw}"),
            Some(format) => {
                bail!("it is a {format} image: convert it with `qemu-img convert -O raw`. {if_raw}")
            }
            None => {}
        }
        Ok(Disk { path: self.path.clone(), qcow2, read_only: self.read_only })
    }
}
