//! `nsvsm selftest`.

mod hardware;
mod junit;
mod recorder;
mod results;

use crate::boot::{open_parts, stock_l1};
use crate::document::Format;
use crate::failure::{OrBadInput, Outcome};
use crate::files;
use clap::Args;
use recorder::Recorder;
use results::{List, Suite};
use std::io::Write;
use std::path::PathBuf;

#[derive(Args)]
pub struct Arguments {
    /// The scenarios to run, or with --hardware the cases [default: all].
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Prints each one's name and claim, and runs nothing.
    #[arg(long)]
    list: bool,
    /// Saves the serial console and the kernel's log of every boot.
    #[arg(long, value_name = "FILE", conflicts_with = "list")]
    log: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
    /// Writes the results as JUnit XML.
    #[arg(long, value_name = "FILE", conflicts_with = "list")]
    junit: Option<PathBuf>,
    /// Compares this machine's SEV-SNP under KVM with the emulator instead. Not yet tried on any.
    #[arg(long, conflicts_with = "inside")]
    hardware: bool,
    /// The QEMU for --hardware.
    #[arg(long, value_name = "PATH", requires = "hardware")]
    qemu: Option<PathBuf>,
    /// Where --hardware writes both hosts' answers, as JSON [default: nsvsm-hardware.json].
    #[arg(long, value_name = "FILE", requires = "hardware", conflicts_with = "list")]
    out: Option<PathBuf>,
    /// The key service that --hardware asks if the host has no certificates [default: AMD's].
    #[arg(long, value_name = "URL", requires = "hardware")]
    kds: Option<String>,
    /// How this command calls itself in L1, with the probe guest's executable.
    #[arg(long, hide = true, conflicts_with_all = ["json", "junit"])]
    inside: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> Outcome {
    if arguments.hardware {
        return hardware::run(&arguments);
    }
    let scenarios = selftest::select(&arguments.names).or_bad_input()?;
    let list = List::new(Suite::Scenarios, scenarios.iter().map(|one| (one.name, one.claim)));
    if arguments.list {
        return Ok(arguments.format.print(&list)?);
    }
    if let Some(probe) = &arguments.inside {
        return Ok(selftest::run_inside(&scenarios, files::read_image(probe)?)?);
    }
    let parts = open_parts();
    Recorder::new(list, &arguments, None)?.run(|recorder, log| {
        let parts = parts?;
        let l1 = stock_l1(&parts)?;
        let count = scenarios.len();
        writeln!(recorder.table, "Running {count} scenarios on emulated SEV-SNP")?;
        selftest::run_outside(scenarios, &parts, &l1, log, &mut |verdict| recorder.record(verdict))?;
        let passed = recorder.results.counts().passed;
        Ok(writeln!(recorder.table, "{passed} passed, {} failed", count - passed)?)
    })
}
