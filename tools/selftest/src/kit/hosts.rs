//! The two hosts that are compared.

use super::record::{Comparison, Ending, Facts, Record};
use anyhow::Result;
use nsvsm_attest::kds::Client;
use std::fs;
use std::time::{Duration, Instant};
use vm::{Encryption, Hardware, Host, Machine, Parts, SnpQemu};

/// The emulator, and this machine with one QEMU.
pub struct Hosts<'a> {
    /// They bring the emulator.
    pub parts: &'a Parts,
    /// The one under test.
    pub qemu: SnpQemu,
    /// That of its guests.
    pub encryption: Encryption,
    /// It is asked only if a report comes without certificates.
    pub key_service: Client,
}

impl Hosts<'_> {
    /// The emulator and `hardware`, each set to launch the image of `hardware`.
    pub(super) fn machines(&self, hardware: Hardware, vcpus: u16, memory: u64) -> Result<[Machine; 2]> {
        let emulator = self.parts.emulator(hardware.plan().clone())?;
        let hosts = [Host::Emulated(Box::new(emulator)), Host::Hardware(hardware)];
        Ok(hosts.map(|host| Machine { vcpus, memory, ..Machine::new(host) }))
    }

    /// The record of a run with these results. Nothing that it says of the machine names it or its user.
    pub fn record(&self, cases: Vec<Comparison>) -> Record {
        let processors = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let field = |name| {
            let mut pairs = processors.lines().filter_map(|line| line.split_once(':'));
            pairs.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim().to_owned())
        };
        let facts = Facts {
            qemu: self.qemu.release().into(),
            qemu_is_emulator: self.qemu.is_emulator(),
            planes: self.qemu.has_planes,
            vmsa: self.qemu.vmsa_placement().unwrap_or_default().to_string(),
            kernel: fs::read_to_string("/proc/sys/kernel/osrelease").ok().map(|text| text.trim().into()),
            cpu: field("model name"),
            microcode: field("microcode"),
        };
        Record::new(facts, cases)
    }
}

/// Runs a VM that has `limit` as its time-out, and says what kind of ending it is if the guest has not finished.
pub fn timed<T>(limit: Duration, run: impl FnOnce() -> T) -> (T, Ending) {
    let start = Instant::now();
    let result = run();
    (result, if start.elapsed() < limit { Ending::Died } else { Ending::TimedOut })
}
