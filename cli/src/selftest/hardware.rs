//! `nsvsm selftest --hardware`: this machine's answers beside the emulator's.

use super::Arguments;
use crate::boot::open_parts;
use crate::failure::{OrBadInput, Outcome, exit_with};
use crate::files::{self, Log, Output};
use anyhow::Context;
use nsvsm_attest::kds::{AMD_URL, Client};
use selftest::kit::{self, Case, Hosts, Platform};
use std::io::{self, Write};
use std::path::Path;
use vm::{Encryption, SnpQemu};

const DEFAULT_FILE: &str = "nsvsm-hardware.json";

pub fn run(arguments: &Arguments) -> Outcome {
    let cases = kit::select(&arguments.names).or_bad_input()?;
    if arguments.list {
        return cases
            .iter()
            .try_for_each(|Case { name, rule, .. }| Ok(writeln!(io::stdout(), "{name:<20} {rule}")?));
    }
    let key_service = Client::new(arguments.kds.as_deref().unwrap_or(AMD_URL)).or_bad_input()?;
    let parts = open_parts()?;
    let path = arguments.out.as_deref().unwrap_or(Path::new(DEFAULT_FILE));
    let output = Output::new(path)?;
    let log = arguments.log.as_deref().map(Output::new).transpose()?;
    let qemu = SnpQemu::probe(&arguments.qemu.clone().unwrap_or_else(vm::default_qemu))?;
    let encryption = Encryption::under(&qemu).context("this CPU has no SEV-SNP; see nsvsm doctor")?;
    let log = log.map(Log::start).transpose()?;
    let mut log = log.as_ref().map_or(Box::new(io::sink()) as Box<dyn Write>, |log| Box::new(log));
    let mut table: Box<dyn Write> =
        if files::is_standard(path) { Box::new(io::stderr()) } else { Box::new(io::stdout()) };

    let host = if qemu.is_emulator() { "nsvsm-qemu, which is emulated too" } else { "this host" };
    writeln!(table, "Running {} cases on the emulator and on {host}", cases.len())?;
    let key_service = key_service.cache(parts.cache().root().join("kds"));
    let hosts = Hosts { parts: &parts, qemu, encryption, key_service };
    let mut comparisons = Vec::new();
    for case @ Case { name, rule, .. } in &cases {
        let comparison = case.compare(&hosts, &mut log)?;
        if comparison.agree {
            writeln!(table, "same    {name:<20} {rule}")?;
        } else {
            let [emulator, host] = comparison.summaries();
            writeln!(
                table,
                "DIFFERS {name:<20} {rule}\n        emulator: {emulator}\n        host:     {host}"
            )?;
        }
        comparisons.push(comparison);
    }

    let record = hosts.record(comparisons);
    output.write(record.to_json()?.as_bytes())?;
    let different = record.cases.iter().filter(|case| !case.agree).count();
    writeln!(
        table,
        "{} the same, {different} different. The answers are in {}",
        cases.len() - different,
        path.display()
    )?;
    let verdict = match record.platform {
        Platform::Emulated => "This result is emulated, and says nothing of hardware",
        Platform::Hardware => "This result is from SEV-SNP hardware",
        Platform::Unproven => "This result is not shown to be from hardware",
    };
    writeln!(table, "{verdict}: {}.", record.because)?;
    exit_with(different > 0)
}
