//! `nsvsm doctor`: what this machine lacks for the emulator and for hardware, and what to do about it.

use crate::document::{Document, Format};
use crate::failure::{Outcome, exit_with};
use clap::Args;
use serde::Serialize;
use std::fmt;
use std::path::PathBuf;
use vm::doctor;

#[derive(Args)]
pub struct Arguments {
    /// Exits with 1 unless the machine is ready for --hardware, rather than for the emulator.
    #[arg(long)]
    hardware: bool,
    /// The QEMU for hardware.
    #[arg(long, value_name = "PATH")]
    qemu: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Diagnosis {
    ready_for_emulator: bool,
    ready_for_hardware: bool,
    groups: [Group; 3],
}

impl Document for Diagnosis {
    const FORMAT: &str = "nested-svsm-doctor";
}

#[derive(Serialize)]
struct Group {
    id: &'static str,
    #[serde(skip)]
    title: &'static str,
    findings: Vec<Finding>,
}

#[derive(Serialize)]
struct Finding {
    id: String,
    #[serde(skip)]
    subject: &'static str,
    #[serde(flatten)]
    status: Status,
}

#[derive(Serialize)]
#[serde(tag = "status", rename_all = "kebab-case")]
enum Status {
    Passed { message: String },
    Failed { message: String, remedy: String },
}

pub fn run(arguments: Arguments) -> Outcome {
    let qemu = arguments.qemu.unwrap_or_else(vm::default_qemu);
    let build = Group::new("build", "To build and boot", doctor::to_build());
    let emulator = Group::new("emulator", "For the emulator", doctor::for_emulator());
    let hardware = Group::new("hardware", "For SEV-SNP hardware only", doctor::for_hardware(&qemu));
    let found = Diagnosis {
        ready_for_emulator: build.is_complete() && emulator.is_complete(),
        ready_for_hardware: build.is_complete() && hardware.is_complete(),
        groups: [build, emulator, hardware],
    };
    arguments.format.print(&found)?;
    exit_with(!if arguments.hardware { found.ready_for_hardware } else { found.ready_for_emulator })
}

impl Group {
    fn new(
        id: &'static str,
        title: &'static str,
        findings: impl IntoIterator<Item = doctor::Finding>,
    ) -> Self {
        let finding = |doctor::Finding { subject, result, remedy }| Finding {
            id: subject.trim_start_matches('/').replace([' ', '/'], "-").to_lowercase(),
            subject,
            status: match result {
                Ok(message) => Status::Passed { message },
                Err(error) => Status::Failed { message: format!("{error:#}"), remedy },
            },
        };
        Self { id, title, findings: findings.into_iter().map(finding).collect() }
    }

    fn is_complete(&self) -> bool {
        self.findings.iter().all(|finding| matches!(finding.status, Status::Passed { .. }))
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Group { title, findings, .. } in &self.groups {
            writeln!(f, "{title}:")?;
            for Finding { subject, status, .. } in findings {
                let (mark, text) = match status {
                    Status::Passed { message } => ("ok", message),
                    Status::Failed { message, remedy } => {
                        ("missing", &format!("{message}\nTo fix: {remedy}"))
                    }
                };
                writeln!(f, "  {mark:<8} {subject}: {}", text.replace('\n', "\n           "))?;
            }
        }
        Ok(())
    }
}
