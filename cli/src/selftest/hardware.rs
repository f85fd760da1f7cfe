//! `nsvsm selftest --hardware`: this machine's answers beside the emulator's.

use super::Arguments;
use super::recorder::Recorder;
use super::results::{List, Suite};
use crate::boot::open_parts;
use crate::failure::{OrBadInput, Outcome};
use crate::files::Output;
use anyhow::Context;
use nsvsm_attest::kds::{AMD_URL, Client};
use selftest::Verdict;
use selftest::kit::{self, Comparison, Hosts, Platform};
use std::io::Write;
use std::path::Path;
use vm::{Encryption, SnpQemu};

const DEFAULT_FILE: &str = "nsvsm-hardware.json";

pub fn run(arguments: &Arguments) -> Outcome {
    let cases = kit::select(&arguments.names).or_bad_input()?;
    let list = List::new(Suite::Hardware, cases.iter().map(|case| (&*case.name, case.rule)));
    if arguments.list {
        return Ok(arguments.format.print(&list)?);
    }
    let key_service = Client::new(arguments.kds.as_deref().unwrap_or(AMD_URL)).or_bad_input()?;
    let parts = open_parts();
    let path = arguments.out.as_deref().unwrap_or(Path::new(DEFAULT_FILE));
    let output = Output::new(path)?;
    Recorder::new(list, arguments, Some(path))?.run(|recorder, log| {
        let parts = parts?;
        let qemu = SnpQemu::probe(&arguments.qemu.clone().unwrap_or_else(vm::default_qemu))?;
        let encryption = Encryption::under(&qemu).context("this CPU has no SEV-SNP; see nsvsm doctor")?;
        recorder.results.emulated = qemu.is_emulator().then_some(true);
        let host = if qemu.is_emulator() { "nsvsm-qemu, which is emulated too" } else { "this host" };
        writeln!(recorder.table, "Running {} cases on the emulator and on {host}", cases.len())?;
        let key_service = key_service.cache(parts.cache().root().join("kds"));
        let hosts = Hosts { parts: &parts, qemu, encryption, key_service };
        let mut comparisons = Vec::new();
        for case in &cases {
            let comparison = case.compare(&hosts, log)?;
            recorder.record(verdict(&comparison))?;
            comparisons.push(comparison);
        }

        let record = hosts.record(comparisons);
        let (emulated, words) = match record.platform {
            Platform::Emulated => (Some(true), "is emulated, and says nothing of hardware"),
            Platform::Hardware => (Some(false), "is from SEV-SNP hardware"),
            Platform::Unproven => (None, "is not shown to be from hardware"),
        };
        recorder.results.emulated = emulated;
        output.write(record.to_json()?.as_bytes())?;
        let same = recorder.results.counts().passed;
        let different = cases.len() - same;
        writeln!(
            recorder.table,
            "{same} the same, {different} different. The answers are in {}",
            path.display()
        )?;
        Ok(writeln!(recorder.table, "This result {words}: {}.", record.because)?)
    })
}

fn verdict(comparison: &Comparison) -> Verdict {
    if comparison.agree {
        return Verdict::Passed;
    }
    let [emulator, host] = comparison.summaries();
    Verdict::Failed(format!("emulator: {emulator}\nhost:     {host}"))
}
