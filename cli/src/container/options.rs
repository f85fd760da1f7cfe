//! The options that `nsvsm run` shares with `container build` and `container run`. They have `docker run`'s names.

use crate::failure::{Failure, OrBadInput, Outcome, bad_input};
use crate::files::{DiskOption, read_key};
use anyhow::anyhow;
use broker::Store;
use clap::Args;
use clap::builder::{OsStringValueParser, PossibleValue, TypedValueParser};
use container_abi::{Description, Root, SecretName, Secrets};
use container_root::{Built, Overrides, Source};
use container_run::{Address, Kind, Publish, Settings};
use nested_guest_abi::board::MAX_CPUS;
use nsvsm_attest::{parse_report_data, request};
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use wire::tls::KeyHash;

/// Docker takes these too.
const SPELT_OUT: [&str; 2] = ["no-new-privileges=true", "no-new-privileges:true"];

/// The value of `--secret`.
#[derive(Clone, PartialEq)]
pub struct SecretOption {
    pub name: SecretName,
    pub file: Option<PathBuf>,
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Part of the app's identity, which L1 can read")]
pub struct AppOptions {
    /// Lets L1 feed standard input, which is otherwise empty.
    #[arg(short = 'i', long, alias = "interactive")]
    pub stdin: bool,
    /// Has a secret put in /run/secrets/NAME, which L1 never sees. `nsvsm run` serves FILE from a broker of its own.
    #[arg(long, value_name = "NAME[=FILE]", value_parser = OsStringValueParser::new().try_map(secret))]
    pub secret: Vec<SecretOption>,
    /// The broker.pem of the broker that has its secrets.
    #[arg(long, value_name = "FILE")]
    pub broker_key: Option<PathBuf>,
    /// Shows L1 the output of a workload with secrets, as --stdin does too.
    #[arg(long)]
    logs: bool,
    /// Sets a variable. NAME alone takes its value from here.
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Sets the variable whose NAME=VALUE this variable holds, which other users cannot see as they can an argument.
    #[arg(long, hide = true, value_parser = |name: &str| variable(&env::var(name).map_err(|error| error.to_string())?))]
    env_in: Vec<(String, String)>,
    /// Runs as this user, by name or number [default: the image's].
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Adds a group, by its number.
    #[arg(long, value_name = "GID")]
    group_add: Vec<u32>,
    /// The working directory [default: the image's].
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// Runs this program in place of the image's.
    #[arg(long, value_name = "PROGRAM")]
    entrypoint: Option<String>,
    /// What `container stop` sends first [default: the image's].
    #[arg(long, value_name = "SIGNAL")]
    stop_signal: Option<String>,
    /// Makes set-ID bits and file capabilities give it nothing.
    #[arg(long, value_name = "OPTION", value_parser = [PossibleValue::new("no-new-privileges").aliases(SPELT_OUT)])]
    security_opt: Option<String>,
    /// Gives it a network card and DNS, both through L1.
    #[arg(long)]
    network: bool,
    /// Gives its writes this much room on an encrypted disk [default: they stay in its memory].
    #[arg(long, value_name = "SIZE", value_parser = scratch)]
    scratch: Option<u64>,
    /// Gives the guest a memory key of its own.
    #[arg(long)]
    keyed: bool,
    /// Follow the image's entry point, in place of its command.
    #[arg(last = true, value_name = "ARGUMENTS")]
    arguments: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = "For this run")]
pub struct RunOptions {
    /// The guest's RAM.
    #[arg(short, long, value_name = "SIZE", default_value = "512M", value_parser = vm::parse_memory)]
    memory: u64,
    /// The guest's vCPUs. A fraction is rounded up.
    #[arg(long, value_name = "CPUS", default_value = "1", value_parser = cpus)]
    cpus: u8,
    /// The receipt's challenge: up to 64 bytes, padded with zeros [default: random].
    #[arg(long, value_name = "HEX", value_parser = parse_report_data)]
    nonce: Option<[u8; 64]>,
    /// A file or a device for the scratch disk to overwrite [default: a temporary file].
    #[arg(long, value_name = "FILE")]
    scratch_disk: Option<PathBuf>,
    /// Takes TCP connections for a port of the workload. Without an address, only from this machine. With /tls,
    /// only those of `nsvsm attest connect`, which L1 cannot read.
    #[arg(short, long, value_name = "[[ADDRESS:]PORT:]PORT[/tls]")]
    pub publish: Vec<Publish>,
    /// Where the app's broker listens.
    #[arg(long, value_name = "HOST:PORT")]
    broker: Option<Address>,
}

fn secret(text: OsString) -> Result<SecretOption, String> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=');
    let name = String::from_utf8_lossy(parts.next().unwrap_or_default()).parse()?;
    Ok(SecretOption { name, file: parts.next().map(|file| OsStr::from_bytes(file).into()) })
}

