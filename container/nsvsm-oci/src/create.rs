//! `create`: all the work that can fail before there is a guest.

use crate::annotations::{Annotations, PREFIX};
use crate::config::Config;
use crate::plan::{self, BUILT_APP, Workload};
use crate::process::Birth;
use crate::store::{Container, Id};
use crate::{gate, network, privileges, refusals};
use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use container_run::App;
use container_run::records::RECEIPT_FILE;
use rustix::fs::{FileType, fstat};
use std::env;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};

/// An app is as large as its image, so it does not belong in `/run` or `/tmp`, which may be in memory.
const WORKSPACES: &str = "/var/tmp";

#[derive(Args)]
pub struct Arguments {
    /// The folder with config.json.
    #[arg(short, long, value_name = "FOLDER", default_value = ".")]
    bundle: PathBuf,
    /// Gets the id of the process that stands for the container.
    #[arg(long, value_name = "FILE")]
    pid_file: Option<PathBuf>,
    #[arg(long, hide = true)]
    console_socket: Option<PathBuf>,
    #[arg(long, hide = true, default_value_t = 0)]
    preserve_fds: u32,
    // Neither means anything to a guest.
    #[arg(long, hide = true)]
    no_pivot: bool,
    #[arg(long, hide = true)]
    no_new_keyring: bool,
    id: Id,
}

/// Leaves nothing behind if it fails.
pub fn create(arguments: &Arguments, root: &Path, receipts: &Path) -> Result<()> {
    ensure!(arguments.console_socket.is_none(), "a guest cannot have a terminal (-t)");
    ensure!(arguments.preserve_fds == 0, "a guest cannot have further open files (--preserve-fds)");
    let mut container = Container::new(root, &arguments.id)?;
    let created = fill(&mut container, arguments, receipts);
    if created.is_err() {
        // The first error is the one that matters.
        let _ = container.remove();
    }
    created
}

fn fill(container: &mut Container, arguments: &Arguments, receipts: &Path) -> Result<()> {
    let config = Config::read(&arguments.bundle)?;
    container.record.bundle = path::absolute(&arguments.bundle)?;
    container.record.annotations = config.annotations()?;
    // A pod's sandbox only keeps its namespaces alive, and needs no guest for that.
    let command = if config.is_sandbox()? {
        Vec::new()
    } else {
        prepare_guest(container, &config, &arguments.id, receipts)?
    };
    network::enter(&config).context("cannot enter the container's network namespace")?;

    let pid = gate::spawn(&container.gate(), &command).context("cannot start the container's process")?.id();
    container.record.process =
        Some(Birth::of(pid.try_into()?).context("/proc does not show the new process")?);
    container.save()?;
    arguments.pid_file.iter().try_for_each(|file| {
        fs::write(file, pid.to_string()).with_context(|| format!("cannot write {}", file.display()))
    })
}

/// Returns the command that runs it.
fn prepare_guest(
    container: &mut Container,
    config: &Config,
    id: &Id,
    receipts: &Path,
) -> Result<Vec<OsString>> {
    let rootfs: PathBuf = config.get("/root/path")?;
    ensure!(!rootfs.as_os_str().is_empty(), "config.json names no root");
    let rootfs = container.record.bundle.join(rootfs);
    refusals::check(config, id.as_str())?;
    privileges::check(config, &rootfs)?;
    let own = Annotations::parse(&container.record.annotations)?;
    let workload = Workload::new(config, id.as_str())?;

    let mut command =
        vec![nsvsm()?.into(), "container".into(), "run".into(), "--name".into(), id.as_str().into()];
    if let Some(name) = own.receipt.as_ref().or(own.nonce.as_ref().map(|_| id)) {
        let proof = container.record.proof.insert(reserve(receipts, name)?);
        command.extend(["--receipt".into(), proof.join(RECEIPT_FILE).into()]);
    }
    let app = if workload.is_built_app() {
        let app = built_app(&rootfs).with_context(|| format!("cannot use {BUILT_APP} in the image"))?;
        workload.check_for_built_app(&own, app.initdata.description(), has_input()?)?;
        app
    } else {
        let parent = env::var_os("TMPDIR").unwrap_or(WORKSPACES.into());
        let mut builder = tempfile::Builder::new();
        let workspace =
            builder.prefix("nsvsm-oci-").permissions(Permissions::from_mode(0o700)).tempdir_in(parent)?;
        let folder = container.record.workspace.insert(workspace.keep()).join("app");
        // So that `delete` can clean up if the engine loses patience and kills this.
        container.save()?;
        build(&rootfs, &folder, &workload, &own)?
    };
    let description = app.initdata.description();
    if description.network {
        network::use_name_servers(config).context("cannot use the container's name servers")?;
    }
    container.record.annotations.insert(format!("{PREFIX}host-data"), hex::encode(app.initdata.host_data()));
    command.extend(plan::run_options(config, &own, description)?.into_iter().map(OsString::from));
    command.push(app.folder.into());
    Ok(command)
}

/// The one beside this program, else the one on the path.
fn nsvsm() -> Result<PathBuf> {
    let beside = env::current_exe()?.with_file_name("nsvsm");
    Ok(if beside.exists() { beside } else { "nsvsm".into() })
}

/// `config.json` does not say, but an engine that has no input for the container gives it `/dev/null`.
fn has_input() -> Result<bool> {
    Ok(FileType::from_raw_mode(fstat(io::stdin())?.st_mode) != FileType::CharacterDevice)
}

/// Makes the folder for a receipt. It must be new, so that no container can replace another's receipt.
fn reserve(receipts: &Path, name: &Id) -> Result<PathBuf> {
    let folder = path::absolute(receipts)?.join(name.as_str());
    let made = DirBuilder::new().recursive(true).mode(0o700).create(receipts);
    match made.and_then(|()| fs::create_dir(&folder)) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{} is taken; remove it, or give the receipt another name", folder.display())
        }
        made => made.with_context(|| format!("cannot make {}", folder.display()))?,
    }
    Ok(folder)
}

/// A link in an image would lead to L1's own files.
fn built_app(rootfs: &Path) -> Result<App> {
    let app = rootfs.join(BUILT_APP.trim_start_matches('/'));
    ensure!(app.symlink_metadata()?.is_dir(), "it is not a folder");
    App::open(&app)
}

/// The standard streams are the container's, so the builder gets none of them.
fn build(rootfs: &Path, app: &Path, workload: &Workload, own: &Annotations) -> Result<App> {
    let mut source = OsString::from("rootfs:");
    source.push(rootfs);
    let mut command = Command::new(nsvsm()?);
    command.args(["container", "build"]).arg(source).arg("--out").arg(app);
    for (index, (name, value)) in workload.env.iter().enumerate() {
        // Every user of L1 can read a process's arguments.
        let carrier = format!("NSVSM_VARIABLE_{index}");
        command.args(["--env-in", &carrier]).env(&carrier, format!("{name}={value}"));
    }
    command.args(workload.build_arguments(own, has_input()?)?);
    let output = command.stdin(Stdio::null()).output().context("cannot run nsvsm")?;
    let words = String::from_utf8_lossy(&output.stderr);
    let cause = words.split_once("error: ").map_or(&*words, |(_progress, cause)| cause).trim();
    ensure!(output.status.success(), "nsvsm container build failed ({}): {cause}", output.status);
    App::open(app)
}
