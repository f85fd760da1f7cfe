//! `nsvsm broker`: keeping secrets, and releasing them to verified guests.

mod get;
mod serve;

use crate::failure::{Failure, OrBadInput, Outcome, bad_input};
use crate::files;
use broker::{Keys, Store, Vault};
use clap::{Args, Subcommand};
use container_abi::SecretName;
use nsvsm_attest::MAX_INPUT_SIZE;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

#[derive(Subcommand)]
pub enum Command {
    /// Makes a broker's folder and its keys.
    Init {
        /// A folder that is new or empty.
        #[arg(value_name = "DIR")]
        folder: PathBuf,
        /// A host name or an address for its certificate, beside localhost. Guests need none. May be repeated.
        #[arg(long, value_name = "HOST")]
        name: Vec<String>,
    },
    /// Stores a secret with its policy. A broker that is serving has it at once.
    Add(Add),
    /// Lists the names that it has.
    #[command(visible_alias = "ls")]
    List {
        /// The broker's.
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Deletes a secret and its policy.
    #[command(visible_alias = "rm")]
    Remove {
        /// The broker's.
        #[arg(value_name = "DIR")]
        folder: PathBuf,
        /// As `add` or `list` has it.
        name: SecretName,
    },
    /// Answers guests and other services over TLS.
    Serve(serve::Arguments),
    /// Gets a secret for the guest that it runs in. A container's init does this itself.
    Get(get::Arguments),
}

#[derive(Args)]
pub struct Add {
    /// The broker's.
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// NAME, or REPOSITORY/TYPE/TAG.
    name: SecretName,
    /// The secret's exact bytes, up to 1 MiB; - for standard input.
    #[arg(required_unless_present = "verify_only")]
    file: Option<PathBuf>,
    /// Which guests may have it. `nsvsm container build` and `nsvsm attest policy` write one.
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
    /// Stores the policy alone, for POST /verify.
    #[arg(long, conflicts_with = "file")]
    verify_only: bool,
    /// Gives up what the name held before.
    #[arg(long)]
    replace: bool,
}

pub fn run(command: Command) -> Outcome {
    match command {
        Command::Init { folder, name } => init(&folder, &name),
        Command::Add(arguments) => add(&arguments),
        Command::List { folder } => list(&open(&folder)?),
        Command::Remove { folder, name } => open(&folder)?.remove(&name).or_cannot("change", &folder),
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Get(arguments) => get::run(&arguments),
    }
}

fn open(folder: &Path) -> Result<Store, Failure> {
    Store::open(folder).or_cannot("use", folder)
}

fn init(folder: &Path, names: &[String]) -> Outcome {
    let keys = Keys::generate(names).or_bad_input()?;
    Store::create(folder, &keys).or_cannot("make a broker in", folder)?;
    let certificate = folder.join(Store::CERTIFICATE_FILE);
    let key = hex::encode(keys.hash()?);
    Ok(writeln!(
        io::stdout(),
        "The broker's key is {key}.\nBuild apps with --broker-key {}",
        certificate.display()
    )?)
}

fn add(Add { folder, name, file, policy, replace, .. }: &Add) -> Outcome {
    let store = open(folder)?;
    if files::is_standard(policy) && file.as_deref().is_some_and(files::is_standard) {
        return bad_input("only one file can be -, since standard input is read once");
    }
    let policy = files::read(policy, MAX_INPUT_SIZE as u64)?;
    let secret = file.as_deref().map(files::read_secret).transpose()?;
    store.add(name, &policy, secret.as_deref(), *replace).or_cannot("add to", folder)
}

fn list(store: &Store) -> Outcome {
    for name in store.names()? {
        let holds = match store.entry(&name) {
            Ok(Some(entry)) if entry.secret.is_some() => "secret".into(),
            Ok(Some(_)) => "policy alone".into(),
            Ok(None) => continue,
            Err(error) => format!("unreadable: {}", error.root_cause()),
        };
        writeln!(io::stdout(), "{name}\t{holds}")?;
    }
    Ok(())
}
