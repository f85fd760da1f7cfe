//! The workload's privileges are fixed by the guest. A container that asks for more, or for fewer, is refused.

use crate::config::Config;
use anyhow::{Context, Result, bail};
use rustix::fs::lgetxattr;
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// What root has in the guest, and what podman and containerd grant unasked.
const GRANTED: [&str; 10] = [
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_FSETID",
    "CAP_KILL",
    "CAP_NET_BIND_SERVICE",
    "CAP_SETFCAP",
    "CAP_SETGID",
    "CAP_SETPCAP",
    "CAP_SETUID",
];
/// Some engines grant these unasked too, so that neither their presence nor their absence says what a user wants.
const OPTIONAL: [&str; 4] = ["CAP_AUDIT_WRITE", "CAP_MKNOD", "CAP_NET_RAW", "CAP_SYS_CHROOT"];

const SET_ID: u32 = 0o6000;

pub fn check(config: &Config, rootfs: &Path) -> Result<()> {
    let sets: Option<BTreeMap<String, BTreeSet<String>>> = config.get("/process/capabilities")?;
    let mut asked = sets.iter().flat_map(BTreeMap::values).flatten().map(String::as_str);
    if let Some(added) = asked.find(|name| !GRANTED.contains(name) && !OPTIONAL.contains(name)) {
        bail!("a guest cannot have {added} (--cap-add, --privileged)");
    }
    let dropped = sets.and_then(|mut sets| {
        let kept = sets.remove("bounding").unwrap_or_default();
        GRANTED.into_iter().find(|name| !kept.contains(*name))
    });
    if config.get::<u32>("/process/user/uid")? == 0 {
        if let Some(dropped) = dropped {
            bail!("root in a guest cannot do without {dropped} (--cap-drop); choose another --user");
        }
    } else if dropped.is_some()
        && !config.get::<bool>("/process/noNewPrivileges")?
        && let Some(program) = privileged_program(rootfs).context("cannot read the root")?
    {
        bail!(
            "a guest cannot keep /{} from raising its user's privileges (--cap-drop); add --security-opt \
             no-new-privileges",
            program.strip_prefix(rootfs)?.display()
        );
    }
    Ok(())
}

/// A file that gives whoever runs it another user, group or capabilities.
fn privileged_program(rootfs: &Path) -> Result<Option<PathBuf>> {
    let mut folders = vec![rootfs.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in folder.read_dir()? {
            let path = entry?.path();
            let facts = path.symlink_metadata()?;
            let has_capabilities = || lgetxattr(&path, "security.capability", &mut [0u8; 0]).is_ok();
            if facts.is_dir() {
                folders.push(path);
            } else if facts.is_file() && (facts.mode() & SET_ID != 0 || has_capabilities()) {
                return Ok(Some(path));
            }
        }
    }
    Ok(None)
}
