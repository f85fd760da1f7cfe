//! What the hypervisor records about a run.

use super::Error;
use crate::abi::ending::{Cause, Position};
use crate::abi::faults::Fault;
use crate::abi::{self, Counts, CpuStatus, STATUS_OFFSET, activity};
use snp_abi::ghcb::{ExitCode, MsrCode};
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::{FromZeros, IntoBytes};

/// How a run stands, or how it ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// Why the hypervisor ended the VM, if it did. QEMU's own exit status is then 1.
    pub ending: Option<Ending>,
    /// One line for each vCPU: what it was last seen doing, and where. This is what decodes a hang.
    pub vcpus: Vec<String>,
    /// Since the launch.
    pub counts: ExitCounts,
    /// How often the host has committed each fault.
    pub acts: BTreeMap<Fault, u64>,
}

/// Why the hypervisor ended a VM.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ending {
    /// For a program.
    pub cause: Cause,
    /// That of the vCPU that ended it, if one did.
    pub position: Option<Position>,
    /// Both, and more, for a person.
    pub text: String,
}

/// Totals over all vCPUs, by name.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExitCounts {
    /// Exits to the hypervisor.
    pub exits: BTreeMap<String, u64>,
    /// Requests in a GHCB page.
    pub page_requests: BTreeMap<String, u64>,
    /// Requests in the GHCB MSR.
    pub msr_requests: BTreeMap<String, u64>,
}

impl Status {
    pub(crate) fn read(dimm: &Path, vcpus: u32) -> Result<Self, Error> {
        let mut raw = Box::new(abi::Status::new_zeroed());
        File::open(dimm)
            .and_then(|file| file.read_exact_at(raw.as_mut_bytes(), STATUS_OFFSET))
            .map_err(Error::file(dimm))?;
        let cpus = &raw.cpus[..vcpus as usize];
        let text = String::from_utf8_lossy(&raw.ending.text).trim_end_matches('\0').to_owned();
        Ok(Self {
            ending: raw.ending.cause().map(|cause| Ending { cause, position: raw.ending.position(), text }),
            acts: Fault::ALL.map(|fault| (fault, raw.acts[fault as usize].load(Relaxed))).into(),
            vcpus: cpus.iter().enumerate().map(describe).collect(),
            counts: ExitCounts {
                exits: total(cpus.iter().map(|cpu| &cpu.exits), exit_name),
                page_requests: total(cpus.iter().map(|cpu| &cpu.page_requests), |code| ExitCode(code).name()),
                msr_requests: total(cpus.iter().map(|cpu| &cpu.msr_requests), |code| {
                    MsrCode::of(code).name()
                }),
            },
        })
    }
}

fn exit_name(code: u64) -> Option<&'static str> {
    match code {
        0x46 => Some("EMULATED_INSTRUCTION"),
        0x61 => Some("HOST_INTERRUPT"),
        0x78 => Some("HLT"),
        0x81 => Some("VMGEXIT"),
        _ => ExitCode(code).name(),
    }
}

fn label(name: Option<&str>, code: u64) -> String {
    name.map_or_else(|| format!("{code:#x}"), str::to_owned)
}

fn total<'a>(
    cpus: impl Iterator<Item = &'a Counts>,
    name: impl Fn(u64) -> Option<&'static str>,
) -> BTreeMap<String, u64> {
    let mut totals = BTreeMap::new();
    for (code, count) in cpus.flat_map(Counts::iter) {
        *totals.entry(label(name(code), code)).or_default() += count;
    }
    totals
}

fn describe((index, cpu): (usize, &CpuStatus)) -> String {
    let doing = match cpu.activity {
        activity::NOT_STARTED => return format!("vCPU {index} was never started"),
        activity::RUNNING => "running",
        activity::IDLE => "waiting for an interrupt",
        _ => "halted",
    };
    let exit = label(exit_name(cpu.last_exit), cpu.last_exit);
    format!("vCPU {index} is {doing} at VMPL{}; its last exit was {exit} at RIP {:#x}", cpu.vmpl, cpu.rip)
}
