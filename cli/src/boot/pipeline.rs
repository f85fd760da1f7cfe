//! What a pipeline asks of a boot: a host with faults, and a file that says how the VM ended.

use super::fault::{self, Choice};
use super::throttle;
use crate::document::Document;
use crate::failure::Failure;
use crate::files::Output;
use anyhow::Result;
use clap::Args;
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::PathBuf;
use vm::{Deferral, Emulator, End, Ended, Fault, Throttle};

#[derive(Args)]
pub struct PipelineOptions {
    /// Saves how the VM ended as JSON, so that a crash can be told from a command that failed.
    #[arg(long, value_name = "FILE")]
    result: Option<PathBuf>,
    /// Makes the emulator an awkward or dishonest host.
    #[arg(long, value_name = "NAME[=VALUE]", value_delimiter = ',', value_parser = Choice::parse, long_help = fault::long_help())]
    fault: Vec<Choice>,
    /// Decides which occasions and pages the faults take.
    #[arg(long, value_name = "N", default_value = "0", value_parser = text::number)]
    seed: u64,
    /// Makes the emulator answer "busy" to guest requests beyond this rate, such as 2/1s.
    #[arg(long, value_name = "N/TIME", value_parser = throttle::parse)]
    throttle: Option<Throttle>,
}

impl PipelineOptions {
    pub fn need_emulator(&self) -> bool {
        !self.fault.is_empty() || self.throttle.is_some()
    }

    pub fn apply(&self, emulator: &mut Emulator) {
        emulator.options.throttle = self.throttle.unwrap_or_default();
        emulator.options.faults.seed = self.seed;
        self.fault.iter().for_each(|choice| choice.apply(emulator));
    }

    /// Fails at once if `--result` is no place for the file. It is set for the emulator's standard profile.
    pub fn result_file(&self) -> Result<ResultFile<'_>, Failure> {
        let output = self.result.as_deref().map(Output::new).transpose()?;
        Ok(ResultFile { options: self, output, host: "standard".into(), emulated: true, signals: None })
    }
}

/// Marks the complaint about an image that no loader would launch.
pub fn refused_launch(failure: Failure) -> Failure {
    let Failure::BadInput(error) = failure else { return failure };
    Failure::BadInput(End::LaunchRefused.with(format!("{error:#}")).into())
}

/// Does nothing without `--result`.
pub struct ResultFile<'a> {
    options: &'a PipelineOptions,
    output: Option<Output>,
    /// A value of `--host`, or `hardware`.
    pub host: String,
    pub emulated: bool,
    signals: Option<Deferral>,
}

#[derive(Serialize)]
struct Contents {
    emulated: bool,
    #[serde(flatten)]
    ended: Ended,
    host: String,
    seed: u64,
    faults: Vec<String>,
    throttle: Option<String>,
    acts: BTreeMap<&'static str, u64>,
}

impl Document for Contents {
    const FORMAT: &str = "nested-svsm-boot-result";
}

impl ResultFile<'_> {
    pub fn is_wanted(&self) -> bool {
        self.output.is_some()
    }

    /// Removes an earlier run's. Every input of the command must be known by now.
    pub fn clear(&self) -> Result<()> {
        self.output.iter().try_for_each(Output::clear)
    }

    /// Call it just before the VM starts. A signal still ends the VM, but this process only once the file is written.
    pub fn hold_signals(&mut self) -> Result<()> {
        self.signals = self.is_wanted().then(Deferral::begin).transpose()?;
        Ok(())
    }

    /// `emulator` is the one that ran the VM, if one did.
    pub fn write(self, ended: &Result<End, Failure>, emulator: Option<&Emulator>) -> Result<()> {
        let Some(output) = &self.output else { return Ok(()) };
        let ended = match ended {
            Ok(end @ End::CommandExited { status }) => end.with(format!("the command exited with {status}")),
            Ok(end) => end.with("the VM powered off or rebooted"),
            Err(Failure::Failed(error) | Failure::BadInput(error)) => Ended::of(error),
            Err(Failure::Status(code)) => End::QemuFailed.with(format!("QEMU failed (exit status: {code})")),
        };
        let PipelineOptions { fault, seed, throttle, .. } = self.options;
        let asked = fault.iter().map(|choice| choice.fault).chain(throttle.map(|_| Fault::Busy));
        let acts = |fault: Fault| (fault.name(), emulator.map_or(0, |emulator| emulator.acts(fault)));
        let contents = Contents {
            emulated: self.emulated,
            ended,
            host: self.host,
            seed: *seed,
            faults: fault.iter().map(Choice::to_string).collect(),
            throttle: throttle.map(|limit| format!("{}/{}ms", limit.burst, limit.interval_ms)),
            acts: asked.map(acts).collect(),
        };
        output.write(contents.to_json()?.as_bytes())
    }
}
