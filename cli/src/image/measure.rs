//! `nsvsm image measure`.

use super::{LaunchOptions, explain};
use crate::document::Format;
use crate::failure::{OrBadInput, Outcome};
use crate::files;
use clap::Args;
use igvm_images::{Launches, Loader, PlannedPage, is_igvm};
use serde_json::json;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

#[derive(Args)]
pub struct Arguments {
    /// An IGVM file or a plain OVMF, or - for standard input.
    file: PathBuf,
    #[command(flatten)]
    format: Format,
    /// Also prints each measured page: its step, address, type and the digest after it.
    #[arg(long)]
    trace: bool,
    /// Finds out why this report, evidence or digest has another digest. Exits with 1 if no known cause fits.
    #[arg(long, value_name = "REPORT", conflicts_with = "trace")]
    explain: Option<PathBuf>,
    #[command(flatten)]
    launch: LaunchOptions,
}

pub fn type_name(page: &PlannedPage) -> &'static str {
    if page.shared { "SHARED" } else { page.page_type.name().unwrap_or("unknown") }
}

pub fn run(arguments: &Arguments) -> Outcome {
    let Arguments { file: path, launch, .. } = arguments;
    let file = files::read_image(path)?;
    if let Some(report) = &arguments.explain {
        return explain::run(path, &file, launch, report, &arguments.format);
    }
    let plan = launch.predict(path, &file)?;
    let measurement = hex::encode(plan.measure());
    let steps =
        plan.trace().map(|(page, digest)| (page.frame.to_string(), type_name(page), hex::encode(digest)));
    let mut out = BufWriter::new(io::stdout());
    if arguments.format.json {
        let launches = is_igvm(&file).then(|| Launches::read(&file, launch.loader.zero_pages));
        let launches = launches.transpose().or_cannot("use", path)?;
        let digest =
            |loader| hex::encode(launches.as_ref().map_or(&plan, |both| both.plan(loader)).measure());
        let mut document = json!({
            "format": "nested-svsm-measurement",
            "version": 1,
            "measurement": measurement,
            "by_loader": { "qemu": digest(Loader::Qemu), "file": digest(Loader::File) },
            "policy": format!("{:#x}", plan.policy.0),
        });
        if arguments.trace {
            let step =
                |(address, kind, digest)| json!({ "address": address, "type": kind, "digest": digest });
            document["trace"] = steps.map(step).collect();
        }
        writeln!(out, "{document:#}")?;
    } else {
        if arguments.trace {
            for (step, (address, kind, digest)) in steps.enumerate() {
                writeln!(out, "{step:>6} {address:>14} {kind:<10} {digest}")?;
            }
        }
        writeln!(out, "{measurement}")?;
    }
    Ok(out.flush()?)
}
