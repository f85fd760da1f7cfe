//! The emulated host, and its account of how a VM ended.

use crate::Ended;
use anyhow::{Context, Result};
use emulator::{DIMM_FILE, Fault, Launch, Options, Status};
use igvm_images::Plan;
use rustix::fs::{MemfdFlags, memfd_create};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use test_ca::Chip;

/// The emulated host, set to launch one image. [`crate::Parts::emulator`] makes one.
pub struct Emulator {
    hypervisor: Vec<u8>,
    plan: Plan,
    /// The source of its derived keys and its test root.
    pub chip: Chip,
    /// How the host behaves.
    pub options: Options,
    /// Set when the VM ends.
    last_status: Arc<OnceLock<Status>>,
}

impl Emulator {
    pub(crate) fn new(hypervisor: Vec<u8>, chip: Chip, plan: Plan) -> Self {
        Self { hypervisor, chip, plan, options: Options::default(), last_status: Arc::default() }
    }

    /// The test root that its reports lead to.
    pub fn root_pem(&self) -> String {
        self.chip.root_pem()
    }

    /// The numbers of exits and requests as JSON, once the VM has ended.
    pub fn exit_counts(&self) -> Option<String> {
        let counts = &self.last_status.get()?.counts;
        let json = serde_json::json!({
            "format": "nested-svsm-exit-counts",
            "version": 1,
            "exits": counts.exits,
            "page_requests": counts.page_requests,
            "msr_requests": counts.msr_requests,
        });
        Some(format!("{json:#}\n"))
    }

    /// How often the host committed `fault`. It is 0 until the VM has ended.
    pub fn acts(&self, fault: Fault) -> u64 {
        self.last_status.get().map_or(0, |status| status.acts[&fault])
    }

    pub(crate) fn prepare(&self, vcpus: u16, memory: u64, scratch: &Path, lasting: bool) -> Result<Prepared> {
        let dimm = (!lasting).then(|| in_memory(&scratch.join(DIMM_FILE))).transpose()?;
        let launch = Launch {
            hypervisor: &self.hypervisor,
            plan: self.plan.clone(),
            chip: &self.chip,
            vcpus: vcpus.into(),
            memory,
            options: self.options.clone(),
        };
        Ok(Prepared { machine: launch.prepare(scratch)?, last_status: self.last_status.clone(), _dimm: dimm })
    }
}

/// Makes `path` lead to a file in memory. QEMU maps the DIMM, which is sparse, and would die if its disk ran full.
/// The chip's private key is in it, too.
fn in_memory(path: &Path) -> Result<OwnedFd> {
    let file = memfd_create("snp-l0", MemfdFlags::CLOEXEC).context("cannot create the emulator's memory")?;
    std::os::unix::fs::symlink(format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()), path)
        .with_context(|| format!("cannot create {}", path.display()))?;
    Ok(file)
}

pub(crate) struct Prepared {
    pub machine: emulator::Machine,
    last_status: Arc<OnceLock<Status>>,
    _dimm: Option<OwnedFd>,
}

impl Prepared {
    /// A line for each vCPU on what it is doing, to append to a message.
    pub fn whereabouts(&self) -> Result<String> {
        Ok(self.machine.status()?.vcpus.iter().flat_map(|line| ["\n  ", line]).collect())
    }

    /// For when QEMU has ended. Fails with the reason if it was the emulator that ended it.
    pub fn conclude(&self) -> Result<()> {
        let status = self.machine.status()?;
        let ending = self.last_status.get_or_init(|| status).ending.clone();
        ending.map_or(Ok(()), |ending| Err(Ended::from(ending).into()))
    }
}