/// Whether `path`, which need not exist yet, would be built into the app's root.
pub fn lies_inside(source: &Source, path: &Path) -> bool {
    let path = std::path::absolute(path).unwrap_or_default();
    let nearest = path.ancestors().find_map(|place| place.canonicalize().ok());
    let folder = source.path().and_then(|source| source.canonicalize().ok());
    nearest.zip(folder).is_some_and(|(place, folder)| place.starts_with(folder))
}

/// Refuses a secret's file, or a broker's folder, that lies inside the source.
pub fn check_outside(source: Option<&Source>, private: &Path) -> Outcome {
    if private.exists() && source.is_some_and(|source| lies_inside(source, private)) {
        return Err(anyhow!("it lies inside the source, all of which L1 can read"))
            .or_cannot("keep secret", private);
    }
    Ok(())
}

fn variable(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        _ if text.is_empty() || text.starts_with('=') => Err("a variable needs a name".into()),
        Some((name, value)) => Ok((name.into(), value.into())),
        None => env::var(text).map(|value| (text.into(), value)).map_err(|error| error.to_string()),
    }
}

fn scratch(text: &str) -> Result<u64, String> {
    let size = text::size(text, text::MIB).map_err(|error| error.to_string())?;
    let fits = Description::SCRATCH.contains(&size);
    fits.then(|| size.next_multiple_of(Root::BLOCK_SIZE)).ok_or("a scratch disk has from 16M to 1T".into())
}

fn cpus(text: &str) -> Result<u8, String> {
    let count = text.trim().parse::<f64>().ok().filter(|&count| count > 0.0 && count <= MAX_CPUS.into());
    count.map(|count| count.ceil() as u8).ok_or_else(|| format!("a guest has 1 to {MAX_CPUS} vCPUs"))
}

impl AppOptions {
    pub fn kind(&self) -> Kind {
        if self.keyed { Kind::Keyed } else { Kind::Vmpl }
    }

    /// The description's part about secrets. `own_key` is that of a broker that this command will run.
    pub fn secrets(
        &self,
        source: Option<&Source>,
        own_key: Option<KeyHash>,
    ) -> Result<Option<Secrets>, Failure> {
        if own_key.is_none() && self.secret.iter().any(|secret| secret.file.is_some()) {
            return bad_input(
                "an app holds no secret: give --secret NAME here, and the file to `nsvsm broker add`",
            );
        }
        // The certificate may be named by its folder, or lie in it.
        let place = self.broker_key.as_ref().and_then(|path| path.canonicalize().ok());
        let vault =
            place.iter().flat_map(|path| path.ancestors().take(2)).find(|folder| Store::is_in(folder));
        vault.map(|vault| check_outside(source, vault)).transpose()?;
        let broker_key = match own_key.or(self.broker_key.as_deref().map(read_key).transpose()?) {
            Some(key) => key,
            None if self.secret.is_empty() => return Ok(None),
            None => {
                return bad_input("--secret NAME needs --broker-key FILE. `nsvsm run` also takes NAME=FILE");
            }
        };
        let names = self.secret.iter().map(|secret| secret.name.clone()).collect();
        Ok(Some(Secrets { broker_key, names, logs: self.logs || self.stdin }))
    }

    pub fn describe(
        &self,
        built: &Built,
        ports: &[Publish],
        secrets: Option<Secrets>,
    ) -> anyhow::Result<Description> {
        let mut process = built.process(&Overrides {
            entrypoint: self.entrypoint.clone(),
            args: self.arguments.clone(),
            env: [&self.env[..], &self.env_in].concat(),
            user: self.user.clone(),
            workdir: self.workdir.clone(),
            stop_signal: self.stop_signal.clone(),
        })?;
        process.user.groups.extend(&self.group_add);
        process.no_new_privileges = self.security_opt.is_some();
        Ok(Description {
            version: Description::VERSION,
            image: built.image.clone(),
            root: built.root,
            process,
            stdin: self.stdin,
            ports: ports.iter().map(|publish| publish.port).collect(),
            network: self.network,
            scratch: self.scratch,
            tls_ports: ports.iter().filter(|publish| publish.tls).map(|publish| publish.port).collect(),
            secrets,
        })
    }
}

impl RunOptions {
    pub fn settings(&self) -> Result<Settings, Failure> {
        if let Some(path) = &self.scratch_disk {
            DiskOption::check_scratch(path)?;
        }
        Ok(Settings {
            memory: self.memory,
            cpus: self.cpus,
            challenge: self.nonce.map_or_else(request::random_nonce, Ok).or_bad_input()?,
            publish: self.publish.clone(),
            scratch_disk: self.scratch_disk.clone(),
            broker: self.broker.clone(),
        })
    }
}
