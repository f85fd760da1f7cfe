//! `nsvsm qemu`: a stand-in for an SEV-SNP QEMU, which runs the same command line on the emulator.

use crate::failure::{Failure, OrBadInput, Outcome, exit_with};
use crate::files;
use crate::image::LoaderOptions;
use anyhow::{Context, anyhow};
use clap::Parser;
use igvm_images::{OvmfLaunch, Plan};
use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus};
use vm::{CommandLine, Parts};

/// QEMU's own default.
const DEFAULT_MEMORY: &str = "128M";

/// The options that may stand among QEMU's, and are not.
#[derive(Parser)]
#[command(name = "nsvsm qemu", no_binary_name = true, disable_help_flag = true)]
struct Own {
    #[command(flatten)]
    loader: LoaderOptions,
}

/// Runs the command if this program was started through a link named `nsvsm-qemu`.
pub fn run_as_link() -> Option<Outcome> {
    let mut arguments = env::args_os();
    (Path::new(&arguments.next()?).file_name()? == "nsvsm-qemu").then(|| run(&arguments.collect::<Vec<_>>()))
}

pub fn run(arguments: &[OsString]) -> Outcome {
    if CommandLine::is_query(arguments) {
        let program = vm::default_qemu();
        let status = Command::new(&program).args(arguments).status();
        exit_as(status.with_context(|| format!("cannot start {}", program.display()))?)?;
        return CommandLine::addition(arguments).map_or(Ok(()), |line| Ok(writeln!(io::stdout(), "{line}")?));
    }
    let line = CommandLine::parse(arguments).or_bad_input()?;
    let memory = vm::parse_memory(line.memory.as_deref().unwrap_or(DEFAULT_MEMORY));
    let memory = memory.map_err(|problem| anyhow!("-m: {problem}")).or_bad_input()?;
    let vcpus = line.vcpus.unwrap_or(1);
    let plan = plan(&line, vcpus)?;
    let mut emulator = Parts::open()?.emulator(plan)?;
    emulator.options.host_data = line.host_data;
    exit_as(line.run(&emulator, vcpus, memory)?)
}

fn plan(line: &CommandLine, vcpus: u16) -> Result<Plan, Failure> {
    let path = line.igvm.as_ref().or(line.bios.as_ref()).context("no firmware is named")?;
    let loader = Own::try_parse_from(&line.loader_options).unwrap_or_else(|error| error.exit()).loader;
    let bytes = files::read_image(path)?;
    let plan = || {
        let mut plan = if line.igvm.is_some() {
            loader.launch(path, &bytes)?
        } else {
            Plan::from_ovmf(&bytes, &OvmfLaunch::new(vcpus))?
        };
        let in_file = plan.policy.0;
        line.apply(&mut plan)?;
        if line.policy.is_none() && plan.policy.0 != in_file {
            eprintln!(
                "note: QEMU ignores the policy in {} and uses {:#x}; give sev-snp-guest policy={in_file:#x}",
                path.display(),
                plan.policy.0
            );
        }
        anyhow::Ok(plan)
    };
    plan().or_cannot("boot", path)
}

fn exit_as(status: ExitStatus) -> Outcome {
    exit_with(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
