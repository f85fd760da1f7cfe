//! `nsvsm container build`.

use super::inspect;
use super::options::{AppOptions, lies_inside};
use crate::document::Format;
use crate::failure::{Failure, OrBadInput, Outcome, bad_input};
use crate::files::{self, Output};
use crate::progress::say;
use anyhow::Context;
use clap::Args;
use container_abi::{GUEST_FILE, INITDATA_FILE, Initdata, ROOT_FILE, Secrets};
use container_root::Source;
use container_run::{App, Kind, Publish};
use igvm_images::Plan;
use nsvsm_attest::container_policy;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use vm::{ContainerGuest, Parts};

pub const POLICY_FILE: &str = "policy.toml";

#[derive(Args)]
pub struct Arguments {
    /// oci-archive:FILE, docker-archive:FILE, an OCI layout, an image in a registry, a folder, or one executable.
    source: OsString,
    /// The folder for the app and its policy.
    #[arg(short, long, value_name = "DIR")]
    out: PathBuf,
    /// The image of the SVSM that the policy demands [default: the release's, built on first use].
    #[arg(long, value_name = "FILE")]
    svsm: Option<PathBuf>,
    /// Prints no progress.
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    app: AppOptions,
    /// Lets L1 connect to this TCP port of the workload. With /tls, it takes only `nsvsm attest connect`'s channels.
    #[arg(short, long, value_name = "PORT[/tls]")]
    publish: Vec<Publish>,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let source = Source::parse(&arguments.source).or_bad_input()?;
    let svsm = match &arguments.svsm {
        Some(path) => Plan::from_igvm(&files::read_image(path)?).or_cannot("use", path)?,
        None => Plan::from_igvm(&Parts::outer_image()?)?,
    };
    check_apart(&source, &arguments.out)?;
    let secrets = arguments.app.secrets(Some(&source), None)?;
    let _folder = files::folder(&arguments.out)?;
    let recipe = Recipe { source: &source, options: &arguments.app, ports: &arguments.publish, secrets };
    let (app, _) = recipe.build(&svsm, &arguments.out, arguments.quiet)?;
    inspect::print(&app.initdata, app.kind, None, &arguments.format)
}

/// Else each build would take in the last one's files, and give another identity.
pub fn check_apart(source: &Source, out: &Path) -> Outcome {
    source.path().map(files::protect).transpose()?;
    if lies_inside(source, out) {
        return bad_input("the folder for the output lies inside the source: name one outside it with --out");
    }
    Ok(())
}

/// All that decides an app's identity.
pub struct Recipe<'a> {
    pub source: &'a Source,
    pub options: &'a AppOptions,
    pub ports: &'a [Publish],
    pub secrets: Option<Secrets>,
}

impl Recipe<'_> {
    /// Writes the app and its policy into `folder`, which the caller has locked, and returns both.
    pub fn build(self, svsm: &Plan, folder: &Path, quiet: bool) -> Result<(App, String), Failure> {
        let output = |name| Output::new(&folder.join(name));
        let small =
            [output(INITDATA_FILE)?, output(GUEST_FILE)?, output(POLICY_FILE)?, output(App::LABEL_FILE)?];
        let mut root = output(ROOT_FILE)?.draft()?;
        let mut progress = |line: &str| say(quiet, line);
        let built = container_root::build(self.source, root.as_file_mut(), &mut progress).or_bad_input()?;
        let description = self.options.describe(&built, self.ports, self.secrets).or_bad_input()?;
        let initdata = Initdata::new(&description).context("cannot describe the app").or_bad_input()?;

        let kind = self.options.kind();
        let guest = ContainerGuest::prepare()?.plan(kind == Kind::Keyed)?;
        let policy = container_policy(svsm, &guest, &initdata).or_bad_input()?;
        let label = App::label(kind);
        let contents = [initdata.text().as_bytes(), &guest.to_igvm()?, policy.as_bytes(), label.as_bytes()];
        let failure = || format!("cannot write {}", folder.join(ROOT_FILE).display());
        root.sync_all().with_context(failure)?;
        files::write_all(&Vec::from_iter(small.iter().zip(contents)))?;
        root.commit().with_context(failure)?;
        Ok((App { folder: folder.into(), root: folder.join(ROOT_FILE), kind, initdata }, policy))
    }
}
