//! `nsvsm selftest`.

mod hardware;

use crate::boot::{open_parts, stock_l1};
use crate::failure::{OrBadInput, Outcome, exit_with};
use crate::files::{self, Log, Output};
use clap::Args;
use selftest::Scenario;
use std::io::{self, Write};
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
    #[arg(long, hide = true)]
    inside: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> Outcome {
    if arguments.hardware {
        return hardware::run(&arguments);
    }
    let scenarios = selftest::select(&arguments.names).or_bad_input()?;
    if arguments.list {
        return scenarios
            .iter()
            .try_for_each(|one| Ok(writeln!(io::stdout(), "{:<22} {}", one.name, one.claim)?));
    }
    if let Some(probe) = &arguments.inside {
        return Ok(selftest::run_inside(&scenarios, files::read_image(probe)?)?);
    }
    let parts = open_parts()?;
    let log = arguments.log.as_deref().map(Output::new).transpose()?.map(Log::start).transpose()?;
    let mut log = log.as_ref().map_or(Box::new(io::sink()) as Box<dyn Write>, |log| Box::new(log));
    let l1 = stock_l1(&parts)?;
    let count = scenarios.len();
    writeln!(io::stdout(), "Running {count} scenarios on emulated SEV-SNP")?;
    let mut failed = 0;
    selftest::run_outside(scenarios, &parts, &l1, &mut log, &mut |Scenario { name, claim, .. }, failure| {
        let Some(reason) = failure else { return writeln!(io::stdout(), "ok     {name:<22} {claim}") };
        failed += 1;
        writeln!(io::stdout(), "FAILED {name:<22} {claim}\n       {reason}")
    })?;
    writeln!(io::stdout(), "{} passed, {failed} failed", count - failed)?;
    exit_with(failed > 0)
}
